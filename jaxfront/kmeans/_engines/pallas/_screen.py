"""Lower bounds on distances from the Pallas kernel.

One XLA pass centres and scales a tile of rows, rounds them to float16, and measures what that lost.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxfront.kmeans._engines.xla._points import points
from jaxfront.kmeans._engines.xla._screen import FLOAT64_SLACK, Screen
from jaxfront.pallas.assign._kernel import Operands, shortlist
from jaxfront.pallas.assign._plan import COLUMN_MULTIPLE, TILE_CENTROIDS, Target

FAR_BOUND = 2.0**79
"""The bound of padding, and of a centroid beyond `_LONGEST_CENTROID`, for any row within `_LONGEST_ROW`."""

# Lengths after centring and scaling.
_TYPICAL_LENGTH = 2.0**9
_LONGEST_ROW = 2.0**30
_LONGEST_CENTROID = 2.0**40

_LARGEST_HALF = 65504


def _lengths(x: jax.Array) -> jax.Array:
    return jnp.sqrt((x * x).sum(1))


def _rounded_to(dtype: DTypeLike, x: jax.Array) -> jax.Array:
    limits = jnp.finfo(dtype)
    return lax.reduce_precision(x, limits.nexp, limits.nmant)


def _scale_of(lengths: jax.Array, is_real: jax.Array, dtype: DTypeLike) -> jax.Array:
    """What brings most centroids, of these `lengths` about the centre, to the middle of float16's range."""
    # The upper quartile of 15, since an outlier would drag a mean.
    typical = jnp.sort(lengths[jnp.arange(15) * is_real.sum() // 15])[11]
    typical = jnp.where(typical > 0, typical, lengths.max())
    most = 2.0**90 if dtype == jnp.float32 else 2.0**400
    return jnp.where(typical > 0, jnp.clip(_TYPICAL_LENGTH / typical, 1 / most, most), 1)


def _halves(x: jax.Array, fine: bool) -> list[jax.Array]:
    """`x` rounded to a normal float16 or zero and, if `fine`, likewise what that leaves over.

    They stay in the type of `x`, because XLA may skip a cast there and back.
    """
    x = jnp.clip(x, -_LARGEST_HALF, _LARGEST_HALF)
    high = lax.reduce_precision(x, 5, 10)
    return [high, lax.reduce_precision(x - high, 5, 10)] if fine else [high]


def _operand(pieces: list[jax.Array]) -> jax.Array:
    joined = jnp.concatenate([piece.astype(jnp.float16) for piece in pieces], 1)
    return jnp.pad(joined, [(0, 0), (0, -joined.shape[1] % COLUMN_MULTIPLE)])


def _rounding(fine: bool) -> float:
    """About what `_halves` takes from a vector, over its length. Any value would be safe."""
    return 2.0**-20 if fine else 2.0**-12


class Shortlist(NamedTuple):
    """Some rows' candidates, a bound on all their other centroids, and whether the first candidate wins."""

    candidates: jax.Array
    rest: jax.Array
    sure: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HalfScreen:
    """Centroids, with what gives a lower bound on every distance from a float16 matrix product.

    With a common centre taken from both and a common scale, |x - c|^2 - |x|^2 = |c|^2 + x.f for f = -2c. Let
    X and F be x and f in float16. What that loses is measured, so clipping and underflow are covered too:

        |x.f - X.F| <= |x - X| |f| + |X| |f - F| <= size * (r |f| + |f - F|),

    where r is `_rounding` and a row's size is max(|X|, |x - X| / r). Tensor cores multiply exactly, but add
    in groups of eight or more, at worst cutting each term and the sum to float32, which loses up to
    1.25 * 2^-23 |X| |F| a column. The kernel's other steps lose less than 2^-18 of |c|^2 + |X| |F| + size *
    margin. So the truth is above the kernel's bound, by at most 2 * (allowance + size * margin).

    A `fine` screen takes X and F as sums of two float16 and is three times as wide: low x high, high x low,
    then high x high. The missing product, and adding up the small ones first, lose too little to count.
    """

    centre: jax.Array
    scale: jax.Array
    factors: jax.Array
    offsets: jax.Array
    allowances: jax.Array
    margins: jax.Array
    fine: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, screen: Screen, dtype: DTypeLike, *, fine: bool) -> "HalfScreen":
        """For rows that are centred and scaled in `dtype`."""
        k, d = screen.points.shape
        is_real = jnp.isfinite(screen.offsets)
        centre = _rounded_to(dtype, screen.centre)
        centred = screen.points - centre
        spread = _lengths(centred)
        scale = _rounded_to(dtype, _scale_of(spread, is_real, dtype))

        near = is_real & (spread * scale < _LONGEST_CENTROID)
        exact = jnp.where(near[:, None], -2 * scale * centred, 0)
        pieces = _halves(exact, fine)
        lengths = _lengths(exact)
        rounded = sum(pieces[1:], pieces[0])
        adding_error = 1.25 * (d + 16) * 2.0**-23 + 2.0**-18
        margins = 1.01 * (
            _rounding(fine) * lengths + _lengths(exact - rounded) + adding_error * _lengths(rounded)
        )
        squares = lengths * lengths / 4
        allowances = 2.0**-18 * squares + 2.0**-60

        def column(values: jax.Array, otherwise: float) -> jax.Array:
            values = jnp.where(near, values, otherwise).astype(jnp.float32)
            return jnp.pad(values, (0, -k % TILE_CENTROIDS), constant_values=otherwise)

        return cls(
            centre=centre.astype(dtype),
            scale=scale.astype(dtype),
            factors=jnp.pad(
                _operand([*pieces, pieces[0]] if fine else pieces), [(0, -k % TILE_CENTROIDS), (0, 0)]
            ),
            offsets=column(squares - allowances, FAR_BOUND),
            allowances=column(allowances, jnp.inf),
            margins=column(margins, 0),
            fine=fine,
        )

    def shortlist(self, rows: jax.Array, cosine: bool, target: Target) -> Shortlist:
        """Runs the kernel on whole blocks of rows. One that is no point, or too far out, bounds nothing."""
        if cosine:
            rows = points(rows, cosine)
        x = (rows.astype(self.centre.dtype) - self.centre) * self.scale
        pieces = _halves(x, self.fine)
        rounded = sum(pieces[1:], pieces[0])
        kept, lost = (_lengths(part.astype(jnp.float32)) for part in (rounded, x - rounded))
        # The later terms cover the rounding of x itself, and what underflows on the way.
        sizes = jnp.maximum(kept, (lost + 2.0**-22 * (kept + lost) + 2.0**-28) / _rounding(self.fine))
        in_range = sizes < _LONGEST_ROW
        sizes = jnp.where(in_range, sizes, 0)
        left = _operand([pieces[1], pieces[0], pieces[0]] if self.fine else pieces)
        candidates, bounds = shortlist(
            Operands(left, sizes, self.factors, self.offsets, self.margins), target
        )
        error = self.allowances[candidates[0]] + sizes * self.margins[candidates[0]]
        clear = bounds[1:].min(0) - bounds[0] > 2.01 * error + FLOAT64_SLACK * sizes * sizes
        # A CPU flushes a subnormal bound to zero, and with it the place that it carries.
        usable = in_range & (bounds[:-1] != 0).all(0)
        return Shortlist(candidates, jnp.where(usable, bounds[-1], -jnp.inf), clear & usable)
