"""`jaxfront train`."""

import dataclasses
from typing import Any

from jaxfront.cli._command import Command, Outcome, OutputFlags
from jaxfront.runs._flags import Role, option
from jaxfront.runs._options import TrainOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(OutputFlags, TrainOptions):
    workdir: str = option(
        "runs/train", Role.INVOCATION, "The run's folder. The same command again resumes it."
    )


def _quality(results: dict[str, Any]) -> list[str]:
    if results["auc"] is None:
        return ["Quality   not measured: no pair could be held out and ranked"]
    return [
        f"Quality   on {results['held_out_pairs']:,} held-out pairs, after {results['steps']:,} steps "
        f"({results['epochs']:.1f} passes)",
        f"          AUC        {results['auc']:.3f}   popularity {results['popularity_auc']:.3f}",
        f"          recall@20  {results['recall']:.3f}   popularity {results['popularity_recall']:.3f}",
    ]


def _speed(results: dict[str, Any]) -> list[str]:
    if results["mfu"] is None:
        return ["Speed     not measured: the only step was the one that compiles"]
    is_measured = results["peak_source"] == "measured"
    return [
        f"Speed     {results['samples_per_second']:,.0f} samples/s, without compiling and checkpoints",
        f"          MFU {100 * results['mfu']:.3g}% of {results['peak_flops'] / 1e9:,.0f} float32 GFLOP/s, "
        + (
            f"a measured peak ({results['device']} has no published one)"
            if is_measured
            else f"the published peak of {results['device']}"
        ),
    ]


def _shown(name: str) -> str:
    """Keeps a name's control characters away from the terminal, and its spaces from reading as two names."""
    name = name if len(name) <= 40 else name[:37] + "..."
    return name if name.isprintable() and " " not in name else repr(name)


def _summary(results: dict[str, Any], workdir: str) -> str:
    repeats = results["rows"] - results["pairs"]
    lines = [
        f"Data      {results['data']}",
        f"          {results['pairs']:,} pairs of {results['users']:,} users and {results['items']:,} items"
        + (f", after merging {repeats:,} repeats" if repeats else ""),
        *_quality(results),
        f"Table     {results['ids']:,} ids over {results['cache_rows']:,} cache rows "
        f"({results['implementation']}, {results['policy']}), hit rate {results['hit_rate']:.3f}",
        *_speed(results),
        f"Clusters  {results['clusters']:,} by cosine, {'converged' if results['converged'] else 'stopped'} "
        f"after {results['iterations']} iterations; some of them:",
        *(
            f"          {cluster['cluster']:>3} ({cluster['size']:,} items)  "
            + " ".join(map(_shown, cluster["items"]))
            for cluster in results["example_clusters"]
        ),
        f"Digest    {results['table_digest']}, of the whole table",
        f"Workdir   {workdir}, with every item's cluster in clusters.csv",
    ]
    return "\n".join(lines)


def _run(flags: Flags) -> Outcome:
    from jaxfront.runs._train import read_data, train
    from jaxfront.runs._workdir import Workdir

    workdir = Workdir(flags.workdir)
    results = train(flags, read_data(flags), workdir)
    return Outcome({**results, "workdir": flags.workdir}, _summary(results, flags.workdir))


COMMAND = Command(
    "train",
    (),
    "Train a recommender on a tiered table, cluster its items, and fingerprint every step.",
    "jaxfront train --workdir=runs/films --data=ratings.csv --user_column=userId --item_column=movieId",
    Flags,
    _run,
)
