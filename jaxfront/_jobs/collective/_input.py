"""What the collective jobs read: files of timings, or the devices to time."""

import os
from pathlib import Path
from typing import NamedTuple

import jax

from jaxfront import cost
from jaxfront._core._errors import InputError
from jaxfront._jobs.collective._options import DataOptions, MeasureOptions, group_sizes, parse_nbytes
from jaxfront._run.options._collectives import listed_paths


class Grid(NamedTuple):
    """Each of `ops` is timed at each of the `sizes`, on the first so many `devices` for each of `groups`."""

    ops: list[str]
    sizes: list[int]
    groups: list[int]
    devices: list[jax.Device]

    @property
    def is_simulated(self) -> bool:
        return self.devices[0].platform == "cpu"


def asked_ops(options: MeasureOptions) -> list[str]:
    return list(cost.OPS if options.op is None else dict.fromkeys(map(cost.op_name, options.op.split(","))))


def grid_of(options: MeasureOptions) -> Grid:
    """Starts JAX's backend."""
    if options.simulated_devices:
        try:
            jax.config.update("jax_num_cpu_devices", options.simulated_devices)
        except RuntimeError:
            raise InputError("--simulated_devices needs a new process, as JAX has already started.") from None
        jax.config.update("jax_platforms", "cpu")
    devices = jax.devices()
    largest = parse_nbytes("nbytes", options.nbytes or ("8MiB" if devices[0].platform == "cpu" else "256MiB"))
    smallest = parse_nbytes("min_nbytes", options.min_nbytes)
    if not 0 < smallest <= largest:
        raise InputError(
            f"--min_nbytes={options.min_nbytes} must lie from 1 to --nbytes, which is {largest}."
        )
    sizes = [*(smallest << bit for bit in range((largest // smallest).bit_length())), largest]
    return Grid(asked_ops(options), sizes, group_sizes(options.devices, len(devices)), devices)


def read_profile(options: DataOptions, *, select: bool) -> cost.Profile:
    """With `select`, the flags that name a group also leave out the other groups."""
    return cost.read_profile(
        listed_paths(options.data or ""),
        op=options.op,
        devices=options.devices,
        devices_per_node=options.devices_per_node,
        select=select,
        pool=options.pool,
        as_written=bool(options.as_written),
        delimiter=options.delimiter,
        encoding=options.encoding,
        decimal=options.decimal,
        header=options.header,
        columns=options.columns,
    )


def check_out(out: str) -> None:
    """Before the work, so that neither it nor another file is lost."""
    if not out or Path(out).is_dir():
        raise InputError(f"--out={out!r} is not a file name. Give one such as profile.json.")
    folder = next(parent for parent in Path(out).absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"--out={out} cannot be written, as {folder} is not a folder that allows it.")
    if Path(out).exists() and (not Path(out).is_file() or Path(out).stat().st_size):
        try:
            cost.Profile.load(out)
        except InputError:
            raise InputError(f"--out={out} exists and is not a profile. Give another path.") from None
