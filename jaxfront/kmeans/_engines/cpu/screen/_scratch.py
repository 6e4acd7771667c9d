"""What the screen's stages hand each other."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxfront._numba._aligned import aligned_zeros
from jaxfront._numba._pointers import Pointer
from jaxfront.kmeans._engines.cpu._hamerly import Queues
from jaxfront.kmeans._engines.cpu._points import point_width
from jaxfront.kmeans._engines.cpu.screen._bounds import BLOCK, BOUNDS_STRIDE, SLAB, TERMS

UNDECIDED = -1.0
"""The distance of a row that a search left to a finer screen."""


class State(NamedTuple):
    """What is known of each row in a block, as the rows of one float64 table."""

    square: Pointer[float]  # |x|^2.
    distance: Pointer[float]  # Squared, to the nearest centroid so far.
    runner_up: Pointer[float]  # The least squared distance measured to a centroid that lost.
    slab_bound: Pointer[float]  # The least bound of a centroid of this slab that was not measured.
    least_bound: Pointer[float]  # The same over all slabs so far.
    lower_bound: Pointer[float]  # Hamerly's.
    factor: Pointer[float]


class Slab(NamedTuple):
    """The places in the ranking whose bounds are in the scratch."""

    start: int
    size: int


class Scratch(NamedTuple):
    """One thread's room for a block of rows."""

    floats: NDArray[np.float32]  # The centred rows.
    codes: NDArray[np.uint8]
    tiles: NDArray[np.int32]  # Either of those as [BLOCK / TILE, words, TILE], which a tile reads in one run.
    terms: NDArray[np.float32]
    state: NDArray[np.float64]
    bounds: NDArray[np.float32]  # Of each row against a slab.
    candidates: NDArray[np.int32]  # Of one row, as places in the slab.
    levels: NDArray[np.int32]
    queues: Queues

    @classmethod
    def allocate(cls, columns: int) -> "Scratch":
        shape = BLOCK, point_width(columns)
        return cls(
            floats=aligned_zeros(shape, np.float32),
            codes=aligned_zeros(shape, np.uint8),
            tiles=aligned_zeros(shape, np.int32),
            terms=aligned_zeros((TERMS, BLOCK), np.float32),
            state=aligned_zeros((len(State._fields), BLOCK), np.float64),
            bounds=aligned_zeros((BLOCK, BOUNDS_STRIDE), np.float32),
            candidates=np.zeros(SLAB, np.int32),
            levels=np.zeros(BLOCK, np.int32),
            queues=Queues.empty(),
        )
