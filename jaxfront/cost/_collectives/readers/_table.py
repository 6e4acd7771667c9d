"""Reads timings from rows and columns, as a `TableFormat` describes them."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spell
from jaxfront._io._messages import shown
from jaxfront._io.tabular._columns import Block, Expected, Tabular, name_key
from jaxfront._io.tabular._numbers import NumberParser
from jaxfront.cost._collectives._group import OPS, USUAL_DEVICES_PER_NODE, known_op, unknown_nodes
from jaxfront.cost._collectives._measurement import Measurement
from jaxfront.cost._collectives.readers._source import OTHER_OPS, SKIPPED_SIZE_0, Source, Stated, item_nbytes

_PER_NODE = "devices_per_node"  # Any format may have this column.


class Cells:
    """A block of a table's rows, whose columns are found by name in any spelling."""

    def __init__(self, table: Tabular, block: Block, parser: NumberParser) -> None:
        self.rows = len(block.columns[0])
        self.locate = block.locate
        self._table = table
        self._block = block
        self._parser = parser

    def has(self, name: str) -> bool:
        return self._index(name) is not None

    def texts(self, name: str) -> list[str] | None:
        """None if there is no such column."""
        if (index := self._index(name)) is None:
            return None
        return ["" if cell is None else str(cell).strip() for cell in self._block.columns[index].to_pylist()]

    def numbers(self, name: str, rows: list[int]) -> np.ndarray | None:
        """None if there is no such column."""
        import pyarrow as pa

        if (index := self._index(name)) is None:
            return None
        column = self._block.columns[index].take(rows)
        label = self._table.label(index)
        try:
            return self._parser.parse_columns([column], [label], lambda row: self.locate(rows[row]))[0]
        except pa.ArrowException:
            raise InputError(f"{label} holds {column.type}; store it as numbers.") from None

    def _index(self, name: str) -> int | None:
        found = [i for i, other in enumerate(self._table.names or ()) if name_key(other) == name_key(name)]
        if len(found) > 1:
            raise InputError(
                f"{name} stands twice among its columns ({self._table.listing(found)}); keep one."
            )
        return found[0] if found else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableFormat:
    """The names and meaning of a table's columns. A table that has `size` and `time` is in this format.

    Attributes:
        title: The format's name, for a message.
        size: The column of payloads.
        counts_elements: Whether those are in elements of `dtype`, and not in bytes.
        time: The column of times. `{}` stands for the operation.
        units_per_second: 1e3 for times in milliseconds.
        op: The column of operations.
        devices: The column of the groups' sizes.
        dtype: The column of the elements' types.
        setup: The columns that tell clusters apart. A row's setup is their text.
        is_share: Whether, for an operation and a setup, `size` is one device's share of the full buffer.
        node_size: The largest group that lies in one node of a setup, if nothing says otherwise.
        ambiguity: Why an operation's rows, in groups up to this size, cannot be read for sure; or None.
    """

    title: str
    size: str
    counts_elements: bool = False
    time: str
    units_per_second: float = 1.0
    op: str
    devices: str
    dtype: str = "dtype"
    setup: tuple[str, ...] = ()
    is_share: Callable[[str, str], bool] = lambda op, setup: False
    node_size: Callable[[str], int] = lambda setup: USUAL_DEVICES_PER_NODE
    ambiguity: Callable[[Cells, str, float], str | None] = lambda cells, op, most_devices: None


class _Row(NamedTuple):
    """One row as the table has it. None stands for a column that it lacks."""

    place: int  # Its index in the block.
    op: str
    size: float
    time: float
    devices: float | None
    devices_per_node: float | None
    dtype: str | None
    setup: str


def expected_columns(formats: Sequence[TableFormat], source: Source) -> Expected:
    """What helps to find a table's header."""
    names = [_PER_NODE]
    for one in formats:
        names += [one.size, one.op, one.devices, *map(one.time.format, OPS)]
    return Expected(names, numbers=source.columns is not None)


def read_table(table: Tabular, formats: Sequence[TableFormat], source: Source) -> list[Measurement]:
    """Reads it in the first of `formats` whose columns it has."""
    if source.columns is not None:
        table = _renamed(table, source.columns)
    table_format = _format_of(table, formats)
    parser = NumberParser(source.text_format.decimal, table.delimiter, table.notes, selectable=False)
    measurements: list[Measurement] = []
    for block in table.blocks(range(table.width)):
        measurements += _read_block(Cells(table, block, parser), table_format, source)
    return measurements


def _renamed(table: Tabular, columns: str | Sequence[str]) -> Tabular:
    names = columns.split(",") if isinstance(columns, str) else list(columns)
    if len(names) != table.width:
        raise InputError(
            f"it has {table.width} columns, and {spell('columns')} names {len(names)}; give a name for "
            "each, or an empty one for a column that is not used."
        )
    return dataclasses.replace(table, names=names)


