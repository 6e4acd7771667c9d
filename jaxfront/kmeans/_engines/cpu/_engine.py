"""The Numba kernels, on all cores."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import numpy as np

from jaxfront._core._dispatch import Implementation
from jaxfront._numba._aligned import aligned_zeros
from jaxfront._numba._target import HAS_INT8, HAS_VNNI
from jaxfront._numba._threads import ThreadPool
from jaxfront.kmeans._engines._interface import HOST_SPARE_NBYTES, Hints, Moves
from jaxfront.kmeans._engines.cpu import _cluster_sums
from jaxfront.kmeans._engines.cpu._floors import Ranking
from jaxfront.kmeans._engines.cpu._nearest import UNSETTLED, Scratch
from jaxfront.kmeans._engines.cpu._points import LANES, blank_points
from jaxfront.kmeans._engines.cpu._screen import BLOCK, MOST_INT8_COLUMNS, SLAB, Screen
from jaxfront.kmeans._engines.cpu._sieve import Sieve, SieveScratch
from jaxfront.kmeans._points._fixed_point import FixedPoint
from jaxfront.kmeans._points._rows import unit_rows
from jaxfront.kmeans._points._source import Source, read_only

_FEW_ROWS = 16  # Measuring every centroid for so few takes less time than building another screen.
_MOST_GROUPS, _GROUP_SEPARATION = 16, 8  # Sixteen centroids are always within a search's patience.
_LEAST_SIFTED_VALUES = 1 << 22  # A smaller chunk would never win back the time to compile the sieve.
_MOST_SIFTED_CENTROIDS, _MOST_SIFTED_COLUMNS = 4096, 1024
_SMALL_SUMS = 1 << 16
_LEAST_TASK_WORK = 1 << 23  # Byte products, of which 2^23 take about as long as handing a task out.


class CpuEngine:
    """An `Engine` whose chunks are NumPy arrays."""

    implementation: Implementation = "cpu"

    def __init__(self, columns: int, cosine: bool) -> None:
        self.cosine, self.columns = cosine, columns
        # In few columns, neighbours are too close for int8, and the product is not what takes the time.
        self.int8 = HAS_INT8 and LANES < columns <= MOST_INT8_COLUMNS
        self.needed_floats = False
        # The bits of the sieves' products. A sieve that leaves too many rows is not tried again.
        self.sieves = [16, 32] if HAS_INT8 and columns >= 8 else [32]
        self.team = ThreadPool()
        self.every_entry = functools.lru_cache(2)(np.arange)
        self.scratch = functools.cache(lambda member: Scratch(columns))
        self.sieve_scratch = functools.cache(lambda member: SieveScratch(columns))

    @property
    def kernel(self) -> str:
        if not self.int8:
            return "portable"
        return ("vnni" if HAS_VNNI else "avx2") + ("+portable" if self.needed_floats else "")

    def spare_nbytes(self) -> int:
        return HOST_SPARE_NBYTES

    def in_place(self, source: Source, room: int) -> Callable[[slice], np.ndarray] | None:
        matrix = source.matrix
        if isinstance(matrix, jax.Array) and [d.platform for d in matrix.devices()] == ["cpu"]:
            source = Source(np.asarray(matrix))
        array = source.in_memory()
        return None if array is None else array.__getitem__

    def put(self, rows: np.ndarray, room: int) -> np.ndarray:
        return rows

    def fetch(self, chunk: np.ndarray, entries: np.ndarray) -> np.ndarray:
        return chunk[entries]

    def ranges(self, chunk: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        found = [blank_points(2, self.columns) for _ in range(self.team.size)]
        for smallest, _ in found:
            smallest[:] = np.inf
        self.team.run(
            lambda member, span: _cluster_sums.extend_ranges(
                chunk[span], self.cosine, *found[member], np.empty(16)
            ),
            self.spans(len(chunk), 0),
        )
        return np.min(found, axis=0)[0, : self.columns], np.max(found, axis=0)[1, : self.columns]

    def searcher(self, centroids: np.ndarray, moves: np.ndarray | None = None, room: int = 0) -> "_Search":
        return _Search(self, centroids, moves)

    def sums(self, k: int, number_format: FixedPoint) -> "_Sums":
        return _Sums(self, k, number_format)

    def close(self) -> None:
        self.team.close()

    def sifts(self, rows: int, k: int) -> bool:
        """Whether the sieve saves time. Its product costs more than int8's, and all else about it less."""
        if not self.sieves or rows * (self.columns + 32) < _LEAST_SIFTED_VALUES:
            return False
        if not 1 < k <= _MOST_SIFTED_CENTROIDS or self.columns > _MOST_SIFTED_COLUMNS:
            return False
        even = (80 + 4096 / self.columns) / (2 if self.int8 and self.sieves[0] == 32 else 1)
        return self.columns <= LANES or k <= even

    def spans(self, rows: int, k: int) -> list[slice]:
        """Tasks that shrink toward the end: few calls, and yet all threads finish together."""
        row_work = (k + 32) * (self.columns + 32)
        unit = BLOCK * (1 + _LEAST_TASK_WORK // (row_work * BLOCK))
        most = max(1, 2**35 // (row_work * unit))  # Ctrl-C waits for the tasks in hand.
        spans, start = [], 0
        while start < rows:
            size = unit * min(most, max(1, 2 * (rows - start) // (3 * self.team.size * unit)))
            spans.append(slice(start, min(start + size, rows)))
            start += size
        return spans


class _Search:
    """Tries the quickest screen, and hands on the rows for which it rules out too little.

    A screen's error grows with the distance from its centre. So where the centroids lie in a few groups far
    apart, such rows first get a screen about their own group. What is left gets float32.
    """

    def __init__(self, engine: CpuEngine, centroids: np.ndarray, moves: np.ndarray | None) -> None:
        self._engine, self._k = engine, len(centroids)
        if moves is not None and engine.cosine:  # Centroids are of length one only to their last bit.
            moves = np.where(moves > 0, moves * (1 + 1e-5) + 1e-14, 0)
        self._moves, self._ranking = moves, Ranking.of(self._k, moves)
        self._sieves: dict[int, Sieve] = {}
        self._centroids = read_only(np.ascontiguousarray(centroids))
        some = self._some_points(31)
        self._centre = np.sort(some, axis=0)[len(some) // 2]  # An outlier would drag a mean away.
        self._patience = 16 + min(self._k, SLAB) // 8
        self._screens: dict[tuple[int | None, bool], Screen] = {}
        self._screen(None, engine.int8)

    def __call__(
        self, chunk: np.ndarray, hints: Hints | None = None, out: np.ndarray | None = None, /
    ) -> tuple[np.ndarray, np.ndarray]:
        rows, int8 = len(chunk), self._engine.int8
        hints = hints or Hints(np.full(rows, -1, np.int32), np.zeros(rows, np.float32))
        labels, distances = np.empty(rows, np.int32), np.empty(rows) if out is None else out
        results = (*hints, labels, distances)
        run = functools.partial(self._run, chunk, results)
        sifts = self._engine.sifts(rows, self._k)
        entries = self._sift(chunk, results) if sifts else self._engine.every_entry(rows)
        if run(entries, self._screen(None, int8), self._patience):
            return labels, distances
        entries = np.flatnonzero(distances == UNSETTLED)
        groups: list[tuple[int | None, np.ndarray]] = [(None, entries)]
        if len(entries) > _FEW_ROWS and len(self._anchors) > 1:
            nearest = _Search(self._engine, self._anchors.astype(self._centroids.dtype), None)(chunk)[0][
                entries
            ]
            groups = [(group, entries[nearest == group]) for group in range(len(self._anchors))]
        for group, mine in groups:
            if len(mine) > _FEW_ROWS and group is not None and int8:
                run(mine, self._screen(group, True), self._patience)
                mine = mine[distances[mine] == UNSETTLED]
            many = len(mine) > _FEW_ROWS
            self._engine.needed_floats |= many
            run(mine, self._screen(group, False) if many else self._screen(None, int8), SLAB)
        return labels, distances

    def _some_points(self, most: int) -> np.ndarray:
        some = self._centroids[:: -(-self._k // most)]
        return unit_rows(some) if self._engine.cosine else some.astype(np.float64)

    @functools.cached_property
    def _anchors(self) -> np.ndarray:
        """A point in each group of centroids, farthest first, or none unless there are few, tight groups."""
        some, chosen = self._some_points(8 * _MOST_GROUPS), [0]
        squares = np.square(some - some[0]).sum(1)
        tight = squares.max() / _GROUP_SEPARATION**2
        while squares.max() > tight:
            if len(chosen) == _MOST_GROUPS:
                return some[:0]
            chosen.append(int(squares.argmax()))
            squares = np.minimum(squares, np.square(some - some[chosen[-1]]).sum(1))
        return some[chosen]

    def _screen(self, group: int | None, int8: bool) -> Screen:
        if (group, int8) not in self._screens:
            centre = self._centre if group is None else self._anchors[group]
            screen = Screen.build(
                self._centroids, self._engine.cosine, self._ranking.order, centre, int8=int8
            )
            shared = next(iter(self._screens.values()), screen).points
            self._screens[group, int8] = dataclasses.replace(screen, points=shared)
        return self._screens[group, int8]

    def _sift(self, chunk: np.ndarray, results: tuple[np.ndarray, ...]) -> np.ndarray:
        """Settles most rows, and returns the others."""
        engine, left = self._engine, []
        if (bits := engine.sieves[0]) not in self._sieves:
            plain, screen = chunk.dtype == np.float32 and not engine.cosine, self._screen(None, engine.int8)
            self._sieves[bits] = Sieve.build(
                screen, engine.columns, self._moves, plain_float32=plain, int16=bits == 16
            )
        sieve = self._sieves[bits]

        def work(member: int, span: slice) -> None:
            mine = tuple(part[span] for part in results)
            left.append(
                span.start + engine.sieve_scratch(member).sift(chunk[span], engine.cosine, sieve, mine)
            )

        engine.team.run(work, engine.spans(len(chunk), self._k))
        entries = np.concatenate(left)
        if len(entries) > len(chunk) / (4 if bits == 16 else 2):
            del engine.sieves[0]
        return entries

    def _run(
        self,
        chunk: np.ndarray,
        results: tuple[np.ndarray, ...],
        entries: np.ndarray,
        screen: Screen,
        patience: int,
    ) -> bool:
        """Returns whether all `entries` settled, with at most `patience` centroids of a slab measured."""
        engine, settled = self._engine, []

        def work(member: int, span: slice) -> None:
            task = (chunk, entries[span], engine.cosine, screen, self._ranking, patience, results)
            settled.append(engine.scratch(member).search(*task))

        engine.team.run(work, engine.spans(len(entries), self._k))
        return all(settled)


class _Sums:
    """Each thread has its own copy of small sums, and its own range of clusters in large ones."""

    def __init__(self, engine: CpuEngine, k: int, number_format: FixedPoint) -> None:
        self._engine, self._base = engine, number_format.base
        self._scales = blank_points(1, engine.columns)[0]
        self._scales[: engine.columns] = number_format.scales
        shape = (k, number_format.limbs, len(self._scales))
        copies = engine.team.size if math.prod(shape) <= _SMALL_SUMS else 1
        self._copies = aligned_zeros((copies, *shape), np.int64)

    def move(self, chunk: np.ndarray, moves: Moves) -> None:
        (copies, k, *_), count = self._copies.shape, len(moves.entries)
        shares = min(self._engine.team.size, 1 + count * chunk.shape[1] // 2**16)

        def work(_: int, share: int) -> None:
            low, high = (share * k // shares, (share + 1) * k // shares) if copies == 1 else (0, k)
            span = (
                slice(None) if copies == 1 else slice(share * count // shares, (share + 1) * count // shares)
            )
            mine, sums = (part[span] for part in moves), self._copies[share % copies]
            _cluster_sums.move_rows(
                chunk, self._engine.cosine, *mine, self._scales, self._base, low, high, sums
            )

        self._engine.team.run(work, range(shares))

    def read(self) -> np.ndarray:
        sums = self._copies[0] if len(self._copies) == 1 else self._copies.sum(0)
        return sums[:, :, : self._engine.columns]
