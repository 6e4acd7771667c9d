"""Evaluates a curve's lines at many sizes at once."""

import numpy as np

from jaxfront.cost._collectives._prediction import Prediction
from jaxfront.cost._collectives.fit._curve import Curve

_SOURCES = np.array(["measured", "interpolated", "extrapolated"], object)
_CHUNK = 1 << 14
_MANTISSA_BITS, _MOST_CELL_BITS = 52, 11


class Polyline:
    """A binary search over all knots would take most of the time, on branches that cannot be predicted.

    Positive floats sort like their bits, so a size's leading bits index a table that gives the last knot
    before its cell. A few steps without branches then pass the knots inside the cell.
    """

    def __init__(self, curve: Curve) -> None:
        self._sizes = sizes = np.array(curve._knots.nbytes)
        self._lines = [_segments(sizes, np.array(line)) for line in curve._knots[1:] if line is not None]

        # An octave has about as many cells as the curve has knots.
        self._shift = _MANTISSA_BITS - min(len(sizes).bit_length(), _MOST_CELL_BITS)
        cells = sizes[1:].view(np.int64) >> self._shift
        self._first_cell = cells[0] - 1
        self._before_cell = np.searchsorted(cells, np.arange(self._first_cell, cells[-1] + 2))
        fullest = int(np.diff(self._before_cell).max())
        self._steps = [1 << bit for bit in reversed(range(fullest.bit_length()))]
        self._bounds = np.r_[sizes, np.inf]

        # Two entries for each knot: the source at it, and from it to the next.
        first, last = curve.nbytes[0], curve.nbytes[-1]
        at = np.where((sizes >= first) & (sizes <= last), 0, 2)
        after = np.where((sizes >= first) & (sizes < last), 1, 2)
        self._sources = _SOURCES[np.stack([at, after], axis=1).ravel()]

    def __call__(self, nbytes: np.ndarray) -> Prediction:
        flat = np.ascontiguousarray(nbytes).reshape(-1)
        values, codes = np.empty((len(self._lines), len(flat))), np.empty(len(flat), np.intp)
        for start in range(0, len(flat), _CHUNK):
            chunk = slice(start, start + _CHUNK)
            knot = self._knot(flat[chunk])
            past = flat[chunk] - self._sizes.take(knot)
            codes[chunk] = 2 * knot + (past > 0)
            for (base, slope, cap), out in zip(self._lines, values, strict=True):
                np.minimum(base.take(knot) + slope.take(knot) * past, cap.take(knot), out=out[chunk])
        seconds, *band = (row.reshape(nbytes.shape) if nbytes.ndim else float(row[0]) for row in values)
        sources = self._sources.take(codes)
        return Prediction(seconds, sources.reshape(nbytes.shape) if nbytes.ndim else sources[0], *band)

    def _knot(self, nbytes: np.ndarray) -> np.ndarray:
        """The last knot at or below each size."""
        knot = self._before_cell.take((nbytes.view(np.int64) >> self._shift) - self._first_cell, mode="clip")
        for step in self._steps:
            knot += step * (self._bounds.take(knot + step, mode="clip") <= nbytes)
        return knot


def _segments(sizes: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each segment's first value, its slope, and a cap that keeps rounding from passing the next knot."""
    slopes = np.diff(values) / np.diff(sizes)
    return values, np.r_[slopes, slopes[-1]], np.r_[np.maximum(values[:-1], values[1:]), np.inf]
