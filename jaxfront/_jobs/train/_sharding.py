"""Splits a step's example among the devices of a mesh, for data parallelism.

A device's block of item ids is the true items of its own users, and then its share of the negatives. So only
the negatives, which every pair needs, move again once the table has delivered them. Where the devices do not
divide a count, the last ones get masked ids.

Besides the table's exchanges, the step therefore gathers its negatives, and all-reduces their gradients and
the dense model's. Its logits stay where they were computed.
"""

import dataclasses

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxfront._core._mesh import Processes
from jaxfront._core._types import PyTree
from jaxfront._jobs.train.input._pairs import Example
from jaxfront._run.launch._launch import AXIS


@dataclasses.dataclass(frozen=True)
class MeshLayout:
    """Of a step with so many `pairs` and `negatives`, over all devices."""

    mesh: Mesh
    processes: Processes
    pairs: int
    negatives: int

    def ids(self, example: Example[np.ndarray]) -> dict[str, np.ndarray]:
        """This process's ids."""
        return self._own(example.users, example.items)

    def mask(self, example: Example[np.ndarray]) -> dict[str, np.ndarray]:
        return self._own(np.ones(len(example.users), bool), np.ones(len(example.items), bool))

    def _own(self, users: np.ndarray, items: np.ndarray) -> dict[str, np.ndarray]:
        true, negatives = self._by_device(items[: self.pairs]), self._by_device(items[self.pairs :])
        return {"user": self._by_device(users).ravel(), "item": np.hstack([true, negatives]).ravel()}

    def _by_device(self, values: np.ndarray) -> np.ndarray:
        """A row for each of this process's devices."""
        padded = np.pad(values, (0, -len(values) % self.mesh.size))
        local_devices = self.mesh.size // self.processes.count
        return padded.reshape(self.processes.count, local_devices, -1)[self.processes.index]

    def vectors(self, gathered: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The users' and the true items' vectors, split over the devices, and all negatives' on each."""
        each = -(-self.pairs // self.mesh.size)
        by_rows = PartitionSpec(AXIS)
        true, negatives = jax.shard_map(
            lambda block: (block[:each], block[each:]), mesh=self.mesh, in_specs=by_rows, out_specs=by_rows
        )(gathered["item"])
        users, true = (self.split(x[: self.pairs]) for x in (gathered["user"], true))
        return users, true, jax.lax.with_sharding_constraint(negatives, self.replicated)[: self.negatives]

    def split(self, x: jax.Array) -> jax.Array:
        """Keeps an array with a row for each pair on the pairs' devices."""
        return jax.lax.with_sharding_constraint(x, NamedSharding(self.mesh, PartitionSpec(AXIS)))

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    def on_all(self, tree: PyTree) -> PyTree:
        """Global arrays of what every process has alike. `device_put` would compare the copies first."""
        return jax.tree.map(
            lambda x: jax.make_array_from_process_local_data(self.replicated, np.asarray(x)), tree
        )
