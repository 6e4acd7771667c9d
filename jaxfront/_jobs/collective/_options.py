"""The options of `jaxfront collective measure`, `fit` and `predict`."""

import dataclasses
import re

from jaxfront._core._errors import InputError
from jaxfront._jobs.collective._files import DEFAULT_OUT, PROFILE
from jaxfront._run.options._collectives import AsWrittenFlags, NetworkFlags
from jaxfront._run.options._flags import Role, option
from jaxfront._run.options._shared import WorkdirFlags

_OPS = "all_reduce, all_gather, reduce_scatter, all_to_all, broadcast, reduce or send_recv"


@dataclasses.dataclass(frozen=True, kw_only=True)
class MeasureOptions(WorkdirFlags):
    out: str | None = option(
        None, Role.INVOCATION, f"The profile to write. Default: {DEFAULT_OUT}, or {PROFILE} in --workdir."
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
class DataOptions(AsWrittenFlags):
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
class FitOptions(WorkdirFlags, DataOptions):
    out: str | None = option(None, Role.INVOCATION, "Write the profile, with its points, to this file.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PredictOptions(NetworkFlags, DataOptions):
    nbytes: str | None = option(None, Role.RESULT, "The full buffer, such as 4194304, 4MiB or 1.5GB.")


def parse_nbytes(flag: str, text: str) -> int:
    """KB is 1,000 bytes. KiB is 1,024, and so is a bare K, as in nccl-tests."""
    if found := re.fullmatch(
        r"(\d+(?:_\d+)*(?:\.\d+)?(?:e\+?\d\d?)?) ?(?:([kmgt])(i?b)?|b?)", text.strip().lower()
    ):
        power = " kmgt".index(found[2] or " ")
        nbytes = float(found[1]) * (1000 if found[3] == "b" else 1024) ** power
        if nbytes < 2**63 and (power or nbytes.is_integer()):
            return round(nbytes)
    raise InputError(f"--{flag}={text!r} is not a size. Give whole bytes, such as 4194304, 4MiB or 1.5GB.")


def group_sizes(text: str | None, available: int) -> list[int]:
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
