"""The XLA reference on JAX's default device."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from jaxfront._core._dispatch import Implementation, default_device
from jaxfront._numba._aligned import aligned_zeros
from jaxfront.kmeans._engines._interface import HOST_SPARE_NBYTES, Hints, Moves, Search
from jaxfront.kmeans._engines.xla import _ops as _xla
from jaxfront.kmeans._engines.xla._ops import Chunk
from jaxfront.kmeans._points._fixed_point import FixedPoint
from jaxfront.kmeans._points._rows import working_dtype
from jaxfront.kmeans._points._source import Source

_Share = TypeVar("_Share")

_LEAST_SHARE_ROWS = 4096
_DOUBTFUL_ROWS = 64  # At a time, on a CPU. A thread seldom has more.
_COPIES_NBYTES = 32 << 20


class XlaEngine:
    """An `Engine` that turns 64-bit types on only for its own calls, and only in the calling thread.

    On a CPU, XLA leaves all cores but one idle in a loop of small steps. So there, threads share out a chunk.
    """

    implementation: Implementation = "xla"
    kernel = "xla"
    _sum_tile = _xla.TILE

    def __init__(self, cosine: bool) -> None:
        self.cosine = cosine
        self._device = default_device()
        self._sharding = jax.device_put(np.float32(0), self._device).sharding
        # A GPU copies beside its kernels only from pinned memory.
        self._pins = self._device.platform == "gpu"
        self._team: Any = None
        if self._device.platform == "cpu":
            from jaxfront._numba._threads import Team

            self._team = Team()
        self._threads = self._team.size if self._team else 1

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
        # A CPU takes aligned rows as they are.
        padded, misaligned = rows, self._team and rows.ctypes.data % 64
        if len(rows) < room or misaligned:
            padded = aligned_zeros((room, rows.shape[1]), rows.dtype)
            padded[: len(rows)] = rows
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
        found = self.each(lambda part: jax.device_get(_xla.ranges(part, self.cosine)), self._parts(chunk))
        return np.min(found, axis=0)[0], np.max(found, axis=0)[1]

    def searcher(self, centroids: np.ndarray, *, moves: np.ndarray | None = None, room: int = 0) -> Search:
        k = len(centroids)
        padded = centroids[np.minimum(np.arange(_xla.screen_size(max(k, room))), k - 1)].astype(np.float64)
        with jax.enable_x64(True):
            screen = _xla.screen_of(padded, k, self.cosine)

        def search_part(part: Chunk) -> list[np.ndarray]:
            return [np.asarray(found)[: part.count] for found in self._search(part, screen)]

        def search(
            chunk: Chunk, hints: Hints | None = None, out: np.ndarray | None = None, /
        ) -> tuple[np.ndarray, np.ndarray]:
            labels, distances = zip(*self.each(search_part, self._parts(chunk)), strict=True)
            return np.concatenate(labels), np.concatenate(distances, out=out)

        return search

    def _search(self, chunk: Chunk, screen: _xla.Screen) -> tuple[jax.Array, jax.Array]:
        labels, doubtful = _xla.likely_labels(chunk, screen, self.cosine)
        if len(entries := np.flatnonzero(np.asarray(doubtful))):
            size = _DOUBTFUL_ROWS if self._team else _xla.TILE
            tiles = np.resize(entries, (-(-len(entries) // size), size))
            exact = [_xla.exact_labels(chunk, screen, tile, self.cosine) for tile in tiles]
            labels = np.array(labels)
            labels[tiles] = jax.device_get(exact)
            labels = jax.device_put(labels, self._device)
        return labels, _xla.distances(chunk, screen, labels, self.cosine)

    def sums(self, k: int, number_format: FixedPoint) -> "_Sums":
        zeros = np.zeros((k, number_format.limbs, len(number_format.scales)), np.int64)
        count = max(1, min(self._threads, _COPIES_NBYTES // zeros.nbytes))
        with jax.enable_x64(True):
            copies = [jax.device_put(zeros, self._device, may_alias=False) for _ in range(count)]
        return _Sums(self, number_format, copies, self._sum_tile)

    def close(self) -> None:
        if self._team:
            self._team.close()

    def each(self, work: Callable[[_Share], Any], shares: list[_Share]) -> list[Any]:
        """`work(share)` for each of `shares`, at once on a CPU, with 64-bit types on."""
        results = [None] * len(shares)

        def run(_: int, index: int) -> None:
            with jax.enable_x64(True), jax.default_device(self._device):
                results[index] = work(shares[index])

        if self._team:
            self._team.run(run, range(len(shares)))
        else:
            for index in range(len(shares)):
                run(0, index)
        return results

    def _parts(self, chunk: Chunk) -> list[Chunk]:
        """A chunk for each thread. They all have the same room, and so the same compiled code."""
        count = min(self._threads, chunk.room // _LEAST_SHARE_ROWS)
        if count < 2:
            return [chunk]
        room, step = _xla.room_for(-(-chunk.room // count)), -(-chunk.count // count)
        return [
            dataclasses.replace(chunk, start=chunk.start + at, count=min(step, chunk.count - at), room=room)
            for at in range(0, chunk.count, step)
        ]


class _Sums:
    """Each thread adds its share of the moves to a copy of its own."""

    def __init__(
        self, engine: XlaEngine, number_format: FixedPoint, copies: list[jax.Array], tile: int
    ) -> None:
        self._engine, self._format, self._copies, self._tile = engine, number_format, copies, tile
        self._additions = functools.cache(
            lambda share, tiles: tuple(
                aligned_zeros((tiles, tile), t) for t in (np.int64, np.int32, np.float64)
            )
        )

    def move(self, chunk: Chunk, moves: Moves) -> None:
        shares, tile = max(1, min(len(self._copies), chunk.room // _LEAST_SHARE_ROWS)), self._tile
        tiles = max(2, -(-2 * -(-chunk.room // shares) // tile))  # A row leaves one cluster and joins one.

        def add(share: int) -> None:
            span = slice(*(len(moves.entries) * edge // shares for edge in (share, share + 1)))
            entries, old, new, weights = (part[span] for part in moves)
            leaves = np.flatnonzero(old >= 0)
            count, additions = len(entries) + len(leaves), self._additions(share, tiles)
            signed = (entries, entries), (new, old), (weights, -weights)
            for (joining, leaving), table in zip(signed, additions, strict=True):
                np.concatenate([joining, leaving[leaves]], out=table.reshape(-1)[:count])
                table.reshape(-1)[count : count + tile] = 0
            options = (-(-count // tile), self._format.scales, self._format.base, self._engine.cosine)
            self._copies[share] = _xla.add_rows(self._copies[share], chunk, additions, *options)
            self._copies[share].block_until_ready()  # On a CPU the chunk may be the pipeline's own buffer.

        self._engine.each(add, list(range(shares)))

    def read(self) -> np.ndarray | jax.Array:
        if default_device().platform != "cpu":  # There is one copy, which stays on the device.
            return self._copies[0]
        sums = np.array(self._copies[0])
        for copy in self._copies[1:]:
            sums += np.asarray(copy)
        return sums
