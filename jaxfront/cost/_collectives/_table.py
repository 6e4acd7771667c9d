"""Reads timings of collectives from rows and columns: Vidur's, aiconfigurator's, or plain ones."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from jaxfront._errors import InputError
from jaxfront._io.tabular._columns import Block, Tabular, name_key, shown
from jaxfront._io.tabular._numbers import NumberParser
from jaxfront.cost._collectives._measurement import (
    OPS,
    SKIPPED_SIZE_0,
    Measurement,
    Stated,
    item_nbytes,
    known_op,
)

if TYPE_CHECKING:
    import numpy as np


class _Schema(NamedTuple):
    """A table's column names. `{}` in `time` stands for the operation. `setup` tells clusters apart."""

    size: str
    time: str
    per_second: float
    op: str
    devices: str
    dtype: str = "dtype"
    counts_elements: bool = False
    one_node: bool = False
    setup: tuple[str, ...] = ()


_SCHEMAS = (
    _Schema("size", "time_stats.{}.median", 1e3, "collective", "num_workers"),
    _Schema(
        *("message_size", "latency", 1e3, "op_name", "num_gpus", "nccl_dtype"),
        counts_elements=True,
        one_node=True,
        setup=("device", "kernel_source", "version"),
    ),
    _Schema("nbytes", "seconds", 1.0, "op", "devices"),
)
_PER_NODE = "devices_per_node"
_NODE_DEVICES = 8

KNOWN_NAMES = (
    _PER_NODE,
    *(name for s in _SCHEMAS for name in (s.size, s.op, s.devices, *map(s.time.format, OPS))),
)


def read_collective_table(
    table: Tabular, name: str, stated: Stated, decimal: str | None
) -> list[Measurement]:
    """The rows as measurements, but for those of size 0."""
    keys = [name_key(name) for name in table.names or ()]
    for schema in _SCHEMAS:
        if name_key(schema.size) in keys and any(name_key(schema.time.format(op)) in keys for op in OPS):
            parser = NumberParser(decimal, table.delimiter, table.notes, selectable=False)
            blocks = table.blocks(range(table.width))
            return [m for b in blocks for m in _rows(_Cells(table, b, parser), schema, name, stated)]
    raise InputError(
        "this is not nccl-tests output, and it lacks the columns of Vidur (size, time_stats.OP.median), of "
        "aiconfigurator (message_size, latency) and of a plain table (nbytes, seconds); its columns are "
        f"{table.listing(range(table.width))}. If it has no header, or other names, name them in order with "
        "columns= or --columns, such as op,nbytes,devices,seconds."
    )


class _Cells:
    """A block's columns by name, in any spelling."""

    def __init__(self, table: Tabular, block: Block, parser: NumberParser) -> None:
        self.table, self.locate, self.rows = table, block.locate, len(block.columns[0])
        self._block, self._parser = block, parser

    def index(self, name: str) -> int | None:
        found = [i for i, other in enumerate(self.table.names or ()) if name_key(other) == name_key(name)]
        if len(found) > 1:
            raise InputError(
                f"{name} stands twice among its columns ({self.table.listing(found)}); keep one."
            )
        return found[0] if found else None

    def texts(self, name: str) -> list[str] | None:
        if (index := self.index(name)) is None:
            return None
        return ["" if cell is None else str(cell).strip() for cell in self._block.columns[index].to_pylist()]

    def numbers(self, name: str, rows: list[int]) -> np.ndarray | None:
        import pyarrow as pa

        if (index := self.index(name)) is None:
            return None
        column, label = self._block.columns[index].take(rows), self.table.label(index)
        try:
            return self._parser.parse_columns([column], [label], lambda row: self.locate(rows[row]))[0]
        except pa.ArrowException:
            raise InputError(f"{label} holds {column.type}; store it as numbers.") from None


def _rows(cells: _Cells, schema: _Schema, name: str, stated: Stated) -> Iterator[Measurement]:
    dtypes = cells.texts(schema.dtype)
    if schema.counts_elements and dtypes is None:
        raise InputError(
            f"{schema.size} counts elements, and no column gives their type; add {schema.dtype}."
        )
    setups = [column for column in map(cells.texts, schema.setup) if column]
    for op, rows in _rows_by_op(cells, schema, stated).items():
        sizes, times = cells.numbers(schema.size, rows), cells.numbers(schema.time.format(op), rows)
        if sizes is None or times is None:
            raise InputError(f"{cells.locate(rows[0])} is of {op}; add the column {schema.time.format(op)}.")
        counts, per_node = cells.numbers(schema.devices, rows), cells.numbers(_PER_NODE, rows)
        if counts is None and stated.devices is None:
            raise InputError(f"it has no column {schema.devices}; give devices= or --devices.")
        fits_a_node = schema.one_node and counts is not None and counts.max() <= _NODE_DEVICES
        if per_node is None and stated.devices_per_node is None and not fits_a_node:
            cells.table.notes.append(
                f"Took each group to lie in one node, as there is no column {_PER_NODE}; devices_per_node= "
                "or --devices_per_node says otherwise."
            )
        for i, row in enumerate(rows):
            devices = stated.devices or 0 if counts is None else _whole(counts[i])
            sharing = stated.devices_per_node or devices if per_node is None else _whole(per_node[i])
            dtype, setup = dtypes[row] if dtypes else None, ", ".join(column[row] for column in setups)
            try:
                nbytes = _whole(sizes[i] * (_item_nbytes(dtype or "") if schema.counts_elements else 1))
                if nbytes:
                    seconds, origin = (
                        float(times[i]) / schema.per_second,
                        f"{name} ({setup})" if setup else name,
                    )
                    yield Measurement(op, nbytes, devices, sharing, seconds, dtype, origin)
                else:
                    cells.table.notes.append(SKIPPED_SIZE_0)
            except InputError as error:
                raise InputError(f"on {cells.locate(row)}, {error}") from None


def _rows_by_op(cells: _Cells, schema: _Schema, stated: Stated) -> dict[str, list[int]]:
    names = cells.texts(schema.op)
    if names is None:
        timed = [op for op in OPS if cells.index(schema.time.format(op)) is not None]
        if not (only := timed[0] if len(timed) == 1 else stated.op):
            raise InputError(f"it has no column {schema.op}; give the operation with op= or --op.")
        names = [only] * cells.rows
    rows: dict[str, list[int]] = {}
    for row, name in enumerate(names):
        if op := known_op(name):
            rows.setdefault(op, []).append(row)
        elif not name:
            raise InputError(f"{cells.locate(row)} has no value in {schema.op}; correct or remove that row.")
        else:
            cells.table.notes.append(
                f"Skipped the rows of {shown(name)}, which is not an operation of the model."
            )
    return rows


def _whole(value: float) -> int:
    """As an `int`, if it is one. `Measurement` refuses the rest by name."""
    return int(value) if value.is_integer() else float(value)  # type: ignore[return-value]


def _item_nbytes(dtype: str) -> int:
    if nbytes := item_nbytes(dtype):
        return nbytes
    raise InputError(f"the type {shown(dtype)} has no known size; give one such as half, bfloat16 or int8.")
