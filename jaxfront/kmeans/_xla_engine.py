"""The XLA reference on JAX's default device."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfront._dispatch import Implementation
from jaxfront.kmeans import _xla
from jaxfront.kmeans._fixed_point import FixedPoint


class _Chunk(NamedTuple):
    padded: jax.Array
    rows: int


class XlaEngine:
    """An `Engine` that turns 64-bit types on only for its own calls, and only in the calling thread."""

    implementation: Implementation = "xla"
    kernel = "xla"

    def __init__(self, cosine: bool) -> None:
        self.cosine = cosine
        self._tiles = 2  # XLA would inline a loop over one tile, and might then round differently.

    def put(self, rows: np.ndarray) -> _Chunk:
        # A short chunk is padded to the longest so far, so that nothing is compiled again for it.
        self._tiles = max(self._tiles, -(-len(rows) // _xla.TILE))
        missing = self._tiles * _xla.TILE - len(rows)
        with jax.enable_x64(True):
            padded = np.pad(rows, [(0, missing), (0, 0)], mode="edge") if missing else rows
            return _Chunk(jax.device_put(padded), len(rows))

    def ranges(self, chunk: _Chunk) -> tuple[np.ndarray, np.ndarray]:
        with jax.enable_x64(True):
            return jax.device_get(_xla.ranges(chunk.padded, self.cosine))

    def searcher(self, centroids: np.ndarray) -> Callable[[_Chunk], tuple[np.ndarray, np.ndarray]]:
        with jax.enable_x64(True):
            points = _xla.points(centroids.astype(np.float64), self.cosine)

        def search(chunk: _Chunk) -> tuple[np.ndarray, np.ndarray]:
            with jax.enable_x64(True):
                labels, distances = jax.device_get(_xla.nearest(chunk.padded, points, self.cosine))
            return labels[: chunk.rows], distances[: chunk.rows]

        return search

    def pairwise(self, rows: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        with jax.enable_x64(True):
            sample = _xla.points(rows, self.cosine)

        def measure(picks: np.ndarray) -> np.ndarray:
            with jax.enable_x64(True):
                return np.asarray(_xla.distances_to_picks(sample, picks))

        return measure

    def sums(self, k: int, number_format: FixedPoint) -> "_Sums":
        return _Sums(self.cosine, k, number_format)

    def close(self) -> None:
        """It starts no thread."""


class _Sums:
    def __init__(self, cosine: bool, k: int, number_format: FixedPoint) -> None:
        self._cosine, self._format = cosine, number_format
        with jax.enable_x64(True):
            self._sums = jnp.zeros((k, number_format.limbs, len(number_format.scales)), jnp.int64)

    def add(self, chunk: _Chunk, entries: np.ndarray, clusters: np.ndarray, signs: np.ndarray) -> None:
        spare = 2 * len(chunk.padded) - len(entries)  # A row leaves one cluster and joins one, at most.
        moves = tuple(np.pad(part, (0, spare)).reshape(-1, _xla.TILE) for part in (entries, clusters, signs))
        tiles = -(-len(entries) // _xla.TILE)
        scales, base = self._format.scales, self._format.base
        with jax.enable_x64(True):
            self._sums = _xla.move_rows(self._sums, chunk.padded, moves, tiles, scales, base, self._cosine)
        # On a CPU the chunk may be the source's own buffer, which the next read is free to overwrite.
        self._sums.block_until_ready()

    def read(self) -> np.ndarray:
        return np.array(self._sums)
