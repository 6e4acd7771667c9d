"""What `cost.Monitor` adds to a loop, and how its rate compares with a plain timer's round the same loop.

python -m experiments.monitor_overhead
"""

import functools
import statistics
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxfront import cost

Weights = list[jax.Array]

_STEPS = 100
_ROUNDS = 5


def _loop(
    step: Callable[[Weights, jax.Array], Weights], weights: Weights, x: jax.Array
) -> tuple[Weights, float]:
    """Returns the new weights, and the seconds per step."""
    start = time.perf_counter()
    for _ in range(_STEPS):
        weights = step(weights, x)
    jax.block_until_ready(weights)
    return weights, (time.perf_counter() - start) / _STEPS


@functools.partial(jax.jit, donate_argnums=0)
def _step(weights: Weights, x: jax.Array) -> Weights:
    return [weights[0] - 1e-6 * (x.T @ (x @ weights[0])), *weights[1:]]


def main() -> None:
    print("arrays  bare ms  monitored / bare  added us  reported / timed rate")
    for width, arrays in ((8, 1), (8, 300), (384, 300)):
        weights = [jnp.eye(width), *(jnp.zeros(8) for _ in range(arrays - 1))]
        x = jnp.eye(width)
        monitor = cost.Monitor(_step, available_flops=1e12, using_sparse_model=False, window_size=_STEPS)
        weights, _ = _loop(monitor, weights, x)
        rounds = []
        for _ in range(_ROUNDS):
            with monitor.paused():
                weights, bare = _loop(_step, weights, x)
            weights, monitored = _loop(monitor, weights, x)
            rounds.append((bare, monitored, monitor.compute()["batches_per_sec"] * monitored))
        bare, monitored, agreement = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"{arrays:6} {1e3 * bare:8.3f} {monitored / bare:17.2f} {1e6 * (monitored - bare):9.0f} "
            f"{agreement:22.3f}"
        )


if __name__ == "__main__":
    main()
