"""The XLA reference on JAX's default device."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np

from jaxfront._core._dispatch import Implementation, default_device
from jaxfront._numba._aligned import aligned_zeros
from jaxfront.kmeans._engines._interface import HOST_SPARE_NBYTES, Hints, Moves, Search
from jaxfront.kmeans._engines.xla._chunk import TILE_ROWS, DeviceChunk, capacity_for, fetch
from jaxfront.kmeans._engines.xla._exact import distances, exact_labels
from jaxfront.kmeans._engines.xla._points import ranges
from jaxfront.kmeans._engines.xla._screen import Screen, likely_labels, screen_of, screen_size
from jaxfront.kmeans._engines.xla._sums import Additions, add_rows
from jaxfront.kmeans._engines.xla._threads import Threads
from jaxfront.kmeans._points._fixed_point import FixedPoint
from jaxfront.kmeans._points._rows import working_dtype
from jaxfront.kmeans._points._source import Source

_CPU_ALIGNMENT = 64  # XLA takes a buffer that is so aligned as it is, with no copy.
_CPU_DOUBTFUL_ROWS = 64  # At a time. A thread seldom has more.
_MOST_SUM_COPIES_NBYTES = 32 << 20


class XlaEngine:
    """An `Engine` that turns 64-bit types on only for its own calls, and only in the calling thread."""

    implementation: Implementation = "xla"
    kernel = "xla"
    _sum_tile_rows = TILE_ROWS

    def __init__(self, cosine: bool, *, threaded: bool = True) -> None:
        self.cosine = cosine
        self._device = default_device()
        self._on_cpu = self._device.platform == "cpu"
        self._sharding = jax.device_put(np.float32(0), self._device).sharding
        # A GPU copies beside its kernels only from pinned memory.
        self._stages_in_pinned_memory = self._device.platform == "gpu"
        self._threads = Threads(self._device, parallel=threaded and self._on_cpu)

    def spare_nbytes(self) -> int:
        """Half of what is free, which leaves room for the centroids, the temporaries and the caller."""
        stats = self._device.memory_stats()
        if self._on_cpu or not stats or "bytes_limit" not in stats:
            return HOST_SPARE_NBYTES
        return max(1, (stats["bytes_limit"] - stats["bytes_in_use"]) // 2)

    def in_place(self, source: Source, capacity: int) -> Callable[[slice], DeviceChunk] | None:
        array = source.matrix
        if not isinstance(array, jax.Array) or array.devices() != {self._device} or source.may_round:
            return None
        return lambda span: DeviceChunk(array, span.start, span.stop - span.start, capacity_for(capacity))

    def put(self, rows: np.ndarray, capacity: int) -> DeviceChunk:
        capacity = capacity_for(capacity)
        padded = rows
        if len(rows) < capacity or (self._on_cpu and rows.ctypes.data % _CPU_ALIGNMENT):
            padded = aligned_zeros((capacity, rows.shape[1]), rows.dtype)
            padded[: len(rows)] = rows
        with jax.enable_x64(True):
            if self._stages_in_pinned_memory:
                padded = jax.device_put(padded, self._sharding.with_memory_kind("pinned_host"))
            array = jax.device_put(padded, self._sharding).block_until_ready()
        return DeviceChunk(array, 0, len(rows), capacity)

    def fetch(self, chunk: DeviceChunk, entries: np.ndarray) -> np.ndarray:
        size = TILE_ROWS if len(entries) <= TILE_ROWS else chunk.capacity  # Two sizes, two compilations.
        with jax.enable_x64(True):
            rows = np.asarray(fetch(chunk, np.pad(entries, (0, size - len(entries)))))
        return rows[: len(entries)].astype(working_dtype(rows.dtype))

    def ranges(self, chunk: DeviceChunk) -> tuple[np.ndarray, np.ndarray]:
        found = self._threads.map(lambda part: jax.device_get(ranges(part, self.cosine)), self._split(chunk))
        smallest, largest = zip(*found, strict=True)
        return np.min(smallest, axis=0), np.max(largest, axis=0)

    def searcher(
        self, centroids: np.ndarray, shifts: np.ndarray | None = None, capacity: int = 0
    ) -> Search[DeviceChunk]:
        k = len(centroids)
        padded = centroids[np.minimum(np.arange(screen_size(max(k, capacity))), k - 1)].astype(np.float64)
        with jax.enable_x64(True):
            screen = screen_of(padded, k, self.cosine)

        def search_part(part: DeviceChunk) -> list[np.ndarray]:
            return [np.asarray(found)[: part.count] for found in self._search(part, screen)]

        def search(
            chunk: DeviceChunk, hints: Hints | None = None, out: np.ndarray | None = None, /
        ) -> tuple[np.ndarray, np.ndarray]:
            labels, squares = zip(*self._threads.map(search_part, self._split(chunk)), strict=True)
            return np.concatenate(labels), np.concatenate(squares, out=out)

        return search

    def sums(self, k: int, number_format: FixedPoint) -> "_Sums":
        zeros = np.zeros((k, number_format.limbs, len(number_format.scales)), np.int64)
        count = max(1, min(self._threads.count, _MOST_SUM_COPIES_NBYTES // zeros.nbytes))
        with jax.enable_x64(True):
            copies = [jax.device_put(zeros, self._device, may_alias=False) for _ in range(count)]
        return _Sums(self._threads, copies, number_format, self.cosine, self._sum_tile_rows)

    def close(self) -> None:
        self._threads.close()

    def _search(self, chunk: DeviceChunk, screen: Screen) -> tuple[jax.Array, jax.Array]:
        """Labels and squared distances. The host picks out the rows in doubt, which is quicker on a CPU."""
        labels, doubtful = likely_labels(chunk, screen, self.cosine)
        if len(entries := np.flatnonzero(np.asarray(doubtful))):
            tile_rows = _CPU_DOUBTFUL_ROWS if self._on_cpu else TILE_ROWS
            tiles = np.resize(entries, (-(-len(entries) // tile_rows), tile_rows))
            exact = [exact_labels(chunk, screen, tile, self.cosine) for tile in tiles]
            on_host = np.array(labels)
            on_host[tiles] = jax.device_get(exact)
            labels = jax.device_put(on_host, self._device)
        return labels, distances(chunk, screen, labels, self.cosine)

    def _split(self, chunk: DeviceChunk) -> list[DeviceChunk]:
        """A chunk for each thread. They all have the same capacity, and so the same compiled code."""
        parts = self._threads.worth_using(chunk.capacity)
        if parts == 1:
            return [chunk]
        capacity = capacity_for(-(-chunk.capacity // parts))
        step = -(-chunk.count // parts)
        return [
            dataclasses.replace(
                chunk, start=chunk.start + at, count=min(step, chunk.count - at), capacity=capacity
            )
            for at in range(0, chunk.count, step)
        ]


class _Sums:
    """Each thread adds its part of the moves to a copy of its own."""

    def __init__(
        self,
        threads: Threads,
        copies: list[jax.Array],
        number_format: FixedPoint,
        cosine: bool,
        tile_rows: int,
    ) -> None:
        self._threads = threads
        self._copies = copies
        self._format = number_format
        self._cosine = cosine
        self._tile_rows = tile_rows
        self._buffers = functools.cache(lambda part, tiles: _blank_additions(tiles, tile_rows))

    def move(self, chunk: DeviceChunk, moves: Moves) -> None:
        parts = min(len(self._copies), self._threads.worth_using(chunk.capacity))
        most_additions = 2 * -(-chunk.capacity // parts)  # A row leaves one cluster and joins one.
        most_tiles = max(2, -(-most_additions // self._tile_rows))
        count = len(moves.entries)

        def add(part: int) -> None:
            span = slice(count * part // parts, count * (part + 1) // parts)
            additions = self._buffers(part, most_tiles)
            tiles = _fill(additions, Moves._make(field[span] for field in moves))
            scales, base = self._format.scales, self._format.base
            sums = add_rows(self._copies[part], chunk, additions, tiles, scales, base, self._cosine)
            self._copies[part] = sums.block_until_ready()  # On a CPU the chunk may be the pipeline's buffer.

        self._threads.map(add, range(parts))

    def read(self) -> np.ndarray | jax.Array:
        if default_device().platform != "cpu":  # There is one copy, which stays on the device.
            return self._copies[0]
        sums = np.array(self._copies[0])
        for copy in self._copies[1:]:
            sums += np.asarray(copy)
        return sums


def _blank_additions(tiles: int, tile_rows: int) -> Additions:
    return Additions._make(aligned_zeros((tiles, tile_rows), t) for t in (np.int64, np.int32, np.float64))


def _fill(additions: Additions, moves: Moves) -> int:
    """Writes the rows that join a cluster, then those that leave one. Returns how many tiles they take."""
    tile_rows = additions.entries.shape[1]
    leavers = np.flatnonzero(moves.old >= 0)
    count = len(moves.entries) + len(leavers)
    joining = Additions(moves.entries, moves.new, moves.weights)
    leaving = Additions(moves.entries[leavers], moves.old[leavers], -moves.weights[leavers])
    for buffer, first, second in zip(additions, joining, leaving, strict=True):
        flat = np.asarray(buffer).reshape(-1)
        np.concatenate([first, second], out=flat[:count])
        flat[count : count + tile_rows] = 0
    return -(-count // tile_rows)
