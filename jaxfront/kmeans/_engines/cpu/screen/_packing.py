"""Centroids, coded and laid out for the screen's tile."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxfront._numba._aligned import aligned_zeros
from jaxfront._numba._jit import lean_kernel
from jaxfront._numba._pointers import advance, load_float64, named_rows, pointers, store
from jaxfront._numba._simd import minimum, no_unrolling
from jaxfront.kmeans._engines.cpu._hamerly import Ranking
from jaxfront.kmeans._engines.cpu._points import LANES, Frame, Rows, blank_points, centre_row, factor_of
from jaxfront.kmeans._engines.cpu._products import PANEL, SUMS_IN_INT16
from jaxfront.kmeans._engines.cpu.screen._bounds import (
    BLOCK,
    LARGEST_CODE,
    MOST_SEGMENT_COLUMNS,
    TERMS,
    Coding,
    Terms,
    finish_terms,
    quantise,
)

_FARTHEST_CENTROID = 2.0**40
_SQUARE = Terms._fields.index("square")


class PackedCentroids(NamedTuple):
    """All that the screen's kernel knows of the centroids.

    Attributes:
      points: The centroids as points, [k, width], in their own order.
      ranking: The order of the panels' centroids.
      frame: What makes c of a point.
      coding: The form of the codes.
      panels: The codes, [panels, panel_words, PANEL], with a word of biases before each segment.
      panel_words: The words of a centroid's codes and biases.
      terms: [panels, TERMS, PANEL]. Padding has infinite bounds, so it is never a candidate.
    """

    points: NDArray[np.float64]
    ranking: Ranking
    frame: Frame
    coding: Coding
    panels: NDArray[np.int32]
    panel_words: int
    terms: NDArray[np.float32]


class _Encoded(NamedTuple):
    """Centroids in their own order. For int8 `floats` holds one block, and otherwise `codes` is empty."""

    points: NDArray[np.float64]
    floats: NDArray[np.float32]
    codes: NDArray[np.uint8]
    terms: NDArray[np.float32]  # [blocks, TERMS, BLOCK]
    squares: NDArray[np.float64]  # Of one block.


def pack_centroids(centroids: Rows, ranking: Ranking, centre: np.ndarray, *, int8: bool) -> PackedCentroids:
    """Codes `centroids` about the point `centre`, and packs them in the order of `ranking`."""
    k = centroids.size
    frame = _frame_about(centre, centroids)
    coding = _coding_of(centroids, int8)
    encoded = _Encoded(
        points=blank_points(k, centroids.columns),
        floats=np.empty((BLOCK if int8 else k, centroids.width), np.float32),
        codes=np.empty((k if int8 else 0, centroids.width), np.uint8),
        terms=np.zeros((math.ceil(k / BLOCK), TERMS, BLOCK), np.float32),
        squares=np.zeros(BLOCK),
    )
    _encode_centroids(centroids, frame, coding, encoded)

    terms = encoded.terms.transpose(0, 2, 1).reshape(-1, TERMS)
    terms[:, :_SQUARE] *= -2
    panel_terms = _panels(terms, ranking.order)
    panel_terms[-1, _SQUARE, (k - 1) % PANEL + 1 :] = np.inf
    if int8:
        words = _signed_words(encoded.codes, coding)
    else:
        words = np.column_stack([np.zeros(k, np.int32), encoded.floats.view(np.int32)[:, : coding.words]])
    panels = _panels(words, ranking.order)
    return PackedCentroids(encoded.points, ranking, frame, coding, panels, words.shape[1], panel_terms)


def _frame_about(centre: np.ndarray, centroids: Rows) -> Frame:
    padded = blank_points(1, centroids.columns)[0]
    padded[: centroids.columns] = centre
    radius = 2.0
    if not centroids.cosine:
        corners = centroids.values.max(0), centroids.values.min(0)
        radius = max(np.abs(corner - centre).max() for corner in corners) * math.sqrt(centroids.columns)
    return Frame(padded, _FARTHEST_CENTROID / max(float(radius), 1e-130))


def _coding_of(centroids: Rows, int8: bool) -> Coding:
    if not int8:
        return Coding(False, centroids.columns, centroids.columns, centroids.width)
    segments = math.ceil(centroids.width / MOST_SEGMENT_COLUMNS) if SUMS_IN_INT16 else 1
    segment_columns = LANES * math.ceil(centroids.width / (segments * LANES))
    words = math.ceil(centroids.columns / 4)
    return Coding(True, words, min(words, segment_columns // 4), segment_columns)


@lean_kernel
def _encode_centroids(centroids: Rows, frame: Frame, coding: Coding, out: _Encoded) -> None:
    """Fills in the point, the codes and the terms of each centroid."""
    no_unrolling()
    centroids = pointers(centroids)
    frame = pointers(frame)
    out = pointers(out)
    width = centroids.width
    for first in range(0, centroids.size, BLOCK):
        count = minimum(centroids.size - first, BLOCK)
        floats = advance(out.floats, 0 if coding.int8 else first * width)
        for r in range(count):
            row = advance(centroids.values, (first + r) * centroids.columns)
            point = advance(out.points, (first + r) * width)
            factor = factor_of(centroids, first + r)
            for j in range(0, centroids.columns, LANES):
                store(point, j, load_float64(row, j, centroids.columns, LANES) * factor)
            out.squares[r] = centre_row(centroids, first + r, factor, frame, advance(floats, r * width))
        terms = named_rows(Terms, advance(out.terms, first * TERMS), BLOCK)
        if coding.int8:
            quantise(floats, count, width, coding, advance(out.codes, first * width), terms)
        finish_terms(out.squares, count, width, coding.int8, terms)


def _signed_words(codes: NDArray[np.uint8], coding: Coding) -> NDArray[np.int32]:
    """The signed codes as words. Each segment opens with the bias that cancels the rows' offset."""
    signed = (codes - np.uint8(LARGEST_CODE)).view(np.int32)
    unsigned = codes.view(np.uint32)
    pair_sums = (unsigned & 0xFF00FF) + ((unsigned >> 8) & 0xFF00FF)  # One in each half of a word.
    pieces = []
    for start in range(0, coding.words, coding.segment_words):
        segment = slice(start, min(start + coding.segment_words, coding.words))
        pieces += [_biases(pair_sums[:, segment]), signed[:, segment]]
    return np.concatenate(pieces, axis=1)


def _biases(pair_sums: np.ndarray) -> NDArray[np.int32]:
    """A word for each centroid: minus the offset times the sum of its signed codes, or of each half."""
    words = pair_sums.shape[1]
    if SUMS_IN_INT16:
        sums = pair_sums.sum(1, dtype=np.uint32, keepdims=True).view(np.uint16).astype(np.int64)
        return (LARGEST_CODE * (2 * LARGEST_CODE * words - sums)).astype(np.int16).view(np.int32)
    sums = pair_sums.view(np.uint16).sum(1, dtype=np.int64, keepdims=True)
    return (LARGEST_CODE * (4 * LARGEST_CODE * words - sums)).astype(np.int32)


def _panels(table: np.ndarray, order: NDArray[np.int32]) -> np.ndarray:
    """[centroids, m] as [panels, m, PANEL], in `order`."""
    rows = table.take(order, axis=0)
    packed = aligned_zeros((len(rows) // PANEL, table.shape[1], PANEL), table.dtype)
    packed[:] = rows.reshape(len(packed), PANEL, -1).transpose(0, 2, 1)
    return packed
