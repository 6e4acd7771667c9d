"""Picks each request's next token from its own logits, tokens, seed and position, and from nothing else.

A sample is the argmax of the logits plus Gumbel noise, which is a hash of the request's seed, the position
and the token. `top_p` sums probabilities as integers.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jaxfront import determinism
from jaxfront._jobs.generate.model._ops import DefaultOps
from jaxfront.determinism import invariant

# Probabilities are counted in units of 2**-30, since sums of integers do not depend on their order.
_PROBABILITY_BITS = 30


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling:
    """The four apply in this order. A `temperature` of 0 is greedy, and a `top_k` of 0 keeps all."""

    repetition_penalty: float = 1.0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0


@functools.partial(jax.jit, static_argnums=(0, 1))
def penalised(penalty: float, ops: DefaultOps, logits: jax.Array, seen: jax.Array) -> jax.Array:
    """Where a token is `seen`, divides a positive logit by `penalty` and multiplies a negative one."""

    def lower(x: jax.Array, seen: jax.Array) -> jax.Array:
        return jnp.where(seen, jnp.where(x < 0, x * penalty, x / penalty), x)

    return ops.rowwise(lower, logits, seen)


@functools.partial(jax.jit, static_argnums=(0, 1))
def next_tokens(
    sampling: Sampling, ops: DefaultOps, logits: jax.Array, seeds: jax.Array, positions: jax.Array
) -> jax.Array:
    """int32[rows], and -1 for a row whose logits have no finite maximum.

    A draw is the argmax of the scaled logits plus Gumbel noise. Two runs whose logits differ by rounding
    therefore nearly always draw the same token, which a cumulative sum would not give.

    Args:
        logits: float32[rows, vocab_size], which are `penalised` already.
        seeds: uint32[rows, 2].
        positions: int32[rows].
    """
    best = determinism.fingerprint(logits)
    tokens = best.argmax
    if sampling.temperature:
        scaled = ops.rowwise(lambda x, peak: (x - peak[:, None]) / sampling.temperature, logits, best.max)
        if 0 < sampling.top_k < logits.shape[1]:
            least = jax.lax.top_k(logits, sampling.top_k)[0].min(1, keepdims=True)
            scaled = jnp.where(logits >= least, scaled, -jnp.inf)
        if sampling.top_p < 1:
            scaled = jnp.where(_nucleus(ops.softmax(scaled), sampling.top_p), scaled, -jnp.inf)
        tokens = determinism.fingerprint(ops.rowwise(_perturbed, scaled, seeds, positions)).argmax
    return jnp.where(jnp.isfinite(best.max) & ~jnp.isnan(best.sum), tokens, -1)


def _perturbed(scaled: jax.Array, seeds: jax.Array, positions: jax.Array) -> jax.Array:
    """No version or setting of JAX changes this noise."""
    candidates = jnp.arange(scaled.shape[1], dtype=jnp.uint32)
    bits = invariant.random_bits(seeds[:, None], positions[:, None], candidates)
    uniform = ((bits >> 9).astype(jnp.float32) + 0.5) * 2.0**-23
    return scaled - jnp.log(-jnp.log(uniform))


def _nucleus(probabilities: jax.Array, mass: float) -> jax.Array:
    """Marks the fewest likeliest tokens that hold `mass`, and their equals.

    Finds the greatest threshold that keeps enough, a bit at a time, as XLA sorts slowly on a CPU.
    """
    counts = jnp.round(probabilities * 2.0**_PROBABILITY_BITS).astype(jnp.int32)
    total = counts.sum(1, jnp.int32, keepdims=True)
    needed = jnp.clip((total.astype(jnp.float32) * mass).astype(jnp.int32), 1, total)

    def refine(threshold: jax.Array, bit: jax.Array) -> tuple[jax.Array, None]:
        kept = jnp.where(counts >= threshold | bit, counts, 0).sum(1, jnp.int32, keepdims=True)
        return jnp.where(kept >= needed, threshold | bit, threshold), None

    bits = 1 << jnp.arange(_PROBABILITY_BITS, -1, -1, dtype=jnp.int32)
    return counts >= jax.lax.scan(refine, jnp.zeros_like(total), bits)[0]
