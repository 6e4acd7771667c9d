"""Evaluates a curve at many sizes at once.

`np.interp` would search the knots once for each of the time, the band's two ends and the source, and takes
several times as long. Here one search serves all four.
"""

from typing import NamedTuple

import numpy as np

from jaxfront.cost._collectives._prediction import Prediction
from jaxfront.cost._collectives.fit._curve import Curve

_SOURCES = np.array(["measured", "interpolated", "extrapolated"], object)
_MEASURED, _INTERPOLATED, _EXTRAPOLATED = range(3)
_CHUNK = 1 << 14  # Sizes at a time, so that temporaries stay in the processor's cache.
_MANTISSA_BITS = 52
_MOST_BUCKET_BITS = 11


class Predictor:
    """Gives a curve's time, band and source for float64 sizes of at least 0."""

    def __init__(self, curve: Curve) -> None:
        knots = curve._knots
        sizes = np.array(knots.nbytes)
        self._sizes = sizes
        self._search = _KnotSearch(sizes)
        self._lines = [
            _segments(sizes, np.array(line))
            for line in (knots.seconds, knots.low, knots.high)
            if line is not None
        ]
        # Two entries for each knot: the source at it, and from it to the next.
        first, last = curve.nbytes[0], curve.nbytes[-1]
        at = np.where((sizes >= first) & (sizes <= last), _MEASURED, _EXTRAPOLATED)
        after = np.where((sizes >= first) & (sizes < last), _INTERPOLATED, _EXTRAPOLATED)
        self._sources = _SOURCES[np.stack([at, after], axis=1).ravel()]

    def __call__(self, nbytes: np.ndarray) -> Prediction:
        flat = np.ascontiguousarray(nbytes).reshape(-1)
        times = np.empty((len(self._lines), len(flat)))
        source_index = np.empty(len(flat), np.intp)
        for start in range(0, len(flat), _CHUNK):
            chunk = slice(start, start + _CHUNK)
            knot = self._search(flat[chunk])
            past = flat[chunk] - self._sizes.take(knot)
            source_index[chunk] = 2 * knot + (past > 0)
            for line, out in zip(self._lines, times, strict=True):
                seconds = line.start.take(knot) + line.slope.take(knot) * past
                np.minimum(seconds, line.most.take(knot), out=out[chunk])
        sources = self._sources.take(source_index)
        if nbytes.ndim == 0:
            seconds, *band = times[:, 0].tolist()
            return Prediction(seconds, sources[0], *band)
        seconds, *band = (row.reshape(nbytes.shape) for row in times)
        return Prediction(seconds, sources.reshape(nbytes.shape), *band)


class _Segments(NamedTuple):
    """The line from each knot on. `most` keeps rounding from passing the next knot, so no time ever falls."""

    start: np.ndarray
    slope: np.ndarray
    most: np.ndarray


def _segments(sizes: np.ndarray, values: np.ndarray) -> _Segments:
    slopes = np.diff(values) / np.diff(sizes)
    return _Segments(values, np.r_[slopes, slopes[-1]], np.r_[np.maximum(values[:-1], values[1:]), np.inf])


class _KnotSearch:
    """`np.searchsorted(sizes, nbytes, "right") - 1`, which would take most of a prediction's time.

    Positive floats sort like their bits, so a size's leading bits name a bucket, and a table gives the last
    knot before that bucket. A few steps without branches then pass the knots inside it.
    """

    def __init__(self, sizes: np.ndarray) -> None:
        # An octave has about as many buckets as the curve has knots.
        self._shift = _MANTISSA_BITS - min(len(sizes).bit_length(), _MOST_BUCKET_BITS)
        buckets = sizes[1:].view(np.int64) >> self._shift
        self._first_bucket = buckets[0] - 1
        self._knot_before = np.searchsorted(buckets, np.arange(self._first_bucket, buckets[-1] + 2))
        fullest = int(np.diff(self._knot_before).max())
        self._steps = [1 << bit for bit in reversed(range(fullest.bit_length()))]
        self._sizes = np.r_[sizes, np.inf]

    def __call__(self, nbytes: np.ndarray) -> np.ndarray:
        bucket = (nbytes.view(np.int64) >> self._shift) - self._first_bucket
        knot = self._knot_before.take(bucket, mode="clip")
        for step in self._steps:
            knot += step * (self._sizes.take(knot + step, mode="clip") <= nbytes)
        return knot
