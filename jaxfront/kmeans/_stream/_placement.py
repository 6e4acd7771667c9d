"""The devices and processes that share the rows."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jaxfront._core._mesh import Processes, call_alike, checked_shards


class Placement:
    """The devices of the options `mesh` and `axis_name`, or JAX's default device without a mesh.

    Attributes:
        processes: Those that take part.
        devices: How many devices this process has. Elsewhere a `device` is a number below this.
    """

    def __init__(self, mesh: Mesh | None, axis_name: str | None) -> None:
        self._shards = checked_shards(mesh, axis_name)
        self.processes = self._shards.processes if self._shards else Processes()
        self.devices = len(self._shards.local) if self._shards else 1

    def own_rows(self, rows: int) -> range:
        """This process's part of so many rows, in proportion to its devices."""
        if self._shards is None:
            return range(rows)
        before = sum(device.process_index < jax.process_index() for device in self._shards.devices)
        total = len(self._shards)
        return range(rows * before // total, rows * (before + self.devices) // total)

    @contextlib.contextmanager
    def on(self, device: int) -> Iterator[None]:
        """Has the calling thread compute on a device, whatever mesh the caller has set."""
        with contextlib.ExitStack() as stack:
            # JAX refuses this in a trace, where the CPU kernels can still run.
            with contextlib.suppress(ValueError):
                stack.enter_context(jax.set_mesh(None))
            if self._shards is not None:
                stack.enter_context(jax.default_device(self._shards.devices[self._shards.local[device]]))
            yield

    def total(self, parts: Sequence[np.ndarray | jax.Array]) -> np.ndarray:
        """The sum of one array from each device of each process, given this process's."""
        if self._shards is None or len(self._shards) == 1:
            return np.asarray(parts[0])
        with jax.enable_x64(True), jax.set_mesh(None):
            return np.asarray(call_alike(all_reduce(self._shards.mesh), self._shards.joined(parts)))


@functools.cache
def all_reduce(mesh: Mesh) -> Callable[[jax.Array], jax.Array]:
    """A function that adds up the devices' blocks of an array."""
    add = functools.partial(jax.lax.psum, axis_name=mesh.axis_names)
    return jax.jit(jax.shard_map(add, mesh=mesh, in_specs=P(mesh.axis_names), out_specs=P()))
