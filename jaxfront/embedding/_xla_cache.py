"""The cache on a JAX device, run by the XLA reference. Its arrays are donated, so updates are in place."""

import functools
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfront._cache_layout import KEY_WORDS, PLANES, SCORE, WAYS, Tick
from jaxfront.cpu._records import gather, scatter
from jaxfront.embedding import _reference as ops
from jaxfront.embedding._cache import BLOCK_ROWS, Array, Field, Patch

_lookup = jax.jit(ops.lookup, static_argnames="policy", donate_argnames="directory")


def _past_the_end(records: jax.Array, slots: jax.Array) -> jax.Array:
    """Indexing would wrap -1 round to the last record."""
    return jnp.where(slots < 0, len(records), slots)


def _columns(records: jax.Array, slots: jax.Array, start: int, width: int) -> jax.Array:
    return records.at[_past_the_end(records, slots), start : start + width].get(mode="fill", fill_value=0)


def _with_columns(records: jax.Array, slots: jax.Array, start: int, words: jax.Array) -> jax.Array:
    return records.at[_past_the_end(records, slots), start : start + words.shape[1]].set(words, mode="drop")


@jax.jit
def _choose_victims(
    directory: jax.Array, records: jax.Array, keys: jax.Array, tick: Tick
) -> tuple[jax.Array, jax.Array, jax.Array]:
    slots, victims = ops.choose_victims(directory, keys, tick)
    return slots, victims[:, SCORE], _columns(records, slots, 0, records.shape[1])


@functools.partial(jax.jit, donate_argnames=("directory", "records"))
def _insert(
    directory: jax.Array,
    records: jax.Array,
    slots: jax.Array,
    keys: jax.Array,
    scores: jax.Array,
    arrivals: jax.Array,
    tick: Tick,
) -> tuple[jax.Array, jax.Array]:
    return ops.insert(directory, slots, keys, scores, tick), _with_columns(records, slots, 0, arrivals)


@functools.partial(jax.jit, donate_argnames="directory")
def _erase(directory: jax.Array, slots: jax.Array) -> jax.Array:
    nothing = jnp.zeros((len(slots), KEY_WORDS), jnp.uint32)
    return ops.insert(directory, slots, nothing, nothing[:, 0], _words(Tick(0, 0)))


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


@functools.partial(jax.jit, static_argnames="fields", donate_argnames="records")
def _write(
    records: jax.Array, slots: jax.Array, values: Sequence[jax.Array], fields: tuple[Field, ...]
) -> jax.Array:
    for field, array in zip(fields, values, strict=True):
        records = _with_columns(records, slots, field.start, lax.bitcast_convert_type(array, jnp.uint32))
    return records


def _padded(array: np.ndarray, rows: int, fill: int = 0) -> np.ndarray:
    padded = np.full((rows, *array.shape[1:]), fill, array.dtype)
    padded[: len(array)] = array
    return padded


def _words(tick: Tick) -> Tick:
    return Tick(*np.array(tick, np.uint32))


class XlaCache:
    """Implements `Cache`. The shapes that it compiles for follow from the padded batch alone."""

    def __init__(self, buckets: int, width: int, policy: int) -> None:
        self._policy = policy
        self._directory = jnp.zeros((PLANES, buckets, WAYS), jnp.uint32)
        self._records = jnp.zeros((buckets * WAYS, width), jnp.uint32)
        self._shapes_seen: set[Hashable] = set()

    def _is_first(self, shape: Hashable) -> bool:
        """A new shape runs its rare paths on no keys, so that a late miss or overflow compiles nothing."""
        is_first = shape not in self._shapes_seen
        self._shapes_seen.add(shape)
        return is_first

    def lookup(self, keys: np.ndarray, counts: np.ndarray, tick: Tick) -> np.ndarray:
        if self._is_first(len(keys)):
            nothing = np.zeros((0, self._records.shape[1]), np.uint32)
            self.admit(keys[:0], counts[:0], tick, nothing, np.arange(0), min(len(keys), BLOCK_ROWS))
        self._directory, slots = _lookup(self._directory, keys, counts, _words(tick), self._policy)
        return np.asarray(slots).astype(np.int64)

    def admit(
        self,
        keys: np.ndarray,
        scores: np.ndarray,
        tick: Tick,
        host: np.ndarray,
        lines: np.ndarray,
        padded: int,
    ) -> tuple[np.ndarray, np.ndarray]:
        count, keys, lines, tick = len(keys), _padded(keys, padded), _padded(lines, padded, -1), _words(tick)
        arrivals = gather(host, lines, 0, host.shape[1])
        slots, *victims = _choose_victims(self._directory, self._records, keys, tick)
        self._directory, self._records = _insert(
            self._directory, self._records, slots, keys, _padded(scores, padded), arrivals, tick
        )
        slots, victim_scores, victim_records = jax.device_get((slots, *victims))
        scatter(host, np.where(slots < 0, -1, lines), 0, victim_records)
        return slots[:count].astype(np.int64), victim_scores[:count]

    def erase(self, slots: np.ndarray) -> None:
        for start in range(0, len(slots), BLOCK_ROWS):
            block = _padded(slots[start : start + BLOCK_ROWS].astype(np.int32), BLOCK_ROWS, -1)
            self._directory = _erase(self._directory, block)

    def read(self, slots: np.ndarray, fields: Sequence[Field], patch: Patch) -> Sequence[Array]:
        fields = tuple(fields)
        values = _read(self._records, slots.astype(np.int32), fields)
        block_rows = min(len(slots), BLOCK_ROWS)
        for start in range(0, max(len(patch.positions), self._is_first((len(slots), fields))), block_rows):
            block = slice(start, start + block_rows)
            positions = _padded(patch.positions[block].astype(np.int32), block_rows, -1)
            values = _patch(values, positions, _padded(patch.records[block], block_rows), fields)
        return values

    def write(self, slots: np.ndarray, fields: Sequence[Field], values: Sequence[Array]) -> None:
        self._records = _write(self._records, slots.astype(np.int32), values, tuple(fields))
