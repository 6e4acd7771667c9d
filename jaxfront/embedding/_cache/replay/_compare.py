"""Replays a trace through caches of several sizes and policies."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from jaxfront._core._errors import InputError, whole_number
from jaxfront._core._memory import require_mapping
from jaxfront._core._spelling import spell
from jaxfront._numba._threads import ThreadPool
from jaxfront.embedding._batch._arguments import integer_ids
from jaxfront.embedding._batch._keys import DEFAULT_FEATURE, feature_tag, ids_of
from jaxfront.embedding._cache.policy._names import POLICIES, policy_code
from jaxfront.embedding._cache.replay._optimum import optimal_hits
from jaxfront.embedding._cache.replay._simulation import (
    EVICTIONS,
    HITS,
    Batches,
    Simulation,
    advance,
    empty_simulation,
    simulation_nbytes,
    split_into_batches,
)
from jaxfront.pallas.cache._layout import FEATURE, KEY_WORDS, WAYS

_DEFAULT_SIZES = 5
_MOST_REQUESTS = 2**31 - 2  # Positions in the trace are int32.
# Ctrl-C and `progress` get their turn after about this many requests.
_ROUND_REQUESTS = 1 << 18


@dataclasses.dataclass(frozen=True)
class ReplayResult:
    """What `Table.stats` would say after a trace. Every count is of each batch's distinct ids.

    Attributes:
        cache_rows: The cache's size, after rounding.
        policy: Its eviction policy.
        hits: Ids that were cached already.
        misses: The other ids.
        evictions: Ids that left the cache to make room.
        optimal_hits: Belady's bound, which no policy can beat. It is the hits of a fully associative cache
            that knows the future, and after each batch keeps the ids that come again soonest. That cache may
            decline all but one of a batch's ids.
    """

    cache_rows: int
    policy: str
    hits: int
    misses: int
    evictions: int
    optimal_hits: int

    @property
    def hit_rate(self) -> float:
        """The share of ids that were hits."""
        return self.hits / (self.hits + self.misses)

    @property
    def optimal_hit_rate(self) -> float:
        """The share that were hits in the optimal cache."""
        return self.optimal_hits / (self.hits + self.misses)


def replay(
    ids: ArrayLike,
    *,
    cache_rows: int | Sequence[int] | None = None,
    policy: str | Sequence[str] = POLICIES,
    batch_size: int = 1,
    vocabulary: ArrayLike | None = None,
    progress: Callable[[int], object] | None = None,
) -> list[ReplayResult]:
    """Runs a trace of ids through a table's cache, without the rows, from a cold start.

    A trace is one feature, in batches of one size. For several features, give each its own range of ids.
    Admission, expiry and deletion are not simulated. Each simulated cache takes 24 bytes a row and 4 a
    distinct id.

    Args:
        ids: A vector of integers, in the order of their use.
        cache_rows: One size or several, each rounded up to a multiple of 128. The default is five powers of
            two, up to half of the distinct ids.
        policy: One or several of `POLICIES`.
        batch_size: How many ids make one lookup. Repeats within a batch are not hits, so larger batches have
            lower rates.
        vocabulary: For a trace that is dictionary-encoded already, its distinct ids. The trace is then
            `vocabulary[ids]`, which is never built.
        progress: Called now and then with the number of batches since its last call, as `tqdm.update` is.

    Returns:
        One result for each size and, within it, each policy.

    Raises:
        InputError: An argument is malformed, or the caches do not fit in memory.

    Example:
        >>> from jaxfront import embedding
        >>> (result,) = embedding.replay([7, 8, 7, 7], cache_rows=128, policy="lru")
        >>> result.hit_rate
        0.5
    """
    numbers, distinct = _numbered(ids, vocabulary)
    sizes = default_sizes(len(distinct)) if cache_rows is None else _rounded_sizes(cache_rows)
    codes = dict.fromkeys(map(policy_code, _as_list("policy", policy)))
    batch_size = min(whole_number("batch_size", batch_size, minimum=1), len(numbers))
    require_mapping(
        len(codes) * sum(simulation_nbytes(size, len(distinct)) for size in sizes),
        f"Simulating {len(sizes) * len(codes)} cache(s) of up to {max(sizes):,} rows",
        f"give fewer or smaller {spell('cache_rows')}, as the trace has {len(distinct):,} distinct ids",
    )

    batches = split_into_batches(numbers, len(distinct), batch_size)
    simulations = {
        (size, code): empty_simulation(size, len(distinct), code) for size in sizes for code in codes
    }
    _simulate(list(simulations.values()), _keys(distinct), batches, progress)
    optima = optimal_hits(batches, len(distinct), sizes)

    results = []
    for (size, code), simulation in simulations.items():
        hits = int(simulation.counters[HITS])
        misses = len(batches.ids) - hits
        evictions = int(simulation.counters[EVICTIONS])
        results.append(ReplayResult(size, POLICIES[code], hits, misses, evictions, optima[size]))
    return results


def default_sizes(distinct: int) -> list[int]:
    """Powers of two, up to half of the distinct ids."""
    largest = 1 << max(distinct // 2, WAYS).bit_length() - 1
    return sorted({max(largest >> shift, WAYS) for shift in range(_DEFAULT_SIZES)})


def _as_list(name: str, given: object) -> list[object]:
    values = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not values:
        raise InputError(f"{name} is empty. Give one or more.")
    return values


def _rounded_sizes(cache_rows: object) -> list[int]:
    sizes = (whole_number("cache_rows", size, minimum=1) for size in _as_list("cache_rows", cache_rows))
    return list(dict.fromkeys(-(-size // WAYS) * WAYS for size in sizes))


def _vector(name: str, values: ArrayLike) -> np.ndarray:
    array = integer_ids(values, name)
    if array.ndim != 1 or not 0 < len(array) <= _MOST_REQUESTS:
        raise InputError(f"{name} has shape {array.shape}. Give a vector of 1 to {_MOST_REQUESTS:,} ids.")
    return array


def _numbered(ids: ArrayLike, vocabulary: ArrayLike | None) -> tuple[np.ndarray, np.ndarray]:
    """The trace as int32 positions among its distinct ids, and those ids."""
    numbers = _vector("ids", ids)
    if vocabulary is None:
        distinct, numbers = np.unique(numbers, return_inverse=True)
        return numbers.astype(np.int32), distinct
    distinct = _vector("vocabulary", vocabulary)
    if numbers.min() < 0 or numbers.max() >= len(distinct):
        raise InputError(
            f"ids run from {numbers.min()} to {numbers.max()}, but vocabulary has {len(distinct):,} ids. "
            "Give positions in it, or leave it out."
        )
    ordered = np.sort(distinct)
    if len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
        raise InputError(f"vocabulary holds {repeated[0]} twice. Give each id once.")
    return numbers.astype(np.int32, copy=False), distinct


def _keys(ids: np.ndarray) -> np.ndarray:
    """Those that a table makes of a bare array, so that each id has the same bucket here as there."""
    keys = np.empty((len(ids), KEY_WORDS), np.uint32)
    ids_of(keys)[:] = ids
    keys[:, FEATURE] = feature_tag(DEFAULT_FEATURE)
    return keys


def _simulate(
    simulations: Sequence[Simulation],
    keys: np.ndarray,
    batches: Batches,
    progress: Callable[[int], object] | None,
) -> None:
    """Advances the caches side by side, a round of batches at a time."""

    def serve(first: int, stop: int, _: int, simulation: Simulation) -> None:
        advance(simulation, keys, batches, first, stop)

    total = len(batches.starts) - 1
    per_round = -(-_ROUND_REQUESTS // batches.size)
    with contextlib.closing(ThreadPool()) as threads:
        for first in range(0, total, per_round):
            stop = min(first + per_round, total)
            threads.run(functools.partial(serve, first, stop), simulations)
            if progress is not None:
                progress(stop - first)
