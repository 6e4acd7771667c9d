"""Where a table's shards are on the user's mesh, and global arrays made from their parts."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Self, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxfront._core._errors import InputError
from jaxfront._core._mesh import Processes, Shards, checked_shards
from jaxfront.embedding._types import Array

_Item = TypeVar("_Item")


@dataclasses.dataclass(frozen=True)
class Placement:
    """The shards lie along `axes`. Along the mesh's other axes, a batch's arrays are replicated."""

    mesh: Mesh
    axes: tuple[Hashable, ...]

    @classmethod
    def of(cls, mesh: Mesh | None, axis_name: str | None) -> Self | None:
        if checked_shards(mesh, axis_name) is None or mesh is None:
            return None
        placement = cls(mesh, tuple(mesh.axis_names) if axis_name is None else (axis_name,))
        if any(len({device.process_index for device in row}) > 1 for row in placement._replicas):
            raise InputError(
                f"axis_name is {axis_name!r}, but the mesh's other axes cross from one process to another. "
                "Give the axis that crosses them, or None."
            )
        holders = [device.process_index for device in placement.shards.devices]
        if len(list(itertools.groupby(holders))) != len(set(holders)):
            raise InputError(
                f"The mesh's shards belong to the processes {holders}. Order its devices so that each "
                "process's follow one another, as in jax.devices()."
            )
        return placement

    @functools.cached_property
    def count(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    @functools.cached_property
    def _replicas(self) -> np.ndarray:
        """A row of devices for each shard. The first holds its cache."""
        axes = [self.mesh.axis_names.index(axis) for axis in self.axes]
        return np.moveaxis(self.mesh.devices, axes, range(len(axes))).reshape(self.count, -1)

    @functools.cached_property
    def shards(self) -> Shards:
        return Shards(tuple(self._replicas[:, 0]))

    @functools.cached_property
    def local(self) -> range:
        """The numbers of this process's shards."""
        return range(self.shards.local[0], self.shards.local[-1] + 1)

    @functools.cached_property
    def holders(self) -> np.ndarray:
        """Each shard's process, as `shards.processes` numbers them."""
        count = self.shards.processes.count
        return np.array(
            [device.process_index if count > 1 else 0 for device in self.shards.devices], np.int16
        )

    def in_mesh_order(self, by_process: Sequence[_Item]) -> list[_Item]:
        """Reorders what each process has, as the processes' shards follow one another."""
        return [by_process[process] for process in dict.fromkeys(self.holders.tolist())]

    def divides(self, shape: tuple[int, ...]) -> bool:
        """Whether an array of this shape is split along its first axis. Any other is replicated."""
        return bool(shape) and math.prod(shape) > 0 and shape[0] % self.count == 0

    def spec(self, shape: tuple[int, ...]) -> PartitionSpec:
        return PartitionSpec(self.axes) if self.divides(shape) else PartitionSpec()

    @functools.cached_property
    def _sharding(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(self.axes))

    def joined(self, parts: Sequence[Array]) -> jax.Array:
        """The global array of which these are the local shards' parts."""
        replicas = self._replicas[self.local.start : self.local.stop]
        placed = jax.device_put([part for part in parts for _ in replicas[0]], list(replicas.flat))
        shape = (self.count * len(parts[0]), *parts[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, self._sharding, placed)

    def placed(self, array: np.ndarray, *, is_whole: bool) -> jax.Array:
        """The global array of which this is the whole, or else the local shards' part."""
        if not is_whole:
            return self.joined(np.split(array, len(self.local)))
        sharding = NamedSharding(self.mesh, self.spec(array.shape))
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    def parts(self, array: Array) -> list[Array]:
        """The reverse of `joined`. For a global array with another sharding, this is a collective."""
        is_alone = len(self.local) == self.count
        if not isinstance(array, jax.Array) or (array.is_fully_addressable and not is_alone):
            return list(np.split(np.asarray(array), self.count)[self.local.start : self.local.stop])
        is_placed = array.sharding.is_equivalent_to(self._sharding, array.ndim)
        placed: jax.Array = array if is_placed else jax.device_put(array, self._sharding)
        held = {shard.device: shard.data for shard in placed.addressable_shards}
        return [held[self.shards.devices[number]] for number in self.local]


def grouped(numbers: np.ndarray, count: int) -> list[np.ndarray]:
    """For each number below `count`, the positions that hold it, in order."""
    return np.split(np.argsort(numbers, kind="stable"), np.cumsum(np.bincount(numbers, minlength=count))[:-1])


def processes_of(placement: Placement | None) -> Processes:
    return placement.shards.processes if placement else Processes()


@contextlib.contextmanager
def on_first_device(placement: Placement | None) -> Iterator[None]:
    """Has the mesh's kind of device choose the implementation, whatever JAX's default is.

    The caller's mesh is left, since the optimizer is traced now and may be run outside it.
    """
    with jax.set_mesh(None), contextlib.ExitStack() as stack:
        if placement:
            stack.enter_context(jax.default_device(placement.shards.devices[placement.local.start]))
        yield
