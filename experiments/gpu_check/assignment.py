"""The assignment kernel against XLA, for the parts of its two instructions."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from experiments.gpu_check.report import Report, require
from jaxfront.kmeans._engines.pallas._check import check
from jaxfront.pallas.assign._kernel import Operands, shortlist
from jaxfront.pallas.assign._plan import Target

_PLACE_BITS = 4


def _operands(rows: int, k: int, columns: int) -> Operands[jax.Array]:
    """Small multiples of a half, whose bounds are exact in any order of adding, and never zero."""
    random = np.random.default_rng(columns)
    x, factors = (random.integers(-8, 9, (count, columns), np.int8) for count in (rows, k))
    sizes, offsets, margins = (random.integers(0, 9, count).astype(np.float32) for count in (rows, k, k))
    return jax.device_put(
        Operands(x.astype(np.float16), sizes, factors.astype(np.float16), offsets + 0.5, margins)
    )


@jax.jit
def _faults(operands: Operands[jax.Array], labels: jax.Array, bounds: jax.Array) -> dict[str, jax.Array]:
    """How many rows break each of the kernel's promises."""
    x, sizes, factors, offsets, margins = (array.astype(jnp.float32) for array in operands)
    products = jnp.matmul(x, factors.T, precision=lax.Precision.HIGHEST)
    expected = products + offsets[None] - sizes[:, None] * margins[None]
    without_place = lax.bitcast_convert_type(bounds, jnp.int32) >> _PLACE_BITS << _PLACE_BITS
    found = lax.bitcast_convert_type(without_place, jnp.float32)
    # A label out of range reads NaN.
    of_candidates = jnp.take_along_axis(expected, labels.T, 1, mode="fill").T
    is_candidate = (labels[:, :, None] == jnp.arange(len(factors))[None, None]).any(0)
    return {
        "the first bound is not the least": (found[0] != expected.min(1)).sum(),
        "a bound is not its candidate's": (found[:-1] != of_candidates).any(0).sum(),
        "the last bound is wrong": (found[-1] != jnp.where(is_candidate, jnp.inf, expected).min(1)).sum(),
    }


def check_kernel(report: Report, target: Target) -> None:
    """It looks at the kernel's own results, since KMeans's later rounds would hide a fault."""
    rows, k, runs = report.size((65_536, 2560, 5), toy=(128, 256, 1))
    # Narrow rows stay in shared memory, and wide ones are streamed.
    for columns in report.size((128, 768), toy=(64,)):
        with report.check(f"{target.instruction} gives XLA's bounds for {columns} columns"):
            operands = _operands(rows, k, columns)
            for run in range(runs):  # A race need not show at once.
                counts = jax.device_get(_faults(operands, *shortlist(operands, target)))
                faults = [
                    f"{fault} in {count:,} of {rows:,} rows" for fault, count in counts.items() if count
                ]
                require(not faults, f"in run {run}, {' and '.join(faults)}")
    if not report.toy:  # The kernel's own tests interpret it.
        with report.check(f"{target.instruction} passes its self-check, which bounds its rounding"):
            check(target)
