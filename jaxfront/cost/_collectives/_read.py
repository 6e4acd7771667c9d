"""Measurements and profiles from a user's files."""

import dataclasses
import os
from collections.abc import Sequence

from jaxfront._core._errors import InputError
from jaxfront._io.tabular._columns import TextFormat
from jaxfront.cost._collectives._group import Group, list_groups
from jaxfront.cost._collectives._measurement import Measurement, group_of
from jaxfront.cost._collectives._profile import Profile, fit_profile
from jaxfront.cost._collectives._profile_file import is_profile
from jaxfront.cost._collectives.readers._formats import read_file
from jaxfront.cost._collectives.readers._source import Source, Stated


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
    """Reads timings from nccl-tests' text or JSON, a table of Vidur or aiconfigurator, or a plain table.

    The format is told from the content. Rows of size 0, and of collectives that are not in `OPS`, such as
    `gather`, are skipped with a warning.

    Sizes become bytes of the full buffer, and times seconds. By each source's own code:

    - nccl-tests, since 2017, and rccl-tests give the full buffer in bytes. The out-of-place time is read.
    - Vidur gives bytes and milliseconds. The size of an `all_gather` or a `reduce_scatter` is one device's
      share, and is multiplied by the devices.
    - aiconfigurator gives elements of `nccl_dtype`, and milliseconds. On oneCCL, the size of an `all_gather`
      or an `all_to_all` is a share. Its Slurm scripts store a share too, in a table that does not say so. A
      table with their columns and groups of more than 8 therefore gives only its `all_reduce`.

    Where nothing shows the nodes, up to 8 devices lie in one, or 4 GB200s or GB300s, and a larger group needs
    `devices_per_node`. Nodes that share a host name are told apart by their devices' numbers.

    The text of nccl-tests may be in an old layout, prefixed by `mpirun` or `srun`, broken by `NCCL INFO`
    lines, or hold several runs:

    - With no line that names the program it needs `op`. With no full list of ranks it needs `devices`, unless
      busbw over algbw proves the count.
    - A run is refused if it reports `cputime` (`-C`) or wrong values, has a row with no readable time, or has
      bandwidths that contradict its operation or devices. One that was stopped gives its finished sizes.
    - Runs of one group that differ by more than 1.25x get origins of their own, as files and kinds of device
      do, so that `fit_profile` does not merge them unasked.

    Args:
        path: The file, which may be compressed or a pipe.
        op: Stands in where the file names no operation. Where it does, this selects its rows.
        devices: Likewise the size of the group.
        devices_per_node: Likewise how many of the group share a node.
        delimiter: Between a text's columns. By default it is detected.
        encoding: Of a text. By default UTF-8, or its byte-order mark's.
        decimal: A text's decimal mark. By default it is detected.
        header: With `columns`, whether a row of the file has other names. By default that is detected.
        columns: A table's column names in order, if it has no header or one with other names.

    Raises:
        InputError: If the file is ambiguous or faulty, or has nothing that agrees with the arguments.
    """
    stated = Stated.checked(op, devices, devices_per_node)
    source = Source(os.fspath(path), stated, TextFormat(delimiter, encoding, decimal, header), columns)
    return _selected(read_file(source), stated, source.name)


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
    columns: str | Sequence[str] | None = None,
) -> Profile:
    """Loads one saved profile, or fits a profile to files of timings and to saved profiles' points.

    The arguments that are not listed here are as for `read_measurements`.

    Args:
        paths: One file, or several.
        select: Keeps only the curves that agree with `op`, `devices` and `devices_per_node`, which otherwise
            just stand in where a file does not say. A saved profile is then fitted again.
        pool: As for `fit_profile`.
        as_written: Doubts nothing: sizes are full buffers, a host name is a node, no run is refused, and all
            rows of a curve merge, whatever their type and run.

    Raises:
        InputError: As `read_measurements` and `fit_profile` do.
    """
    stated = Stated.checked(op, devices, devices_per_node)._replace(as_written=as_written)
    files = [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    if not files:
        raise InputError("paths is empty; give at least one file.")
    if len(files) == 1 and is_profile(files[0]) and not select:
        return Profile.load(files[0])
    text_format = TextFormat(delimiter, encoding, decimal, header)
    measurements: list[Measurement] = []
    for file in files:
        if is_profile(file):
            measurements += _points(file)
        else:
            measurements += read_file(Source(file, stated, text_format, columns))
    if as_written:
        measurements = [dataclasses.replace(one, dtype=None) for one in measurements]
    if select:
        measurements = _selected(measurements, stated, ",".join(files))
    return fit_profile(measurements, pool=pool or as_written)


def _points(path: str) -> list[Measurement]:
    """Those of a saved profile."""
    measurements = []
    for curve in Profile.load(path).curves:
        origin = f"{curve.origin} in {path}".strip()
        measurements += [
            Measurement(curve.op, nbytes, curve.devices, curve.devices_per_node, seconds, origin=origin)
            for nbytes, seconds in zip(curve.nbytes, curve.seconds, strict=True)
        ]
    return measurements


def _selected(measurements: list[Measurement], stated: Stated, name: str) -> list[Measurement]:
    """Those that agree with all that is `stated`, of which there must be some."""
    kept = [
        one
        for one in measurements
        if stated.op in (None, one.op)
        and stated.devices in (None, one.devices)
        and min(stated.devices_per_node or one.devices_per_node, one.devices) == one.devices_per_node
    ]
    if not kept:
        asked = ", ".join(f"{field}={value}" for field in Group._fields if (value := getattr(stated, field)))
        raise InputError(
            f"{name}: nothing in it has {asked}; choose from {list_groups(map(group_of, measurements))}."
        )
    return kept
