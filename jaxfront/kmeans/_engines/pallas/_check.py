"""What the kernel must get right on a device before it is used there."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxfront.kmeans._engines.pallas._screen import HalfScreen, Shortlist
from jaxfront.kmeans._engines.xla._screen import screen_of, screen_size
from jaxfront.pallas.assign._plan import Target

_ROWS = 128
_CENTROIDS = 380


def check(target: Target) -> None:
    """Raises unless the kernel agrees with float64 distances.

    It looks at the kernel's own results, since the later rounds could hide a fault. The narrow case keeps its
    rows in shared memory and the wide one streams them, with bounds tight enough to test the adder.
    """
    random = np.random.default_rng(0)
    narrow_columns = 100 if target.instruction == "wgmma" else 60
    for columns, fine in [(narrow_columns, False), (120, True)]:
        centroids = random.standard_normal((_CENTROIDS, columns), np.float32)
        x = random.standard_normal((_ROWS, columns), np.float32)
        # Near a centroid all terms of a product have one sign, which is the worst for an adder that cuts.
        x[::2] = centroids[random.integers(_CENTROIDS, size=_ROWS // 2)] + x[::2] / 100
        _compare(x, centroids, target, fine=fine)


def _compare(x: np.ndarray, centroids: np.ndarray, target: Target, *, fine: bool) -> None:
    """Checks the shortlists of whole blocks of float32 rows, few of which may be near a tie."""
    k = len(centroids)
    with jax.enable_x64(True):
        padded = np.pad(centroids, [(0, screen_size(k) - k), (0, 0)], mode="edge")
        half, listed = jax.device_get(_shortlist(x, padded, k, target, fine))
    rows, points = ((a.astype(np.float64) - half.centre) * half.scale for a in (x, centroids))
    squares = np.square(points).sum(1)
    table = squares - 2 * np.einsum("nd,kd->nk", rows, points)
    nearest = table.argmin(1)
    least = table.min(1)
    is_candidate = (listed.candidates[:, :, None] == np.arange(k)).any(0)
    gaps = np.where(is_candidate, np.inf, table).min(1) - listed.rest
    faults = {
        "labels are wrong": listed.sure & (listed.candidates[0] != nearest),
        "bounds are too high": ~(gaps >= 0),
        "bounds are too low": gaps > (squares.max() + np.abs(least)) / (2000 if fine else 200),
        "labels are in doubt": ~listed.sure & (listed.sure.mean() < 0.5),
    }
    for fault, where in faults.items():
        if where.any():
            raise RuntimeError(f"the assignment kernel's {fault} in {where.sum()} of {len(x)} rows")


@functools.partial(jax.jit, static_argnames=("target", "fine"))
def _shortlist(
    x: jax.Array, padded: jax.Array, k: int, target: Target, fine: bool
) -> tuple[HalfScreen, Shortlist]:
    half = HalfScreen.of(screen_of(padded, k, False), jnp.float32, fine=fine)
    return half, half.shortlist(x, False, target)
