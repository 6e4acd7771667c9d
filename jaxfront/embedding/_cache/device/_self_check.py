"""The check that the Pallas kernels pass before a device may use them."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

from jaxfront.embedding._cache.device import _xla
from jaxfront.embedding._cache.device._directory import as_words, pallas_ops
from jaxfront.embedding._cache.policy._names import POLICIES
from jaxfront.embedding._cache.policy._scores import ONE
from jaxfront.pallas.cache._arithmetic import bucket_of
from jaxfront.pallas.cache._layout import FEATURE, KEY_WORDS, PLANES, SCORE, STAMP, WAYS, Tick

_BUCKETS = 19
_KEYS = 61
_TICK = Tick(stamp=7, now=2**31 - 3 * ONE)

_lookup = jax.jit(_xla.lookup, static_argnums=4)
_evict = jax.jit(_xla.evict)


def check_kernels(*, interpret: bool = False) -> None:
    """Raises unless both kernels, working in place, give the reference's bits under every policy."""
    kernels = pallas_ops(interpret=interpret)
    directory, keys, counts = _awkward_input()
    tick = as_words(_TICK)
    for policy, name in enumerate(POLICIES):
        batch = keys, counts, tick, policy
        expected = _lookup(directory, *batch)
        _compare(f"lookup under {name}", kernels.lookup(jnp.array(directory), *batch), expected)

    # Eviction knows a policy only by its scores.
    used, slots = expected
    misses = keys * (np.asarray(slots) < 0)[:, None], counts, tick
    _compare("evict", kernels.evict(used.copy(), *misses), _evict(used, *misses))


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
