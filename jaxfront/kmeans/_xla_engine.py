"""The XLA reference on JAX's default device."""

from collections.abc import Callable

import jax
import numpy as np

from jaxfront._dispatch import Implementation, default_device
from jaxfront.kmeans import _xla
from jaxfront.kmeans._engine import HOST_SPARE_NBYTES, Hints, Moves, Search
from jaxfront.kmeans._fixed_point import FixedPoint
from jaxfront.kmeans._source import Source
from jaxfront.kmeans._space import working_dtype
from jaxfront.kmeans._xla import Chunk


class XlaEngine:
    """An `Engine` that turns 64-bit types on only for its own calls, and only in the calling thread."""

    implementation: Implementation = "xla"
    kernel = "xla"
    _sum_tile = _xla.TILE

    def __init__(self, cosine: bool) -> None:
        self.cosine = cosine
        self._device = default_device()
        self._sharding = jax.device_put(np.float32(0), self._device).sharding
        # A GPU copies beside its kernels only from pinned memory.
        self._pins = self._device.platform == "gpu"

    def spare_nbytes(self) -> int:
        """Half of what is free, which leaves room for the centroids, the temporaries and the caller."""
        stats = self._device.memory_stats()
        if self._device.platform == "cpu" or not stats or "bytes_limit" not in stats:
            return HOST_SPARE_NBYTES
        return max(1, (stats["bytes_limit"] - stats["bytes_in_use"]) // 2)

    def in_place(self, source: Source, room: int) -> Callable[[slice], Chunk] | None:
        array = source.matrix
        if not isinstance(array, jax.Array) or array.devices() != {self._device} or source.may_round:
            return None
        return lambda span: Chunk(array, span.start, span.stop - span.start, _xla.room_for(room))

    def put(self, rows: np.ndarray, room: int) -> Chunk:
        room = _xla.room_for(room)
        padded = np.pad(rows, [(0, room - len(rows)), (0, 0)]) if len(rows) < room else rows
        on_device = self._sharding
        with jax.enable_x64(True):
            staged = (
                jax.device_put(padded, on_device.with_memory_kind("pinned_host")) if self._pins else padded
            )
            return Chunk(jax.device_put(staged, on_device).block_until_ready(), 0, len(rows), room)

    def fetch(self, chunk: Chunk, entries: np.ndarray) -> np.ndarray:
        size = _xla.TILE if len(entries) <= _xla.TILE else chunk.room
        with jax.enable_x64(True):
            rows = np.asarray(_xla.fetch(chunk, np.pad(entries, (0, size - len(entries)))))
        return rows[: len(entries)].astype(working_dtype(rows.dtype))

    def ranges(self, chunk: Chunk) -> tuple[np.ndarray, np.ndarray]:
        with jax.enable_x64(True):
            return jax.device_get(_xla.ranges(chunk, self.cosine))

    def searcher(self, centroids: np.ndarray, *, moves: np.ndarray | None = None, room: int = 0) -> Search:
        k = len(centroids)
        padded = centroids[np.minimum(np.arange(_xla.screen_size(max(k, room))), k - 1)].astype(np.float64)
        with jax.enable_x64(True):
            screen = _xla.screen_of(padded, k, self.cosine)

        def search(chunk: Chunk, hints: Hints | None = None, /) -> tuple[np.ndarray, np.ndarray]:
            with jax.enable_x64(True):
                labels, distances = self._search(chunk, screen)
            return np.asarray(labels)[: chunk.count], np.asarray(distances)[: chunk.count]

        return search

    def _search(self, chunk: Chunk, screen: _xla.Screen) -> tuple[jax.Array, jax.Array]:
        labels, doubtful = _xla.likely_labels(chunk, screen, self.cosine)
        if np.asarray(doubtful).any():
            labels = _xla.settle(chunk, screen, labels, doubtful, self.cosine)
        return labels, _xla.distances(chunk, screen, labels, self.cosine)

    def sums(self, k: int, number_format: FixedPoint) -> "_Sums":
        zeros = np.zeros((k, number_format.limbs, len(number_format.scales)), np.int64)
        with jax.enable_x64(True):
            sums = jax.device_put(zeros, self._device, may_alias=False)
        return _Sums(self.cosine, number_format, sums, self._sum_tile)

    def close(self) -> None:
        """It starts no thread."""


class _Sums:
    def __init__(self, cosine: bool, number_format: FixedPoint, sums: jax.Array, tile: int) -> None:
        self._cosine, self._format, self._sums, self._tile = cosine, number_format, sums, tile

    def move(self, chunk: Chunk, moves: Moves) -> None:
        pairs = ((moves.entries, moves.entries), (moves.new, moves.old), (moves.weights, -moves.weights))
        signed = [np.concatenate([joining, leaving[moves.old >= 0]]) for joining, leaving in pairs]
        count = len(signed[0])  # A row leaves one cluster and joins one, at most.
        room = max(2, -(-2 * chunk.room // self._tile)) * self._tile
        additions = tuple(np.pad(part, (0, room - count)).reshape(-1, self._tile) for part in signed)
        tiles, scales, base = -(-count // self._tile), self._format.scales, self._format.base
        with jax.enable_x64(True):
            self._sums = _xla.add_rows(self._sums, chunk, additions, tiles, scales, base, self._cosine)
        self._sums.block_until_ready()  # On a CPU the chunk may be the pipeline's own buffer.

    def read(self) -> np.ndarray:
        return np.array(self._sums)
