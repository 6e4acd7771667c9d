"""Reads a user's timings of collectives, whichever program wrote them."""

import contextlib
import dataclasses
import os
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxfront._core._errors import InputError, whole_number
from jaxfront._core._spelling import spell
from jaxfront._io._signatures import is_parquet, refuse_other_formats
from jaxfront._io._stream import open_stream
from jaxfront._io._text import text_chunks, whole_text
from jaxfront._io.store._atomic import atomic_write
from jaxfront._io.tabular._columns import Expected, Tabular, TextFormat
from jaxfront._io.tabular._open import open_tabular
from jaxfront.cost._collectives._measurement import Group, Measurement, Stated, checked_op, group_of, listing
from jaxfront.cost._collectives.readers._nccl_json import is_json, json_run
from jaxfront.cost._collectives.readers._nccl_log import is_nccl_log, logged_runs
from jaxfront.cost._collectives.readers._nccl_run import measurements_of
from jaxfront.cost._collectives.readers._table import KNOWN_NAMES, read_collective_table


def read_measurements(
    path: str | os.PathLike[str],
    *,
    op: str | None = None,
    devices: int | None = None,
    devices_per_node: int | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
    columns: str | Sequence[str] | None = None,
) -> list[Measurement]:
    """Reads a Vidur table, an aiconfigurator table, nccl-tests' text or JSON, or a plain table.

    `op`, `devices` and `devices_per_node` stand in where the file does not say. Where it does, they select
    its rows. `columns` names a table's columns in order, if it has no header or one with other names.
    Rows of size 0 and of other operations are skipped, with a warning.
    """
    stated = checked_statement(op, devices, devices_per_node)
    form = TextFormat(delimiter, encoding, decimal, header)
    return selected(read_all(path, stated, form, columns), stated, path)


def checked_statement(op: str | None, devices: int | None, devices_per_node: int | None) -> Stated:
    return Stated(
        None if op is None else checked_op(op),
        None if devices is None else whole_number("devices", devices, minimum=1),
        None if devices_per_node is None else whole_number("devices_per_node", devices_per_node, minimum=1),
    )


def selected(measurements: list[Measurement], stated: Stated, path: object) -> list[Measurement]:
    """Those that agree with all that is `stated`, of which there must be some."""
    kept = [
        one
        for one in measurements
        if stated.op in (None, one.op)
        and stated.devices in (None, one.devices)
        and min(stated.devices_per_node or one.devices_per_node, one.devices) == one.devices_per_node
    ]
    if not kept:
        asked = ", ".join(
            f"{name}={value}" for name, value in zip(Group._fields, stated, strict=False) if value
        )
        raise InputError(
            f"{path}: nothing in it has {asked}; choose from {listing(map(group_of, measurements))}."
        )
    return kept


def read_all(
    path: str | os.PathLike[str], stated: Stated, form: TextFormat, columns: str | Sequence[str] | None = None
) -> list[Measurement]:
    """Every measurement in the file."""
    name, notes = os.fspath(path), list[str]()
    with _rereadable(name) as file:
        measurements = _from_nccl_tests(file, name, stated, form, notes)
        if measurements is None:
            measurements = _from_table(file, name, stated, form, columns, notes)
    if not measurements:
        cause = f"{name}: it times no collective above size 0; give a file that does."
        raise InputError(" ".join([cause, *dict.fromkeys(notes)]))
    for note in dict.fromkeys(notes):
        warnings.warn(f"{name}: {note}", stacklevel=3)
    return measurements


@contextlib.contextmanager
def _rereadable(path: str) -> Iterator[str]:
    """The path or, for a pipe, that of a copy."""
    if os.path.isfile(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "timings")
        with atomic_write(copy) as file:
            file.writelines(_pieces(path))
        try:
            yield str(copy)
        except InputError as error:
            raise InputError(str(error).replace(str(copy), path)) from None


def _pieces(path: str) -> Iterator[bytes]:
    """Apart from their writer, whose errors `open_stream` would take for its own."""
    with open_stream(path) as (stream, _):
        while piece := stream.read(1 << 20):
            yield piece


def _from_nccl_tests(
    file: str, name: str, stated: Stated, form: TextFormat, notes: list[str]
) -> list[Measurement] | None:
    """None if it is not that program's output."""
    with open_stream(file) as (stream, _):
        if is_parquet(stream.peek()):
            return None
        refuse_other_formats(stream.peek(), any_text=True)
        text = whole_text(text_chunks(stream, form.encoding))
        if is_json(text):
            return measurements_of([json_run(text)], name, stated, notes)
        return measurements_of(logged_runs(text), name, stated, notes) if is_nccl_log(text) else None


def _from_table(
    file: str,
    name: str,
    stated: Stated,
    form: TextFormat,
    columns: str | Sequence[str] | None,
    notes: list[str],
) -> list[Measurement]:
    with open_tabular(file, form, Expected(KNOWN_NAMES, numbers=columns is not None)) as table:
        measurements = read_collective_table(_renamed(table, columns), name, stated, form.decimal)
    notes += table.notes
    return measurements


def _renamed(table: Tabular, columns: str | Sequence[str] | None) -> Tabular:
    if columns is None:
        return table
    names = columns.split(",") if isinstance(columns, str) else list(columns)
    if len(names) != table.width:
        raise InputError(
            f"it has {table.width} columns, and {spell('columns')} names {len(names)}; give a name for "
            "each, or an empty one for a column that is not used."
        )
    return dataclasses.replace(table, names=names)
