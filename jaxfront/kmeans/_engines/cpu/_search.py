"""Which kernel gets which rows. Every choice here changes the time alone."""

import functools
import math

import numpy as np
from numpy.typing import NDArray

from jaxfront.kmeans._engines._interface import Hints
from jaxfront.kmeans._engines.cpu._hamerly import rank_by_shift
from jaxfront.kmeans._engines.cpu._points import LANES, Assignment, Rows
from jaxfront.kmeans._engines.cpu._products import HAS_INT8, PANEL, SUMS_IN_INT16
from jaxfront.kmeans._engines.cpu._workers import Workers
from jaxfront.kmeans._engines.cpu.prefilter._packing import TiledCentroids, tile_centroids
from jaxfront.kmeans._engines.cpu.screen._bounds import MOST_INT8_COLUMNS, SLAB
from jaxfront.kmeans._engines.cpu.screen._packing import PackedCentroids, pack_centroids
from jaxfront.kmeans._engines.cpu.screen._scratch import UNDECIDED
from jaxfront.kmeans._points._rows import unit_rows
from jaxfront.kmeans._points._source import read_only

_FEW_ROWS = 16  # Measuring every centroid for so few takes less time than packing the centroids again.
_MOST_GROUPS = 16  # So many candidates are never too many, so the search for a row's group needs no groups.
_GROUP_SEPARATION = 8
_LEAST_PREFILTERED_VALUES = 1 << 22  # A smaller chunk would never win back the time to compile the prefilter.
_MOST_PREFILTERED_CENTROIDS = 4096
_MOST_PREFILTERED_COLUMNS = 1024


class Strategy:
    """The precisions that an engine's searches use, and what they have learnt of its rows.

    Attributes:
      int8: Whether the screen starts in int8.
      needed_float32: Whether that has been too coarse for more than a few rows.
      prefilter_bits: The precisions that the prefilter has left to try, the quickest first.
    """

    def __init__(self, columns: int) -> None:
        self._columns = columns
        # In few columns, neighbours are too close for int8, and the product is not what takes the time.
        self.int8 = HAS_INT8 and LANES < columns <= MOST_INT8_COLUMNS
        self.needed_float32 = False
        self.prefilter_bits = [16, 32] if HAS_INT8 and columns >= 8 else [32]

    @property
    def kernel(self) -> str:
        if not self.int8:
            return "portable"
        return ("avx2" if SUMS_IN_INT16 else "vnni") + ("+portable" if self.needed_float32 else "")

    def prefilters(self, rows: int, k: int) -> bool:
        """Whether the prefilter saves time. Its product costs more than int8's, and all else less."""
        if not self.prefilter_bits or rows * (self._columns + 32) < _LEAST_PREFILTERED_VALUES:
            return False
        if not 1 < k <= _MOST_PREFILTERED_CENTROIDS or self._columns > _MOST_PREFILTERED_COLUMNS:
            return False
        break_even = 80 + 4096 / self._columns
        if self.int8 and self.prefilter_bits[0] == 32:
            break_even /= 2
        return self._columns <= LANES or k <= break_even

    def note_prefiltered(self, rows: int, undecided: int) -> None:
        """Gives up the prefilter's present precision if it left too many rows."""
        if undecided > rows / (4 if self.prefilter_bits[0] == 16 else 2):
            del self.prefilter_bits[0]


