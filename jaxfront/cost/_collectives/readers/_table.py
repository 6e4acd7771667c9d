"""Reads timings of collectives from rows and columns: Vidur's, aiconfigurator's, or plain ones."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spell
from jaxfront._io.tabular._columns import Block, Tabular, name_key, shown
from jaxfront._io.tabular._numbers import NumberParser
from jaxfront.cost._collectives._measurement import (
    OPS,
    OTHER_OPS,
    SKIPPED_SIZE_0,
    USUAL_NODE,
    Measurement,
    Stated,
    item_nbytes,
    known_op,
    unknown_nodes,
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
    setup: tuple[str, ...] = ()


_VIDUR = _Schema("size", "time_stats.{}.median", 1e3, "collective", "num_workers")
_AICONFIGURATOR = _Schema(
    size="message_size",
    time="latency",
    per_second=1e3,
    op="op_name",
    devices="num_gpus",
    dtype="nccl_dtype",
    setup=("device", "kernel_source", "version"),
)
_SCHEMAS = (_VIDUR, _AICONFIGURATOR, _Schema("nbytes", "seconds", 1.0, "op", "devices"))
_PER_NODE = "devices_per_node"
# The devices that aiconfigurator times in nodes of four.
_FOUR_TO_A_NODE = re.compile(r"\bGB[23]00\b")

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
        f"{spell('columns')}, such as op,nbytes,devices,seconds."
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
    if schema is _AICONFIGURATOR and dtypes is None:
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
            raise InputError(f"it has no column {schema.devices}; give {spell('devices')}.")
        if counts is not None and not stated.as_written and _may_be_from_slurm(cells, op, counts.max()):
            if stated.op not in (None, op):
                continue
            raise InputError(
                f"its {op} sizes may count one device's share, as aiconfigurator's Slurm scripts write them, "
                f"or the full buffer; give nccl-tests' own output, or keep to {spell('op', 'all_reduce')}."
            )
        for i, row in enumerate(rows):
            dtype = dtypes[row] if dtypes else None
            setup = ", ".join(column[row] for column in setups)
            origin = f"{name} ({setup})" if setup else name
            devices = stated.devices or 0 if counts is None else _whole(counts[i])
            sharing = _sharing(devices, setup, stated) if per_node is None else _whole(per_node[i])
            try:
                nbytes = sizes[i] * (_item_nbytes(dtype or "") if schema is _AICONFIGURATOR else 1)
                if _is_share(schema, op, setup) and not stated.as_written:
                    nbytes *= devices
                if sizes[i]:
                    seconds = float(times[i]) / schema.per_second
                    yield Measurement(op, _whole(nbytes), devices, sharing, seconds, dtype, origin)
                else:
                    cells.table.notes.append(SKIPPED_SIZE_0)
            except InputError as error:
                raise InputError(f"on {cells.locate(row)}, {error}") from None


def _is_share(schema: _Schema, op: str, setup: str) -> bool:
    """Whether the size is of one device's share, and not of the full buffer."""
    if schema is _VIDUR:
        return op in ("all_gather", "reduce_scatter")
    return "oneccl" in setup.lower() and op in ("all_gather", "all_to_all")


def _may_be_from_slurm(cells: _Cells, op: str, most_devices: float) -> bool:
    """Those scripts alone time several nodes. They name no device, and store nccl-tests' `count`."""
    has_layout = None not in (cells.index("nccl_dtype"), cells.index("kernel_source"))
    has_layout &= cells.index("device") is None
    return has_layout and most_devices > USUAL_NODE and op in ("all_gather", "reduce_scatter", "all_to_all")


def _sharing(devices: int, setup: str, stated: Stated) -> int:
    """How many of a group share a node, in a table with no column for it."""
    if stated.devices_per_node:
        return stated.devices_per_node
    if not stated.as_written and devices > (4 if _FOUR_TO_A_NODE.search(setup) else USUAL_NODE):
        raise unknown_nodes(f"it has groups of {devices} devices and no column {_PER_NODE}")
    return devices


def _rows_by_op(cells: _Cells, schema: _Schema, stated: Stated) -> dict[str, list[int]]:
    names = cells.texts(schema.op)
    if names is None:
        timed = [op for op in OPS if cells.index(schema.time.format(op)) is not None]
        if not (only := timed[0] if len(timed) == 1 else stated.op):
            raise InputError(f"it has no column {schema.op}; give the operation with {spell('op')}.")
        names = [only] * cells.rows
    rows: dict[str, list[int]] = {}
    for row, name in enumerate(names):
        if op := known_op(name):
            rows.setdefault(op, []).append(row)
        elif not name:
            raise InputError(f"{cells.locate(row)} has no value in {schema.op}; correct or remove that row.")
        elif name_key(name) not in (*OTHER_OPS, "total") and not stated.as_written:
            raise InputError(
                f"{cells.locate(row)} has {shown(name)} in {schema.op}, which is no known collective; make "
                f"it one of {', '.join(OPS)}, or remove that row."
            )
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
