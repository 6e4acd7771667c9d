"""The prefilter's bound, and the centroids laid out for it.

The bound. With x and c centred, scaled and rounded to float32, the tile adds up |x|^2 - 2 x.c + |c|^2. Each
of its d + 1 additions loses at most 2^-24 (|x| + |c|)^2 <= 2^-23 (|x|^2 + |c|^2), and with the inputs, the
products and |x|^2 itself the loss is under 4 (d + 4) 2^-24 (|x|^2 + |c|^2). That share of both squares is
left out, and `TINY` for what underflows.

On x86 the product is twice as fast in 16 bits. Then x = step_x * u with |u| <= L, and u is rounded to q, by
h = 0.51 sqrt(d) at most, as is c's v. So u.v <= q_x.q_c + 2 h L + h^2, and the sums start from that bias.

Positive floats are ordered as their bits are, so a bound's last bits give way to its centroid's place, which
can only lower it, and an integer minimum finds both. Any negative bound counts as zero.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxfront.kmeans._engines.cpu._hamerly import Ranking, rank_by_shift
from jaxfront.kmeans._engines.cpu._points import TINY, Frame, Rows
from jaxfront.kmeans._engines.cpu._products import TILE

CODE_NORM = 32_000  # L, as it is meant.
_MOST_CODE_NORM = 32_100  # L, as rounding can make it.


class TiledCentroids(NamedTuple):
    """All that the prefilter's kernel knows of the centroids.

    Attributes:
      points: The centroids as points, [k, width], in their own order.
      ranking: The order of the tiles' centroids.
      frame: What makes c of a point. The scale is a power of two.
      centres_in_float32: Whether the rows are float32 points, and the frame is exact in that type.
      float32_centre: The frame's centre, for that case.
      int16: Whether the product is of 16-bit codes. Otherwise it is in float32.
      bias: What products of codes start from.
      kept_share: What is left of a square once the rounding is allowed for.
      place_mask: The bits of a bound that hold a place.
      words: The 32-bit words of a centroid in a tile.
      tiles: [k / TILE, words, TILE], viewed as float32: -2 c, or the codes of c.
      steps: -2 times the codes' steps.
      offsets: What is kept of |c|^2. That of padding is infinite.
    """

    points: NDArray[np.float64]
    ranking: Ranking
    frame: Frame
    centres_in_float32: bool
    float32_centre: NDArray[np.float32]
    int16: bool
    bias: int
    kept_share: float
    place_mask: int
    words: int
    tiles: NDArray[np.float32]
    steps: NDArray[np.float32]
    offsets: NDArray[np.float32]


def tile_centroids(
    points: NDArray[np.float64], frame: Frame, shifts: NDArray[np.float64] | None, rows: Rows, *, int16: bool
) -> TiledCentroids:
    """Packs the centroids `points` for a search of rows like `rows`, in about the given `frame`."""
    k = len(points)
    columns = rows.columns
    ranking = rank_by_shift(k, shifts, TILE)
    scale = math.ldexp(0.5, math.frexp(frame.scale)[1])
    with np.errstate(over="ignore"):
        float32_centre = frame.centre.astype(np.float32)
    rows_are_points = rows.values.dtype == np.float32 and not rows.cosine
    frame_is_exact = 2.0**-100 < scale < 2.0**100 and bool((float32_centre == frame.centre).all())

    c = (points[ranking.order] - frame.centre) * scale
    squares = np.einsum("ij,ij->i", c, c)
    kept_share = 1 - 4 * (columns + 4) * 2.0**-24
    offsets = (kept_share * squares - TINY).astype(np.float32)
    offsets[k:] = np.inf
    steps = (np.sqrt(squares) / CODE_NORM + TINY).astype(np.float32)
    if int16:
        words = np.rint(c[:, : columns + columns % 2] / steps[:, None]).astype(np.int16).view(np.float32)
    else:
        words = (-2 * c[:, :columns]).astype(np.float32)
    rounding = 0.51 * math.sqrt(columns)
    return TiledCentroids(
        points=points,
        ranking=ranking,
        frame=Frame(frame.centre, scale),
        centres_in_float32=rows_are_points and frame_is_exact,
        float32_centre=float32_centre,
        int16=int16,
        bias=math.ceil(rounding * (2 * _MOST_CODE_NORM + rounding)),
        kept_share=kept_share,
        place_mask=(1 << (len(ranking.order) - 1).bit_length()) - 1,
        words=words.shape[1],
        tiles=np.ascontiguousarray(words.reshape(-1, TILE, words.shape[1]).transpose(0, 2, 1)),
        steps=-2 * steps,
        offsets=offsets,
    )