class CpuSearch:
    """A `Search` that tries the quickest kernel, and hands on the rows for which it rules out too little.

    A screen's error grows with the distance from its centre. So where the centroids lie in a few groups far
    apart, such rows first get a screen about their own group. What is left gets float32.
    """

    def __init__(
        self, workers: Workers, strategy: Strategy, centroids: Rows, shifts: np.ndarray | None
    ) -> None:
        self._workers = workers
        self._strategy = strategy
        self._centroids = centroids._replace(values=read_only(np.ascontiguousarray(centroids.values)))
        if shifts is not None and centroids.cosine:  # Centroids are of length one only to their last bit.
            shifts = np.where(shifts > 0, shifts * (1 + 1e-5) + 1e-14, 0)
        self._shifts = shifts
        self._most_candidates = _MOST_GROUPS + min(centroids.size, SLAB) // 8
        sample = self._sample(31)
        self._median = np.sort(sample, axis=0)[len(sample) // 2]  # An outlier would drag a mean away.
        ranking = rank_by_shift(centroids.size, shifts, PANEL)
        self._quickest = pack_centroids(self._centroids, ranking, self._median, int8=strategy.int8)
        self._packed: dict[tuple[int | None, bool], PackedCentroids] = {}
        self._tiled: dict[int, TiledCentroids] = {}

    def __call__(
        self, chunk: np.ndarray, hints: Hints | None = None, distances: np.ndarray | None = None, /
    ) -> tuple[np.ndarray, np.ndarray]:
        rows = Rows.of(chunk, self._centroids.cosine)
        out = Assignment(
            hints=hints.labels if hints else np.full(rows.size, -1, np.int32),
            lower_bounds=hints.lower_bounds if hints else np.zeros(rows.size, np.float32),
            labels=np.empty(rows.size, np.int32),
            distances=np.empty(rows.size) if distances is None else distances,
        )
        if self._strategy.prefilters(rows.size, self._centroids.size):
            entries = self._prefilter(rows, out)
        else:
            entries = self._workers.all_entries(rows.size)
        if not self._workers.screen(rows, entries, self._quickest, self._most_candidates, out):
            for group, members in self._by_group(chunk, np.flatnonzero(out.distances == UNDECIDED)):
                self._screen_finely(rows, members, group, out)
        return out.labels, out.distances

    def _prefilter(self, rows: Rows, out: Assignment) -> NDArray[np.intp]:
        """Decides most rows, and returns the others."""
        bits = self._strategy.prefilter_bits[0]
        if bits not in self._tiled:
            packed = self._quickest
            self._tiled[bits] = tile_centroids(
                packed.points, packed.frame, self._shifts, rows, int16=bits == 16
            )
        undecided = self._workers.prefilter(rows, self._tiled[bits], out)
        self._strategy.note_prefiltered(rows.size, len(undecided))
        return undecided

    def _by_group(
        self, chunk: np.ndarray, entries: NDArray[np.intp]
    ) -> list[tuple[int | None, NDArray[np.intp]]]:
        """Sorts `entries` by their nearest group of centroids. None stands for all the centroids."""
        if len(entries) <= _FEW_ROWS or len(self._group_centres) <= 1:
            return [(None, entries)]
        centres = Rows.of(self._group_centres.astype(self._centroids.values.dtype), self._centroids.cosine)
        groups, _ = CpuSearch(self._workers, self._strategy, centres, None)(chunk)
        nearest = groups[entries]
        return [(group, entries[nearest == group]) for group in range(centres.size)]

    def _screen_finely(
        self, rows: Rows, entries: NDArray[np.intp], group: int | None, out: Assignment
    ) -> None:
        """Decides all of a group's `entries`."""
        if len(entries) > _FEW_ROWS and group is not None and self._strategy.int8:
            self._workers.screen(
                rows, entries, self._packed_about(group, int8=True), self._most_candidates, out
            )
            entries = entries[out.distances[entries] == UNDECIDED]
        centroids = self._quickest
        if len(entries) > _FEW_ROWS:
            self._strategy.needed_float32 = True
            centroids = self._packed_about(group, int8=False)
        self._workers.screen(rows, entries, centroids, SLAB, out)

    def _packed_about(self, group: int | None, *, int8: bool) -> PackedCentroids:
        if group is None and int8 == self._strategy.int8:
            return self._quickest
        if (group, int8) not in self._packed:
            centre = self._median if group is None else self._group_centres[group]
            packed = pack_centroids(self._centroids, self._quickest.ranking, centre, int8=int8)
            self._packed[group, int8] = packed._replace(points=self._quickest.points)  # One copy is enough.
        return self._packed[group, int8]

    def _sample(self, most: int) -> NDArray[np.float64]:
        """Evenly spaced centroids, as points."""
        some = self._centroids.values[:: math.ceil(self._centroids.size / most)]
        return unit_rows(some) if self._centroids.cosine else some.astype(np.float64)

    @functools.cached_property
    def _group_centres(self) -> NDArray[np.float64]:
        """A point in each group of centroids, farthest first, or none unless there are few, tight groups."""
        sample = self._sample(8 * _MOST_GROUPS)
        chosen = [0]
        squares = np.square(sample - sample[0]).sum(1)
        tight = squares.max() / _GROUP_SEPARATION**2
        while squares.max() > tight:
            if len(chosen) == _MOST_GROUPS:
                return sample[:0]
            chosen.append(int(squares.argmax()))
            squares = np.minimum(squares, np.square(sample - sample[chosen[-1]]).sum(1))
        return sample[chosen]
