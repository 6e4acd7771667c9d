"""The cache on a JAX device, run by the XLA reference. Its arrays are donated, so updates are in place."""

import functools
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfront._cache_layout import FEATURE, FREQUENCY_WORD, KEY_WORDS, PLANES, SCORE, SCORE_WORD, WAYS, Tick
from jaxfront.embedding import _reference as ops
from jaxfront.embedding._cache import BLOCK_ROWS, Admission, Array, Field, Patch

_find = jax.jit(ops.find)


def _past_the_end(records: jax.Array, slots: jax.Array) -> jax.Array:
    """Indexing would wrap -1 round to the last record."""
    return jnp.where(slots < 0, len(records), slots)


def _columns(records: jax.Array, slots: jax.Array, start: int, width: int) -> jax.Array:
    return records.at[_past_the_end(records, slots), start : start + width].get(mode="fill", fill_value=0)


def _with_columns(records: jax.Array, slots: jax.Array, start: int, words: jax.Array) -> jax.Array:
    return records.at[_past_the_end(records, slots), start : start + words.shape[1]].set(words, mode="drop")


@functools.partial(jax.jit, static_argnames="policy", donate_argnames=("directory", "records"))
def _lookup(
    directory: jax.Array, records: jax.Array, keys: jax.Array, counts: jax.Array, tick: Tick, policy: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    directory, slots = ops.lookup(directory, keys, counts, tick, policy)
    low, high = _columns(records, slots, FREQUENCY_WORD, 2).T
    frequencies = jnp.stack([low + counts, high + (low + counts < low).astype(jnp.uint32)], axis=1)
    return directory, _with_columns(records, slots, FREQUENCY_WORD, frequencies), slots


@jax.jit
def _choose_victims(
    directory: jax.Array, records: jax.Array, keys: jax.Array, tick: Tick
) -> tuple[jax.Array, jax.Array, jax.Array]:
    slots, victims = ops.choose_victims(directory, keys, tick)
    victim_records = _columns(records, slots, 0, records.shape[1]).at[:, SCORE_WORD].set(victims[:, SCORE])
    return slots, victims[:, :KEY_WORDS], victim_records


@functools.partial(jax.jit, donate_argnames=("directory", "records"))
def _insert(
    directory: jax.Array,
    records: jax.Array,
    slots: jax.Array,
    keys: jax.Array,
    arrivals: jax.Array,
    tick: Tick,
) -> tuple[jax.Array, jax.Array]:
    directory = ops.insert(directory, slots, keys, arrivals[:, SCORE_WORD], tick)
    return directory, _with_columns(records, slots, 0, arrivals)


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

    def find(self, keys: np.ndarray) -> np.ndarray:
        return np.asarray(_find(self._directory, keys)).astype(np.int64)

    def lookup(self, keys: np.ndarray, counts: np.ndarray, tick: Tick) -> np.ndarray:
        if self._is_first(len(keys)):
            nothing = np.zeros((0, self._records.shape[1]), np.uint32)
            self.admit(keys[:0], nothing, tick, min(len(keys), BLOCK_ROWS))
        self._directory, self._records, slots = _lookup(
            self._directory, self._records, keys, counts, _words(tick), self._policy
        )
        return np.asarray(slots).astype(np.int64)

    def admit(self, keys: np.ndarray, records: np.ndarray, tick: Tick, block_rows: int) -> Admission:
        padded, tick = _padded(keys, block_rows), _words(tick)
        slots, victim_keys, victim_records = _choose_victims(self._directory, self._records, padded, tick)
        self._directory, self._records = _insert(
            self._directory, self._records, slots, padded, _padded(records, block_rows), tick
        )
        slots, victim_keys, victim_records = jax.device_get((slots, victim_keys, victim_records))
        left = victim_keys[:, FEATURE] != 0
        return Admission(slots[: len(keys)].astype(np.int64), victim_keys[left], victim_records[left])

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

    def contents(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        buckets = (stop - start) // WAYS
        planes = np.asarray(lax.dynamic_slice_in_dim(self._directory, start // WAYS, buckets, axis=1))
        records = np.asarray(lax.dynamic_slice_in_dim(self._records, start, stop - start))
        return planes[:KEY_WORDS].reshape(KEY_WORDS, -1).T, records
