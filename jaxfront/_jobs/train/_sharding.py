"""Splits a step's example among the devices of a mesh, for data parallelism.

A device's block of item ids is the true items of its own users, and then its share of the negatives. So only
the negatives, which every pair needs, move again once the table has delivered them. Where the devices do not
divide a count, the last ones get masked ids.

Besides the table's exchanges, the step therefore gathers its negatives, and all-reduces their gradients and
the dense model's. Its logits stay where they were computed.
"""

import dataclasses
import functools

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxfront._core._mesh import Processes
from jaxfront._core._types import PyTree
from jaxfront._jobs.train.input._pairs import Example
from jaxfront._run.launch._launch import AXIS


@dataclasses.dataclass(frozen=True)
class MeshLayout:
    """Where a step's ids and arrays lie. `pairs` and `negatives` are counted over all devices."""

    mesh: Mesh
    processes: Processes
    pairs: int
    negatives: int

    def ids(self, example: Example[np.ndarray]) -> dict[str, np.ndarray]:
        """This process's ids, by feature."""
        return self._local(example.users, example.items)

    def mask(self, example: Example[np.ndarray]) -> dict[str, np.ndarray]:
        """False where `ids` has padding."""
        return self._local(np.ones(len(example.users), bool), np.ones(len(example.items), bool))

    def _local(self, users: np.ndarray, items: np.ndarray) -> dict[str, np.ndarray]:
        true = self._by_device(items[: self.pairs])
        negatives = self._by_device(items[self.pairs :])
        return {"user": self._by_device(users).ravel(), "item": np.hstack([true, negatives]).ravel()}

    def _by_device(self, values: np.ndarray) -> np.ndarray:
        """A row for each of this process's devices."""
        padded = np.pad(values, (0, -len(values) % self.mesh.size))
        local_devices = self.mesh.size // self.processes.count
        return padded.reshape(self.processes.count, local_devices, -1)[self.processes.index]

    def vectors(self, gathered: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The users' and the true items' vectors, split over the devices, and all negatives' on each."""
        pairs_each = -(-self.pairs // self.mesh.size)
        by_rows = PartitionSpec(AXIS)

        @functools.partial(jax.shard_map, mesh=self.mesh, in_specs=by_rows, out_specs=by_rows)
        def split_items(block: jax.Array) -> tuple[jax.Array, jax.Array]:
            return block[:pairs_each], block[pairs_each:]

        true, negatives = split_items(gathered["item"])
        users = self.by_pair(gathered["user"][: self.pairs])
        true = self.by_pair(true[: self.pairs])
        negatives = jax.lax.with_sharding_constraint(negatives, self.replicated)[: self.negatives]
        return users, true, negatives

    def by_pair(self, x: jax.Array) -> jax.Array:
        """Keeps an array with a row for each pair on the pairs' devices."""
        return jax.lax.with_sharding_constraint(x, NamedSharding(self.mesh, PartitionSpec(AXIS)))

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    def replicate(self, tree: PyTree) -> PyTree:
        """Global arrays of what every process has alike. `device_put` would compare the copies first."""
        return jax.tree.map(
            lambda x: jax.make_array_from_process_local_data(self.replicated, np.asarray(x)), tree
        )
