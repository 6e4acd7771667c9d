"""The cache on a JAX device. Its arrays are donated, so updates are in place.

The host knows from its index which keys will miss, so a lookup sends their records along and waits for
nothing. What the device answers, the slots and the victims, is on its way back while the step runs.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfront._core._dispatch import Implementation
from jaxfront._core._scatter import set_distinct
from jaxfront.embedding._cache import _xla as _reference
from jaxfront.embedding._cache._interface import BLOCK_ROWS, Array, Arrivals, Field, Patch, Trades
from jaxfront.embedding._host._records import gather, scatter
from jaxfront.pallas.cache._layout import KEY_WORDS, PLANES, SCORE, WAYS, Tick

# A large batch's misses go in blocks of this share of it, since each block costs a few kernel launches.
_LARGE_BLOCKS = 8


class _Ops(NamedTuple):
    """The directory's ops, compiled. Each takes over the directory and returns it first."""

    lookup: Callable[..., tuple[jax.Array, jax.Array]]
    evict: Callable[..., tuple[jax.Array, jax.Array, jax.Array]]


_choose_victims = jax.jit(_reference.choose_victims)
_insert = jax.jit(_reference.insert, donate_argnums=0)


def _evict_by_xla(
    directory: jax.Array, keys: jax.Array, scores: jax.Array, tick: Tick
) -> tuple[jax.Array, jax.Array, jax.Array]:
    slots, victims = _choose_victims(directory, keys, tick)
    return _insert(directory, slots, keys, scores, tick), slots, victims


@functools.cache
def ops_of(implementation: Implementation) -> _Ops:
    if implementation == "xla":
        return _Ops(jax.jit(_reference.lookup, static_argnums=4, donate_argnums=0), _evict_by_xla)
    from jaxfront.pallas.cache._evict import evict
    from jaxfront.pallas.cache._lookup import lookup

    interpret = implementation == "pallas_interpreter"
    return _Ops(
        jax.jit(functools.partial(lookup, interpret=interpret), static_argnums=4, donate_argnums=0),
        jax.jit(functools.partial(evict, interpret=interpret), donate_argnums=0),
    )


def _columns(records: jax.Array, slots: jax.Array, start: int, width: int) -> jax.Array:
    slots = jnp.where(slots < 0, len(records), slots)  # Indexing would wrap -1 round to the last record.
    return records.at[slots, start : start + width].get(mode="fill", fill_value=0)


def _with_columns(records: jax.Array, slots: jax.Array, start: int, words: jax.Array) -> jax.Array:
    return set_distinct(records, (slots, slice(start, start + words.shape[1])), words)


@jax.jit
def _departures(records: jax.Array, slots: jax.Array, victims: jax.Array) -> tuple[jax.Array, jax.Array]:
    return victims[:, SCORE], _columns(records, slots, 0, records.shape[1])