def _format_of(table: Tabular, formats: Sequence[TableFormat]) -> TableFormat:
    keys = [name_key(name) for name in table.names or ()]
    for one in formats:
        if name_key(one.size) in keys and any(name_key(one.time.format(op)) in keys for op in OPS):
            return one
    *others, last = (f"of {one.title} ({one.size}, {one.time.format('OP')})" for one in formats)
    raise InputError(
        f"this is not nccl-tests output, and it lacks the columns {', '.join(others)} and {last}; its "
        f"columns are {table.listing(range(table.width))}. If it has no header, or other names, name them in "
        f"order with {spell('columns')}, such as op,nbytes,devices,seconds."
    )


def _read_block(cells: Cells, table_format: TableFormat, source: Source) -> Iterator[Measurement]:
    if table_format.counts_elements and not cells.has(table_format.dtype):
        raise InputError(
            f"{table_format.size} counts elements, and no column gives their type; add {table_format.dtype}."
        )
    for op, indices in _rows_by_op(cells, table_format, source).items():
        for row in _rows(cells, op, indices, table_format, source.stated):
            devices, per_node = _group_of(row, table_format, source.stated)
            seconds = float(row.time) / table_format.units_per_second
            try:
                nbytes = _full_nbytes(row, devices, table_format, source.stated)
                if row.size:
                    yield Measurement(
                        op, nbytes, devices, per_node, seconds, row.dtype, source.origin(row.setup)
                    )
                else:
                    source.notes.append(SKIPPED_SIZE_0)
            except InputError as error:
                raise InputError(f"on {cells.locate(row.place)}, {error}") from None


def _rows(cells: Cells, op: str, indices: list[int], table_format: TableFormat, stated: Stated) -> list[_Row]:
    """Those at `indices`, which are of `op`. Ambiguous ones are left out if another one is asked for."""
    time_column = table_format.time.format(op)
    sizes = cells.numbers(table_format.size, indices)
    times = cells.numbers(time_column, indices)
    if sizes is None or times is None:
        raise InputError(f"{cells.locate(indices[0])} is of {op}; add the column {time_column}.")
    devices = cells.numbers(table_format.devices, indices)
    per_node = cells.numbers(_PER_NODE, indices)
    if devices is None:
        if stated.devices is None:
            raise InputError(f"it has no column {table_format.devices}; give {spell('devices')}.")
    elif not stated.as_written and (ambiguity := table_format.ambiguity(cells, op, devices.max())):
        if stated.op in (None, op):
            raise InputError(ambiguity)
        return []
    dtypes = cells.texts(table_format.dtype)
    setups = [column for column in map(cells.texts, table_format.setup) if column]
    return [
        _Row(
            place=place,
            op=op,
            size=sizes[i],
            time=times[i],
            devices=None if devices is None else devices[i],
            devices_per_node=None if per_node is None else per_node[i],
            dtype=dtypes[place] if dtypes else None,
            setup=", ".join(column[place] for column in setups),
        )
        for i, place in enumerate(indices)
    ]


def _rows_by_op(cells: Cells, table_format: TableFormat, source: Source) -> dict[str, list[int]]:
    column = table_format.op
    names = cells.texts(column)
    if names is None:
        timed = [op for op in OPS if cells.has(table_format.time.format(op))]
        only = timed[0] if len(timed) == 1 else source.stated.op
        if not only:
            raise InputError(f"it has no column {column}; give the operation with {spell('op')}.")
        names = [only] * cells.rows
    rows: dict[str, list[int]] = {}
    for row, name in enumerate(names):
        if op := known_op(name):
            rows.setdefault(op, []).append(row)
        elif not name:
            raise InputError(f"{cells.locate(row)} has no value in {column}; correct or remove that row.")
        elif name_key(name) in (*OTHER_OPS, "total") or source.stated.as_written:
            source.notes.append(f"Skipped the rows of {shown(name)}, which is not an operation of the model.")
        else:
            raise InputError(
                f"{cells.locate(row)} has {shown(name)} in {column}, which is no known collective; make it "
                f"one of {', '.join(OPS)}, or remove that row."
            )
    return rows


def _group_of(row: _Row, table_format: TableFormat, stated: Stated) -> tuple[int, int]:
    """The size of the row's group, and how many of it share a node."""
    devices = (stated.devices or 0) if row.devices is None else _whole(row.devices)
    if row.devices_per_node is not None:
        return devices, _whole(row.devices_per_node)
    if stated.devices_per_node:
        return devices, stated.devices_per_node
    if devices > table_format.node_size(row.setup) and not stated.as_written:
        raise unknown_nodes(f"it has groups of {devices} devices and no column {_PER_NODE}")
    return devices, devices


def _full_nbytes(row: _Row, devices: int, table_format: TableFormat, stated: Stated) -> int:
    nbytes = row.size
    if table_format.counts_elements:
        dtype = row.dtype or ""
        if not (each := item_nbytes(dtype)):
            raise InputError(
                f"the type {shown(dtype)} has no known size; give one such as half, bfloat16 or int8."
            )
        nbytes *= each
    if table_format.is_share(row.op, row.setup) and not stated.as_written:
        nbytes *= devices
    return _whole(nbytes)


def _whole(value: float) -> int:
    """As an `int`, if it is one. `Measurement` refuses the rest by name."""
    return int(value) if value.is_integer() else float(value)  # type: ignore[return-value]
