"""The cache as `jaxfront._core._dispatch` knows it."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

from jaxfront._core._dispatch import ImplementationChoice, Op, explain_choice
from jaxfront.embedding._cache import _xla as reference
from jaxfront.pallas.cache._arithmetic import bucket_of
from jaxfront.pallas.cache._layout import FEATURE, KEY_WORDS, ONE, PLANES, POLICIES, SCORE, STAMP, WAYS, Tick

_BUCKETS, _KEYS = 19, 61
_TICK = Tick(stamp=7, now=2**31 - 3 * ONE)

_lookup = jax.jit(reference.lookup, static_argnums=4)
_evict = jax.jit(reference.evict)


def _awkward_input() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A directory with tied scores, holes and buckets with no room, and hits, misses and padding for it."""
    random = np.random.default_rng(0)
    halves = [*range(16), *range(2**31 - 8, 2**31 + 8), *range(2**32 - 16, 2**32)]
    pool = random.permutation(np.array(list(itertools.product(halves, halves, (1, 2**32 - 1))), np.uint32))
    homes = np.asarray(jax.jit(bucket_of, static_argnums=1)(pool.T, _BUCKETS))
    directory = np.empty((PLANES, _BUCKETS, WAYS), np.uint32)
    for bucket in range(_BUCKETS):
        directory[:KEY_WORDS, bucket] = pool[homes == bucket][:WAYS].T
    directory[SCORE] = _TICK.now - random.integers(0, 30, (_BUCKETS, WAYS)) * ONE // 3
    directory[STAMP] = _TICK.stamp - 1
    directory[STAMP, ::3, 1:] = _TICK.stamp
    directory[:, 1::3, 37::50] = 0
    keys = random.permutation(pool)[:_KEYS]
    keys[::9, FEATURE] = 0
    return directory, keys, (2 ** random.uniform(0, 20, _KEYS)).astype(np.uint32)


def _compare(op: str, ours: tuple[jax.Array, ...], expected: tuple[jax.Array, ...]) -> None:
    for name, got, wanted in zip(("directory", "slots", "victims"), ours, expected, strict=False):
        if wrong := np.count_nonzero(np.asarray(got) != np.asarray(wanted)):
            raise RuntimeError(f"{op} differs from the reference in {wrong} of the words of its {name}")


def check_kernels(*, interpret: bool = False) -> None:
    """Raises unless both kernels, working in place, give the reference's bits under every policy."""
    from jaxfront.pallas.cache import _evict as _cache_evict
    from jaxfront.pallas.cache import _lookup as _cache_lookup

    lookup = functools.partial(_cache_lookup.lookup, interpret=interpret)
    evict = functools.partial(_cache_evict.evict, interpret=interpret)
    directory, keys, counts = _awkward_input()
    tick = Tick(*np.array(_TICK, np.uint32))
    for name, policy in POLICIES.items():
        batch = keys, counts, tick, policy
        expected = _lookup(directory, *batch)
        ours = jax.jit(lookup, static_argnums=4, donate_argnums=0)(jnp.array(directory), *batch)
        _compare(f"lookup under {name}", ours, expected)

    # Eviction knows a policy only by its scores.
    used, slots = expected
    misses = keys * (np.asarray(slots) < 0)[:, None], counts, tick
    _compare("evict", jax.jit(evict, donate_argnums=0)(used.copy(), *misses), _evict(used, *misses))


CACHE = Op("The embedding cache", check_kernels)


def choose_implementation(requested: str | None = None) -> ImplementationChoice:
    """Says which implementation a `Table` uses for its cache on JAX's default device, and why.

    On an NVIDIA GPU, the first call compiles the Pallas kernels and checks them against XLA. A failed check
    is reported in the result, with no warning.

    Args:
        requested: "cpu", "xla", "pallas", "pallas_interpreter", or None for the fastest that works here.

    Raises:
        InputError: `requested` is unknown, or cannot run here.

    Example:
        >>> from jaxfront import embedding
        >>> embedding.choose_implementation("xla").implementation
        'xla'
    """
    return explain_choice(CACHE, requested)
