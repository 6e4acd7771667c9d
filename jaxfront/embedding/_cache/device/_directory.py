"""The directory's ops, compiled. The directory is donated to each, and returned first."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfront._core._dispatch import Implementation
from jaxfront.embedding._cache.device import _xla
from jaxfront.embedding._cache.policy._jax_scores import scoring
from jaxfront.embedding._types import Array
from jaxfront.pallas.cache._layout import KEY_WORDS, Tick


class DirectoryOps(NamedTuple):
    lookup: Callable[[jax.Array, Array, Array, Tick, int], tuple[jax.Array, jax.Array]]
    evict: Callable[[jax.Array, Array, Array, Tick], tuple[jax.Array, jax.Array, jax.Array]]


def as_words(tick: Tick) -> Tick:
    """JAX would take Python's integers for int32."""
    return Tick(*np.array(tick, np.uint32))


@functools.cache
def ops_of(implementation: Implementation) -> DirectoryOps:
    if implementation == "xla":
        return DirectoryOps(jax.jit(_xla.lookup, static_argnums=4, donate_argnums=0), _xla_evict)
    return pallas_ops(interpret=implementation == "pallas_interpreter")


def pallas_ops(*, interpret: bool) -> DirectoryOps:
    from jaxfront.pallas.cache._evict import evict

    return DirectoryOps(
        jax.jit(functools.partial(pallas_lookup, interpret=interpret), static_argnums=4, donate_argnums=0),
        jax.jit(functools.partial(evict, interpret=interpret), donate_argnums=0),
    )


def pallas_lookup(
    directory: jax.Array, keys: jax.Array, counts: jax.Array, tick: Tick, policy: int, *, interpret: bool
) -> tuple[jax.Array, jax.Array]:
    from jaxfront.pallas.cache._lookup import lookup

    return lookup(directory, keys, counts, tick, scoring(policy), interpret=interpret)


_choose_victims = jax.jit(_xla.choose_victims)
_insert = jax.jit(_xla.insert, donate_argnums=0)


def _xla_evict(
    directory: jax.Array, keys: Array, scores: Array, tick: Tick
) -> tuple[jax.Array, jax.Array, jax.Array]:
    slots, victims = _choose_victims(directory, keys, tick)
    return _insert(directory, slots, keys, scores, tick), slots, victims


@functools.partial(jax.jit, donate_argnames="directory")
def erase(directory: jax.Array, slots: jax.Array) -> jax.Array:
    nothing = jnp.zeros((len(slots), KEY_WORDS), jnp.uint32)
    return _xla.insert(directory, slots, nothing, nothing[:, 0], as_words(Tick(0, 0)))
