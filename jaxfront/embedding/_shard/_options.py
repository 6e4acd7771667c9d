"""What a shard is made from."""

from typing import NamedTuple

from jaxfront._core._dispatch import Implementation
from jaxfront.embedding._host._memory import Spill
from jaxfront.embedding._rows._initializer import InitialRows
from jaxfront.embedding._rows._optimizer import RowOptimizer


class ShardOptions(NamedTuple):
    """A table's options, checked. The sizes are those of one shard."""

    dim: int
    buckets: int
    policy: int
    implementation: Implementation
    optimizer: RowOptimizer
    initial_rows: InitialRows
    min_count: int
    spill: Spill | None

    def stored(self) -> dict[str, object]:
        """Those that a checkpoint holds."""
        return {
            "dim": self.dim,
            "seed": self.initial_rows.seed,
            "initializer": self.initial_rows.deviation,
            "min_count": self.min_count,
        }
