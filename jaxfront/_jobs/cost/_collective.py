"""`jaxfront collective measure`, `fit` and `predict`."""

import dataclasses
import itertools
import os
import re
import statistics
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spelling
from jaxfront._core._units import format_nbytes, format_seconds
from jaxfront._jobs.cost._network import NetworkFlags, network_of
from jaxfront._run._calculation import Calculation, Findings, calculate, sha256_of
from jaxfront._run._command import Command, Outcome, OutputFlags, WorkdirFlags
from jaxfront._run._progress import say
from jaxfront._run.options._flags import Role, as_flag, option, storable_delimiter

if TYPE_CHECKING:
    from jaxfront.cost import Profile

_OPS = "all_reduce, all_gather, reduce_scatter, all_to_all, broadcast, reduce or send_recv"
_DEFAULT_OUT, _PROFILE = "collectives.json", "profile.json"
_ERRORS = ("interpolation_error", "extrapolation_error")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _MeasureFlags(WorkdirFlags):
    out: str | None = option(
        None, Role.INVOCATION, f"The profile to write. Default: {_DEFAULT_OUT}, or {_PROFILE} in --workdir."
    )
    op: str | None = option(None, Role.RESULT, f"Some of {_OPS}, with commas between them. Default: all.")
    devices: str | None = option(
        None,
        Role.RESULT,
        "Group sizes, with commas between them. Default: 2, 4, 8 and so on, and all devices.",
    )
    min_nbytes: str = option("1KiB", Role.RESULT, "The smallest payload. Each next one is twice as large.")
    nbytes: str | None = option(
        None, Role.RESULT, "The largest payload. Default: 256MiB, or 8MiB on CPU devices."
    )
    repeats: int = option(5, Role.RESULT, "Samples of each time, whose median is kept.", lower_bound=1)
    simulated_devices: int | None = option(
        None, Role.RESULT, "Split the CPU into this many devices, and measure those.", lower_bound=2
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class AsWrittenFlags(OutputFlags):
    as_written: bool | None = option(
        None,
        Role.INPUT,
        "Doubt nothing in --data: take sizes for full buffers, host names for nodes and any run for sound, "
        "and merge all rows of a curve.",
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class _DataFlags(AsWrittenFlags):
    data: str | None = option(
        None,
        Role.INPUT,
        "Profiles, nccl-tests' text or JSON, or tables of Vidur or aiconfigurator, with commas between them.",
    )
    op: str | None = option(None, Role.INPUT, f"One of {_OPS}. It also names what a file leaves unnamed.")
    devices: int | None = option(None, Role.INPUT, "The size of the group, likewise.", lower_bound=1)
    devices_per_node: int | None = option(
        None, Role.INPUT, "How many of the group share a node, likewise.", lower_bound=1
    )
    pool: bool = option(False, Role.INPUT, "Merge runs of one curve that differ, or are of several files.")
    delimiter: str | None = option(None, Role.INPUT, "Between a text's columns, or 'tab'. Default: detected.")
    encoding: str | None = option(None, Role.INPUT, "Of a text. Default: UTF-8, or its byte-order mark's.")
    decimal: str | None = option(None, Role.INPUT, "A text's decimal mark, '.' or ','. Default: detected.")
    columns: str | None = option(
        None,
        Role.INPUT,
        "Names for a table's columns, in order, such as op,nbytes,devices,seconds. Default: its own.",
    )
    header: bool | None = option(
        None, Role.INPUT, "With --columns, whether a row has others. Default: detected."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class FitFlags(WorkdirFlags, _DataFlags):
    out: str | None = option(None, Role.INVOCATION, "Write the profile, with its points, to this file.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _PredictFlags(NetworkFlags, _DataFlags):
    nbytes: str | None = option(None, Role.RESULT, "The full buffer, such as 4194304, 4MiB or 1.5GB.")


def _size(flag: str, text: str) -> int:
    """KB is 1,000 bytes. KiB is 1,024, and so is a bare K, as in nccl-tests."""
    if found := re.fullmatch(
        r"(\d+(?:_\d+)*(?:\.\d+)?(?:e\+?\d\d?)?) ?(?:([kmgt])(i?b)?|b?)", text.strip().lower()
    ):
        power = " kmgt".index(found[2] or " ")
        nbytes = float(found[1]) * (1000 if found[3] == "b" else 1024) ** power
        if nbytes < 2**63 and (power or nbytes.is_integer()):
            return round(nbytes)
    raise InputError(f"--{flag}={text!r} is not a size. Give whole bytes, such as 4194304, 4MiB or 1.5GB.")


def _check_out(out: str) -> None:
    """Before the work, so that neither it nor another file is lost."""
    from jaxfront.cost import Profile

    if not out or Path(out).is_dir():
        raise InputError(f"--out={out!r} is not a file name. Give one such as profile.json.")
    folder = next(parent for parent in Path(out).absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"--out={out} cannot be written, as {folder} is not a folder that allows it.")
    if Path(out).exists() and (not Path(out).is_file() or Path(out).stat().st_size):
        try:
            Profile.load(out)
        except InputError:
            raise InputError(f"--out={out} exists and is not a profile. Give another path.") from None


def _findings(profile: "Profile", **more: Any) -> Findings:
    """Each curve's held-out errors."""
    named = ("op", "devices", "devices_per_node", "origin", *_ERRORS)
    curves = [
        {name: getattr(curve, name) for name in named}
        | {"points": len(curve.nbytes), "min_nbytes": curve.nbytes[0], "max_nbytes": curve.nbytes[-1]}
        for curve in profile.curves
    ]
    known = {name: [curve[name] for curve in curves if curve[name] is not None] for name in _ERRORS}
    medians = {name: statistics.median(errors) if errors else None for name, errors in known.items()}

    def errors(row: dict[str, Any]) -> str:
        return "".join(f"{'-' if row[name] is None else format(row[name], '.1%'):>15}" for name in _ERRORS)

    lines = [
        *(f"From  {origin}" for origin in dict.fromkeys(curve["origin"] for curve in curves) if origin),
        "",
        f"{'op':<15}{'devices':>8}{'per node':>10}{'points':>8}{'sizes':>22}  interpolation  extrapolation",
        *(
            f"{c['op']:<15}{c['devices']:>8}{c['devices_per_node']:>10}{c['points']:>8}"
            f"{format_nbytes(c['min_nbytes']) + ' to ' + format_nbytes(c['max_nbytes']):>22}{errors(c)}"
            for c in curves
        ),
        f"{'median':<63}{errors(medians)}",
        "",
        "Mean errors on held-out sizes: every fifth, and those above an eighth of the largest.",
    ]
    return Findings({**more, **medians, "curves": curves}, lines, {_PROFILE: profile.save})


def _report(calculation: Calculation, workdir: str | None, out: str | None) -> Outcome:
    """Also saves the profile to `out`."""
    from jaxfront.cost import Profile

    results, summary, writers = calculate(calculation, workdir)
    kept = None if workdir is None else os.path.join(workdir, _PROFILE)
    if out is not None:
        save = writers[_PROFILE] if kept is None else Profile.load(kept).save
        save(Path(out))
        summary.append(f"Wrote {out}.")
    elif kept is not None:
        summary.append(f"The profile is {kept}.")
    return Outcome({**results, "profile": out or kept}, summary)


def _group_sizes(text: str | None, available: int) -> list[int]:
    if text is None:
        return sorted({*(1 << bit for bit in range(1, available.bit_length())), available})
    if not re.fullmatch(r"[0-9]{1,9}(,[0-9]{1,9})*", text.replace(" ", "")):
        raise InputError(f"--devices={text!r} is not a list of group sizes. Give some such as 2,4,8.")
    counts = sorted({int(part) for part in text.replace(" ", "").split(",")})
    if counts[0] < 2 or counts[-1] > available:
        raise InputError(
            f"--devices={text} needs groups from 2 to the {available} device(s) that JAX has. To try it on a "
            f"CPU, add --simulated_devices={max(2, counts[-1])}."
        )
    return counts


def _check_measure(flags: _MeasureFlags) -> list[str]:
    """Returns the operations to time."""
    from jaxfront.cost._collectives._measurement import OPS, checked_op

    _size("min_nbytes", flags.min_nbytes)
    if flags.nbytes:
        _size("nbytes", flags.nbytes)
    if flags.simulated_devices:
        _group_sizes(flags.devices, flags.simulated_devices)
    return list(OPS if flags.op is None else dict.fromkeys(map(checked_op, flags.op.split(","))))


def _measure(flags: _MeasureFlags) -> Outcome:
    import jax

    from jaxfront.cost import fit_profile, measure_collectives

    ops, out = _check_measure(flags), flags.out
    if out is None and flags.workdir is None and Path(out := _DEFAULT_OUT).exists():
        raise InputError(f"{out} exists. Replace it with --out={out}, or give another path.")
    if out is not None:
        _check_out(out)
    if flags.simulated_devices:
        try:
            jax.config.update("jax_num_cpu_devices", flags.simulated_devices)
        except RuntimeError:
            raise InputError("--simulated_devices needs a new process, as JAX has already started.") from None
        jax.config.update("jax_platforms", "cpu")
    devices = jax.devices()
    simulated = devices[0].platform == "cpu"
    largest = _size("nbytes", flags.nbytes or ("8MiB" if simulated else "256MiB"))
    smallest = _size("min_nbytes", flags.min_nbytes)
    if not 0 < smallest <= largest:
        raise InputError(f"--min_nbytes={flags.min_nbytes} must lie from 1 to --nbytes, which is {largest}.")
    sizes = [*(smallest << bit for bit in range((largest // smallest).bit_length())), largest]
    counts, kind = _group_sizes(flags.devices, len(devices)), devices[0].device_kind

    def timed() -> Findings:
        measurements = []
        for count, op in itertools.product(counts, ops):
            if count > 1:
                say(f"Timing {op} on {count} devices")
            measurements += measure_collectives(
                sizes, ops=[op], devices=devices[:count], repeats=flags.repeats
            )
        return _findings(fit_profile(measurements), device_kind=kind, simulated=simulated, dtype="float32")

    calculation = Calculation(
        command="collective measure",
        options=dataclasses.replace(flags, devices=",".join(map(str, counts))),
        source="simulated CPU devices" if simulated else f"devices of the kind {kind}",
        sha256=lambda: sha256_of(kind),
        run=timed,
        conditions=("jaxlib", "xla_flags", "NCCL_"),
        files=(_PROFILE,),
    )
    return _report(calculation, flags.workdir, out)


def _open(flags: _DataFlags, *, select: bool) -> "Profile":
    from jaxfront._io.tabular._columns import TextFormat
    from jaxfront.cost._collectives._tables import open_profile

    return open_profile(
        flags.data or "",
        op=flags.op,
        devices=flags.devices,
        devices_per_node=flags.devices_per_node,
        select=select,
        pool=flags.pool,
        as_written=bool(flags.as_written),
        form=TextFormat(flags.delimiter, flags.encoding, flags.decimal, flags.header),
        columns=flags.columns,
    )


def profile_without_flags(data: str, *, as_written: bool = False) -> "Profile":
    """For a command that has no flags to describe a file with, and so sends the user to one that has."""
    from jaxfront.cost._collectives._tables import open_profile

    advised = []

    def noting(name: str, value: object) -> str:
        advised.append(name)
        return as_flag(name, value)

    try:
        with spelling(noting):
            return open_profile(data, as_written=as_written)
    except InputError as error:
        if not any(as_flag(name) in str(error) or as_flag(name, False) in str(error) for name in advised):
            raise
        fit = f"jaxfront collective fit {as_flag('data', data)} --out=profile.json"
        raise InputError(f"{error} Add that flag to `{fit}`, and give profile.json here.") from None


def absolute_paths(data: str) -> str:
    """--data as it is stored. Several files stay as they are if their folder's name has a comma."""
    from jaxfront.cost._collectives._tables import listed_paths

    paths = [os.path.abspath(path) for path in listed_paths(data)]
    return data if len(paths) > 1 and any("," in path for path in paths) else ",".join(paths)


def points_of(profile: "Profile") -> list[Any]:
    return [(c.op, c.devices, c.devices_per_node, c.nbytes, c.seconds) for c in profile.curves]


def _check_fit(flags: FitFlags) -> str:
    if not flags.data:
        raise InputError("--data is missing. Give a file of timings, such as --data=all_reduce.log.")
    return flags.data


def fit_calculation(flags: FitFlags) -> Calculation:
    data, profile = _check_fit(flags), _open(flags, select=True)
    stored: dict[str, Any] = {"data": absolute_paths(data), "delimiter": storable_delimiter(flags.delimiter)}
    return Calculation(
        command="collective fit",
        options=dataclasses.replace(flags, **stored),
        source=data,
        sha256=lambda: sha256_of(points_of(profile)),
        run=lambda: _findings(profile),
        files=(_PROFILE,),
    )


def _fit(flags: FitFlags) -> Outcome:
    if flags.out is not None:
        _check_out(flags.out)
    return _report(fit_calculation(flags), flags.workdir, flags.out)


def _predict(flags: _PredictFlags) -> Outcome:
    if flags.op is None or flags.nbytes is None or flags.devices is None:
        missing = next(name for name in ("op", "nbytes", "devices") if getattr(flags, name) is None)
        raise InputError(f"--{missing} is missing. Ask as in --op=all_reduce --nbytes=64MiB --devices=8.")
    from jaxfront.cost._collectives._measurement import Group

    nbytes, network = _size("nbytes", flags.nbytes), network_of(flags)
    op, devices, per_node = Group.checked(flags.op, flags.devices, flags.devices_per_node)
    if flags.data:
        profile = _open(flags, select=False)
        answer = profile.predict(op, nbytes, devices=devices, devices_per_node=per_node, analytical=network)
        layouts = (c.devices_per_node for c in profile.curves if (c.op, c.devices) == (op, devices))
        per_node = per_node or next(layouts, None)
    elif network:
        answer = network.predict(op, nbytes, devices=devices, devices_per_node=per_node)
    else:
        raise InputError(
            "--data is missing. Give a profile or a file of timings or, for the analytical model, a link "
            "such as --intra_node_bandwidth=450 --intra_node_latency=1."
        )
    group = Group(op, devices, per_node or devices)
    band = (
        "" if answer.low is None else f"; band {format_seconds(answer.low)} to {format_seconds(answer.high)}"
    )
    return Outcome(
        {**dataclasses.asdict(answer), **group._asdict(), "nbytes": nbytes},
        [f"{group}, {format_nbytes(nbytes)}: {format_seconds(answer.seconds)} ({answer.source}{band})"],
    )


COMMANDS = (
    Command(
        "collective measure",
        (),
        "Time JAX's collectives on the devices at hand, and write a profile.",
        "jaxfront collective measure --out=profile.json --simulated_devices=4",
        _MeasureFlags,
        _measure,
        _check_measure,
    ),
    Command(
        "collective fit",
        (),
        "Fit a profile to timings of collectives, and give each curve's held-out error.",
        "jaxfront collective fit --data=all_reduce.log --op=all_reduce --out=profile.json",
        FitFlags,
        _fit,
        _check_fit,
    ),
    Command(
        "collective predict",
        (),
        "Give a collective's time at any payload, with its source and error band.",
        "jaxfront collective predict --data=profile.json --op=all_reduce --nbytes=64MiB --devices=8",
        _PredictFlags,
        _predict,
    ),
)
