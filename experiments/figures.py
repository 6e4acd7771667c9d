"""Runs every experiment's flagfile at a small size, and draws the figures. `make figures` calls it.

    python -m experiments.figures [--data=FOLDER] [--only=hit_rate,planned_mfu]

Run again, it does only what is missing. An experiment whose files or model are absent is skipped, with a line
on how to get them. That is a failure only if --only names it.
"""

import contextlib
import dataclasses
import os
import platform
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from experiments.kmeans_data import groups
from jaxfront._core._errors import InputError
from jaxfront._io.store._atomic import atomic_write
from jaxfront._jobs.generate._options import DEFAULT_MODEL
from jaxfront._jobs.generate.model._pretrained import Pretrained, llm_package
from jaxfront._jobs.train.input._stdlib import stdlib_interactions
from jaxfront._run._outcome import BAD_INPUT, Outcome
from jaxfront._run._progress import say
from jaxfront._run.options._flags import Role, option
from jaxfront._run.options._shared import OutputFlags
from jaxfront.cli._command import Command
from jaxfront.cli._figures import Flags as FigureFlags
from jaxfront.cli._main import COMMANDS, run_alone

_HERE = Path(__file__).parent
_TRACES = ("traces/web12.trace.xz", "traces/scarab-recs.trace.xz")
_H100_TABLE = "collectives/aiconfigurator/h100_sxm/2.29.2/nccl_perf.parquet"
_GRACE_SECONDS = 10  # For a sweep, which Ctrl-C reaches too, to write its table.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(OutputFlags):
    workdir: str = option("runs/experiments", Role.INVOCATION, "The folder of the experiments' workdirs.")
    out: str = option("runs/figures", Role.INVOCATION, "The folder to draw into.")
    data: str = option("data", Role.INVOCATION, "The folder of public traces and timings, if you have them.")
    only: str | None = option(None, Role.INVOCATION, "Run only these flagfiles, by name. Default: all.")


class Experiment(NamedTuple):
    """`small` gives the flags that override the flagfile's, or raises `InputError` for what is absent.

    Without a `command` to sweep, it is the script of its name. A `variant` names the folder of a run on other
    data than the flagfile's.
    """

    name: str
    command: str | None
    small: Callable[[], list[str]]
    variant: str = ""

    @property
    def folder(self) -> str:
        return "_".join(filter(None, [self.name, self.variant]))

    def arguments(self, overrides: list[str]) -> list[str]:
        """What follows `python`."""
        program = f"jaxfront sweep {self.command}" if self.command else f"experiments.{self.name}"
        return ["-m", *program.split(), f"--flagfile={_HERE / self.name}.flags", *overrides]


def _saved(path: Path, write: Callable[[BinaryIO], object]) -> Path:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            write(file)
    return path


def _public(data: Path, name: str) -> Path:
    if not (path := data / name).is_file():
        repository = "ben-manes/caffeine" if name in _TRACES else "ai-dynamo/aiconfigurator"
        raise InputError(
            f"{path} is absent. Get it from github.com/{repository}, as docs/experiments.md says."
        )
    return path


def _with_model(*overrides: str) -> list[str]:
    for package in ("jinja2", "safetensors", "tokenizers"):
        llm_package(package)
    Pretrained(DEFAULT_MODEL).weight_files()
    return list(overrides)


