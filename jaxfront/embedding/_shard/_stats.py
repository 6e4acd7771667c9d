"""What a table counts."""

import dataclasses


@dataclasses.dataclass
class Stats:
    """Totals since a table was created or restored, as `Table.stats` returns them.

    Attributes:
        hits: Training batches' distinct keys that were cached already.
        misses: Their other distinct keys, with those that are not yet admitted.
        evictions: Rows that left the cache to make room.
        bytes_to_cache: Rows and optimizer state that entered the cache.
        bytes_to_host: Those that were evicted from it.
        bytes_to_disk: Those that went from host memory to the disk.
        bytes_from_disk: Those that came back.
        stalled_seconds: How long the caller waited for training batches, and on a device for the rows that
            they evict. The caller's own data loading is left out.
    """

    hits: int = 0
    misses: int = 0
    evictions: int = 0
    bytes_to_cache: int = 0
    bytes_to_host: int = 0
    bytes_to_disk: int = 0
    bytes_from_disk: int = 0
    stalled_seconds: float = dataclasses.field(default=0.0, compare=False)

    @property
    def hit_rate(self) -> float:
        """The share of keys that were already cached, or 0 before the first lookup."""
        return self.hits / max(self.hits + self.misses, 1)
