"""Reads a user's timings of collectives, whichever program wrote them."""

import dataclasses
import os
import re
import warnings
from collections.abc import Sequence

from jaxfront._errors import InputError, whole_number
from jaxfront._io._stream import open_stream
from jaxfront._io._text import whole_text
from jaxfront._io.tabular._columns import Tabular
from jaxfront._io.tabular._delimited import open_delimited
from jaxfront._io.tabular._open import TextFormat, open_content
from jaxfront.cost._collectives._measurement import Measurement, Stated, checked_op, group_of, listing
from jaxfront.cost._collectives._nccl_tests import is_nccl_tests, read_nccl_tests
from jaxfront.cost._collectives._table import KNOWN_NAMES, read_collective_table

_FLAG = re.compile(r"(?<= )--[a-z_]+")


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
    """Reads a Vidur table, an aiconfigurator table, nccl-tests output or a table of `Measurement`'s fields.

    `op`, `devices` and `devices_per_node` stand in where the file does not say. Where it does, they select
    its rows. `columns` names a table's columns in order, if it has no header or one with other names.
    Whatever is skipped or assumed gives a warning, as rows of size 0 do.
    """
    stated, form = (
        checked_statement(op, devices, devices_per_node),
        TextFormat(delimiter, encoding, decimal, header),
    )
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
        asked = ", ".join(f"{name}={value}" for name, value in stated._asdict().items() if value)
        raise InputError(
            f"{path}: nothing in it has {asked}; choose from {listing(map(group_of, measurements))}."
        )
    return kept


def read_all(
    path: str | os.PathLike[str],
    stated: Stated,
    form: TextFormat | None,
    columns: str | Sequence[str] | None = None,
) -> list[Measurement]:
    """Every measurement in the file. `form` is None for a command that has no flags to describe it with."""

    def settled(message: str) -> str:
        if form is not None or not _FLAG.search(message):
            return message
        return f"{message} Give that to `jaxfront collective fit --out=profile.json`, and the profile here."

    notes: list[str] = []
    try:
        measurements = _read(path, stated, form or TextFormat(), columns, notes)
    except InputError as error:
        raise InputError(settled(str(error))) from None
    for note in dict.fromkeys(notes):
        warnings.warn(f"{os.fspath(path)}: {settled(note)}", stacklevel=3)
    return measurements


def _read(
    path: str | os.PathLike[str],
    stated: Stated,
    form: TextFormat,
    columns: str | Sequence[str] | None,
    notes: list[str],
) -> list[Measurement]:
    name = os.fspath(path)
    with open_stream(path) as (stream, _), open_content(stream, form, notes) as content:
        if isinstance(content, Tabular):
            measurements = read_collective_table(_renamed(content, columns), name, stated, ".")
        elif is_nccl_tests(text := whole_text(content)):
            measurements = read_nccl_tests(text, name, stated, notes)
        else:
            table = open_delimited(
                [text],
                delimiter=form.delimiter,
                header=True if form.header is None and columns is None else form.header,
                known_names=KNOWN_NAMES,
                numbers=columns is not None,
                notes=notes,
            )
            measurements = read_collective_table(_renamed(table, columns), name, stated, form.decimal)
        if not measurements:
            cause = "it times no collective above size 0; give a file that does."
            raise InputError(" ".join([cause, *dict.fromkeys(notes)]))
    return measurements


def _renamed(table: Tabular, columns: str | Sequence[str] | None) -> Tabular:
    if columns is None:
        return table
    names = columns.split(",") if isinstance(columns, str) else list(columns)
    if len(names) != table.width:
        raise InputError(
            f"it has {table.width} columns, and columns= or --columns names {len(names)}; give a name for "
            "each, or an empty one for a column that is not used."
        )
    return dataclasses.replace(table, names=names)