def experiments(data: Path, inputs: Path) -> Iterator[Experiment]:
    """`data` may hold the public files. The `inputs` that every machine can make are written when needed."""

    def identifiers() -> list[str]:
        path = inputs / f"python-{platform.python_version()}-identifiers"
        _saved(path, lambda file: file.write(stdlib_interactions().items.astype(">i4").tobytes()))
        return [
            f"--trace={path}",
            "--dtype=int32",
            "--byte_order=big",
            "--cache_rows=128,256,512,1024,2048,4096,8192",
        ]

    def vectors() -> list[str]:
        # Converting from float16 gives reading some weight, also from the page cache.
        path = inputs / "generated.npy"
        _saved(path, lambda file: np.save(file, groups(1 << 18, 128, 128, 0.3).astype(np.float16)))
        return [f"--data={path}", "--k=128", "--memory_mib=48"]

    def plans() -> list[str]:
        return [
            f"--function={_HERE / 'plan_model.py'}:train_step",
            f"--data={data / _H100_TABLE if has_table else ''}",
            *(f"--mesh=data={size // model},model={model}" for model in (1, 8) for size in (16, 64, 512)),
        ]

    has_table = (data / _H100_TABLE).is_file()
    yield Experiment("hit_rate", "replay", lambda: [f"--trace={_public(data, name)}" for name in _TRACES])
    yield Experiment("hit_rate", "replay", identifiers, "stdlib")
    yield Experiment("kmeans_overlap", "cluster", vectors)
    yield Experiment(
        "kmeans_speed",
        None,
        lambda: ["--data=gaussian,narrow", "--max_rows=50000", "--ours=cpu", "--repeats=2"],
    )
    yield Experiment(
        "collectives_measured",
        "collective measure",
        lambda: ["--simulated_devices=4", "--op=all_reduce,all_gather", "--nbytes=4MiB"],
    )
    yield Experiment(
        "collectives_published", "collective fit", lambda: [f"--data={_public(data, _H100_TABLE)}"]
    )
    yield Experiment("training", "train", lambda: ["--steps=1500", "--nofigures"])
    yield Experiment("planned_mfu", "plan", plans, "" if has_table else "analytical")
    yield Experiment(
        "divergence", "generate", lambda: _with_model("--max_tokens=64", "--batch_size=8", "--batch_size=4")
    )


def _chosen(every: list[Experiment], only: str | None) -> list[Experiment]:
    known = list(dict.fromkeys(one.name for one in every))
    names = known if only is None else [name.strip() for name in only.split(",")]
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"--only names {unknown[0]!r}. Give some of {', '.join(known)}.")
    return [one for one in every if one.name in names]


def _exit_status(arguments: list[str]) -> int:
    with subprocess.Popen([sys.executable, *arguments], stdout=sys.stderr) as child:
        try:
            return child.wait()
        except KeyboardInterrupt:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_GRACE_SECONDS)
            child.terminate()
            raise


def _run(flags: Flags) -> Outcome:
    every = list(experiments(Path(flags.data), Path(flags.workdir, "inputs")))
    notes, status = {}, 0
    for experiment in _chosen(every, flags.only):
        say("")
        say(f"== {experiment.folder}")
        try:
            arguments = experiment.arguments(experiment.small())
        except InputError as error:
            notes[experiment.folder] = f"skipped: {error}"
            say(notes[experiment.folder])
            if flags.only is not None:  # It was asked for by name.
                status = status or BAD_INPUT
            continue
        began, workdir = time.monotonic(), os.path.join(flags.workdir, experiment.folder)
        ended = _exit_status([*arguments, f"--workdir={workdir}"])
        notes[experiment.folder] = "FAILED; see above" if ended else f"{time.monotonic() - began:.0f} s"
        status = status or abs(ended)
    folders = [Path(flags.workdir, experiment.folder) for experiment in every]
    lines = ["", *(f"{name:<23}{note}" for name, note in notes.items())]
    drawn = None
    if begun := [str(folder) for folder in folders if any(folder.rglob("environment.json"))]:
        drawn = COMMANDS["figures"].run(FigureFlags(out=flags.out, partial=True), *begun)
        status = status or drawn.status or (BAD_INPUT if drawn.results["faults"] else 0)
        lines += ["", *drawn.summary]
    return Outcome({"experiments": notes, "figures": drawn and drawn.results}, lines, status)


COMMAND = Command(
    "figures",
    (),
    "Run every experiment at a small size, and draw the figures.",
    "python -m experiments.figures --data=data --only=hit_rate,planned_mfu",
    Flags,
    _run,
)

if __name__ == "__main__":
    sys.exit(run_alone(COMMAND, "python -m experiments.figures"))