@functools.partial(jax.jit, donate_argnames=("records", "rows"))
def _arrive(
    records: jax.Array, rows: jax.Array, slots: jax.Array, positions: jax.Array, arrivals: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """In one program with `_departures`, XLA might copy the records."""
    new_rows = lax.bitcast_convert_type(arrivals[:, : rows.shape[1]], rows.dtype)
    return _with_columns(records, slots, 0, arrivals), _with_columns(rows, positions, 0, new_rows)


@functools.partial(jax.jit, donate_argnames="directory")
def _erase(directory: jax.Array, slots: jax.Array) -> jax.Array:
    nothing = jnp.zeros((len(slots), KEY_WORDS), jnp.uint32)
    return _reference.insert(directory, slots, nothing, nothing[:, 0], _words(Tick(0, 0)))


@functools.partial(jax.jit, static_argnames="fields")
def _read(records: jax.Array, slots: jax.Array, fields: tuple[Field, ...]) -> list[jax.Array]:
    return [lax.bitcast_convert_type(_columns(records, slots, f.start, f.width), f.dtype) for f in fields]


@functools.partial(jax.jit, static_argnames="fields", donate_argnames="values")
def _patch(
    values: list[jax.Array], positions: jax.Array, records: jax.Array, fields: tuple[Field, ...]
) -> list[jax.Array]:
    return [
        _with_columns(array, positions, 0, lax.bitcast_convert_type(records[:, start : start + width], dtype))
        for array, (start, width, dtype) in zip(values, fields, strict=True)
    ]


@jax.jit
def _pick(values: Sequence[jax.Array], positions: jax.Array) -> jax.Array:
    return jnp.hstack([lax.bitcast_convert_type(array[positions], jnp.uint32) for array in values])


@functools.partial(jax.jit, static_argnames="fields", donate_argnames="records")
def _write(
    records: jax.Array, slots: jax.Array, values: Sequence[jax.Array], fields: tuple[Field, ...]
) -> jax.Array:
    for field, array in zip(fields, values, strict=True):
        records = _with_columns(records, slots, field.start, lax.bitcast_convert_type(array, jnp.uint32))
    return records


def _padded(array: np.ndarray, rows: int, fill: int = 0, dtype: Any = None) -> np.ndarray:
    padded = np.full((rows, *array.shape[1:]), fill, dtype or array.dtype)
    padded[: len(array)] = array
    return padded


def _words(tick: Tick) -> Tick:
    return Tick(*np.array(tick, np.uint32))


class DeviceCache:
    """Implements `Cache`. The shapes that it compiles for follow from the padded batch alone."""

    def __init__(
        self,
        buckets: int,
        width: int,
        policy: int,
        implementation: Implementation,
        device: jax.Device | None = None,
    ) -> None:
        self._policy, self._ops = policy, ops_of(implementation)
        self._directory = jnp.zeros((PLANES, buckets, WAYS), jnp.uint32, device=device)
        self._records = jnp.zeros((buckets * WAYS, width), jnp.uint32, device=device)
        self._shapes_seen: set[Hashable] = set()

    def _blocks(self, count: int, padded: int, *purpose: Hashable) -> list[tuple[slice, int]]:
        """Blocks and their sizes, for `count` of a padded batch's keys: full large ones, then small ones.

        A new shape also gets a block of each size with no keys, so that no later miss or overflow compiles.
        """
        small = min(padded, BLOCK_ROWS)
        large, shape = max(small, padded // _LARGE_BLOCKS), (padded, *purpose)
        tail = count - count % large
        blocks = [(slice(start, start + large), large) for start in range(0, tail, large)]
        blocks += [(slice(start, start + small), small) for start in range(tail, count, small)]
        if shape not in self._shapes_seen:
            self._shapes_seen.add(shape)
            blocks += [(slice(0), size) for size in {small, large} - {size for _, size in blocks}]
        return blocks

    def serve(
        self,
        keys: np.ndarray,
        counts: np.ndarray,
        tick: Tick,
        arrivals: Arrivals,
        host: np.ndarray,
        row: Field,
    ) -> tuple[Array, Callable[[np.ndarray], Trades]]:
        tick, blocks = _words(tick), self._blocks(len(arrivals.positions), len(keys), "serve")
        self._directory, slots = self._ops.lookup(self._directory, keys, counts, tick, self._policy)
        (rows,), answers = _read(self._records, slots, (row,)), []
        for block, size in blocks:
            positions, scores = arrivals.positions[block], _padded(arrivals.scores[block], size)
            records = gather(host, _padded(arrivals.lines[block], size, -1), 0, host.shape[1])
            self._directory, slots, victims = self._ops.evict(
                self._directory, _padded(keys[positions], size), scores, tick
            )
            answers.append((slots, *_departures(self._records, slots, victims)))
            jax.copy_to_host_async(answers[-1])
            self._records, rows = _arrive(
                self._records, rows, slots, _padded(positions, size, -1, np.int32), records
            )

        def finish(host: np.ndarray) -> Trades:
            trades = Trades.of(len(arrivals.lines))
            for (block, _), (slots, scores, records) in zip(blocks, jax.device_get(answers), strict=True):
                count = len(lines := arrivals.lines[block])
                trades.slots[block], trades.scores[block] = slots[:count], scores[:count]
                scatter(host, np.where(slots[:count] < 0, -1, lines), 0, records[:count])
            return trades

        return rows, finish

    def erase(self, slots: np.ndarray) -> None:
        for start in range(0, len(slots), BLOCK_ROWS):
            block = _padded(slots[start : start + BLOCK_ROWS], BLOCK_ROWS, -1, np.int32)
            self._directory = _erase(self._directory, block)

    def read(self, slots: np.ndarray, fields: Sequence[Field], patch: Patch) -> Sequence[Array]:
        fields = tuple(fields)
        values = _read(self._records, slots.astype(np.int32), fields)
        for block, size in self._blocks(len(patch.positions), len(slots), "read", fields):
            positions = _padded(patch.positions[block], size, -1, np.int32)
            values = _patch(values, positions, _padded(patch.records[block], size), fields)
        return values

    def write(
        self,
        slots: np.ndarray,
        fields: Sequence[Field],
        values: Sequence[Array],
        host: np.ndarray,
        lines: np.ndarray,
    ) -> None:
        fields, positions = tuple(fields), np.flatnonzero(lines >= 0)
        blocks = self._blocks(len(positions), len(slots), "write", fields)
        picked = [_pick(values, _padded(positions[block], size, 0, np.int32)) for block, size in blocks]
        self._records = _write(self._records, slots.astype(np.int32), values, fields)
        if len(positions):
            for (block, _), words in zip(blocks, jax.device_get(picked), strict=True):
                scatter(host, lines[positions[block]], fields[0].start, words[: len(positions[block])])
