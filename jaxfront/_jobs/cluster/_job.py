"""`jaxfront cluster`."""

import contextlib
import dataclasses
from typing import Any

from jaxfront._jobs.cluster._options import ClusterOptions
from jaxfront._run._command import Command, Outcome, OutputFlags
from jaxfront._run.launch._options import ProcessFlags
from jaxfront._run.options._flags import Role, option


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(OutputFlags, ProcessFlags, ClusterOptions):
    workdir: str = option(
        "runs/cluster", Role.INVOCATION, "The run's folder. The same command again resumes it."
    )


def _level(title: str, level: dict[str, Any], metric: str) -> list[str]:
    origin = "from the given centroids"
    if level["iterations"] is not None:
        origin = (
            f"{'converged' if level['converged'] else 'stopped'} after {level['iterations']:,} iterations"
        )
    return [
        f"{title:<9} {level['k']:,} clusters ({metric}), {origin}",
        f"          {level['smallest']:,} to {level['largest']:,} rows each, median {level['median']:,.0f}",
    ]


def _summary(results: dict[str, Any], workdir: str) -> list[str]:
    rows, levels = results["rows"], results["levels"]
    lines = [
        f"Data      {results['data']}: {rows:,} rows of {results['columns']:,} {results['dtype']} values"
    ]
    for number, level in enumerate(levels):
        title = f"Level {number}" if len(levels) > 1 else "Result"
        lines += _level(title, level, "residual" if number else results["metric"])
    if len(levels) > 1:
        lines.append(f"Codes     {levels[-1]['distinct_codes']:,} distinct, for {rows:,} rows")
    lines.append(f"Inertia   {results['inertia']:.7g}")
    if results["kernel"]:
        lines.append(
            f"Time      computing {results['compute_seconds']:.2f} s ({results['implementation']}, "
            f"{results['kernel']}), waiting {results['wait_seconds']:.2f} s; meanwhile reading "
            f"{results['read_seconds']:.2f} s, copying {results['copy_seconds']:.2f} s"
        )
    lines.append(f"Digest    {results['digest']}, of the centroids and labels")
    return [*lines, f"Workdir   {workdir}, with {', '.join(results['files'])}"]


def _run(flags: Flags) -> Outcome:
    flags = flags.checked()  # Before the slow imports.

    from jaxfront._jobs.cluster._cluster import cluster
    from jaxfront._jobs.cluster._input import open_input
    from jaxfront._run.launch._launch import start
    from jaxfront._run.workdir._workdir import Workdir

    launch = start(flags, flags.devices)
    with contextlib.ExitStack() as stack:
        with launch.processes.together():
            workdir = Workdir(flags.workdir, launch.processes)
            data = stack.enter_context(open_input(dataclasses.replace(flags, devices=launch.devices)))
        results = cluster(data, workdir, mesh=launch.mesh)
    return Outcome({**results, "workdir": flags.workdir}, _summary(results, flags.workdir))


COMMAND = Command(
    "cluster",
    (),
    "Cluster the rows of a file of any size with exact KMeans, or label them with given centroids.",
    "jaxfront cluster --workdir=runs/words --data=model.safetensors --select=wte.weight --k=1024",
    Flags,
    _run,
    Flags.checked,
)
