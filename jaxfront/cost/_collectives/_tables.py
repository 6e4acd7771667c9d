"""A profile from whatever files a command is given."""

import dataclasses
import os
from collections.abc import Sequence

from jaxfront._core._errors import InputError
from jaxfront._io.tabular._columns import TextFormat
from jaxfront.cost._collectives._measurement import Measurement
from jaxfront.cost._collectives._profile import Profile, fit_profile
from jaxfront.cost._collectives._profile_file import is_profile
from jaxfront.cost._collectives.readers._read import checked_statement, read_all, selected


def open_profile(
    path: str | os.PathLike[str],
    *,
    op: str | None = None,
    devices: int | None = None,
    devices_per_node: int | None = None,
    select: bool = False,
    pool: bool = False,
    as_written: bool = False,
    form: TextFormat | None = None,
    columns: str | None = None,
) -> Profile:
    """Loads a saved profile, or fits one to tables and profiles whose paths have commas between them.

    `op`, `devices` and `devices_per_node` stand in where a table does not say. With `select`, only the curves
    that agree with them are kept, and a saved profile's points are fitted again. `as_written` is as in
    `Stated`, and also merges all rows of a curve, whatever their type and run.
    """
    stated = checked_statement(op, devices, devices_per_node)._replace(as_written=as_written)
    paths = listed_paths(path)
    if len(paths) == 1 and is_profile(paths[0]) and not select:
        return Profile.load(paths[0])
    measurements = [
        one
        for file in paths
        for one in (
            _points(file) if is_profile(file) else read_all(file, stated, form or TextFormat(), columns)
        )
    ]
    if as_written:
        measurements = [dataclasses.replace(one, dtype=None) for one in measurements]
    return fit_profile(
        selected(measurements, stated, path) if select else measurements, pool=pool or as_written
    )


def read_profile(
    paths: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    op: str | None = None,
    devices: int | None = None,
    devices_per_node: int | None = None,
    select: bool = False,
    pool: bool = False,
    as_written: bool = False,
    delimiter: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
    columns: str | None = None,
) -> Profile:
    """Loads a saved profile, or fits one to files of timings and saved profiles."""
    joined = paths if isinstance(paths, str | os.PathLike) else ",".join(map(os.fspath, paths))
    return open_profile(
        joined,
        op=op,
        devices=devices,
        devices_per_node=devices_per_node,
        select=select,
        pool=pool,
        as_written=as_written,
        form=TextFormat(delimiter, encoding, decimal, header),
        columns=columns,
    )


def listed_paths(path: str | os.PathLike[str]) -> list[str]:
    text = os.fspath(path)
    paths = [text] if os.path.exists(text) else [part.strip() for part in text.split(",")]
    if not all(paths):
        raise InputError(f"{text!r} has an empty path. Give files with commas between them.")
    return paths


def _points(path: str | os.PathLike[str]) -> list[Measurement]:
    return [
        Measurement(
            c.op, nbytes, c.devices, c.devices_per_node, seconds, origin=f"{c.origin} in {path}".strip()
        )
        for c in Profile.load(path).curves
        for nbytes, seconds in zip(c.nbytes, c.seconds, strict=True)
    ]
