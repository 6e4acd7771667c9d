"""The programs that move records on a device. What they write is donated, so they work in place."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxfront._core._scatter import set_distinct
from jaxfront.embedding._records._fields import Field
from jaxfront.pallas.cache._layout import SCORE


def _columns(records: jax.Array, slots: jax.Array, start: int, width: int) -> jax.Array:
    slots = jnp.where(slots < 0, len(records), slots)  # Indexing would wrap -1 round to the last record.
    return records.at[slots, start : start + width].get(mode="fill", fill_value=0)


def _with_columns(records: jax.Array, slots: jax.Array, start: int, words: jax.Array) -> jax.Array:
    return set_distinct(records, (slots, slice(start, start + words.shape[1])), words)


@jax.jit
def read_victims(records: jax.Array, slots: jax.Array, victims: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The scores and the records that leave `slots`."""
    return victims[:, SCORE], _columns(records, slots, 0, records.shape[1])


@functools.partial(jax.jit, donate_argnames=("records", "rows"))
def write_misses(
    records: jax.Array, rows: jax.Array, slots: jax.Array, positions: jax.Array, missed: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Stores `missed` records in `slots`, and their rows at `positions` of the batch's `rows`.

    In one program with `read_victims`, XLA might copy the records.
    """
    new_rows = lax.bitcast_convert_type(missed[:, : rows.shape[1]], rows.dtype)
    return _with_columns(records, slots, 0, missed), _with_columns(rows, positions, 0, new_rows)


@functools.partial(jax.jit, static_argnames="fields")
def read(records: jax.Array, slots: jax.Array, fields: tuple[Field, ...]) -> list[jax.Array]:
    return [lax.bitcast_convert_type(_columns(records, slots, f.start, f.width), f.dtype) for f in fields]


@functools.partial(jax.jit, static_argnames="fields", donate_argnames="values")
def patch(
    values: list[jax.Array], positions: jax.Array, records: jax.Array, fields: tuple[Field, ...]
) -> list[jax.Array]:
    """Replaces the `values` at `positions` by the fields of `records`."""
    return [
        _with_columns(array, positions, 0, lax.bitcast_convert_type(records[:, start : start + width], dtype))
        for array, (start, width, dtype) in zip(values, fields, strict=True)
    ]


@jax.jit
def pack(values: Sequence[jax.Array], positions: jax.Array) -> jax.Array:
    """The `values` at `positions`, side by side as words."""
    return jnp.hstack([lax.bitcast_convert_type(array[positions], jnp.uint32) for array in values])


@functools.partial(jax.jit, static_argnames="fields", donate_argnames="records")
def write(
    records: jax.Array, slots: jax.Array, values: Sequence[jax.Array], fields: tuple[Field, ...]
) -> jax.Array:
    for field, array in zip(fields, values, strict=True):
        records = _with_columns(records, slots, field.start, lax.bitcast_convert_type(array, jnp.uint32))
    return records
