"""`jaxfront train`."""

import dataclasses
import re
from typing import TYPE_CHECKING, Any

from jaxfront._core._errors import InputError
from jaxfront._jobs.cost._collective import profile_without_flags
from jaxfront._jobs.cost._network import NetworkFlags, network_of
from jaxfront._jobs.train._options import TrainOptions
from jaxfront._run._command import Command, Outcome
from jaxfront._run.launch._options import ProcessFlags
from jaxfront._run.options._flags import Role, option
from jaxfront.cli._figures import own_figures

if TYPE_CHECKING:
    from jaxfront._jobs.train._scaling import Scaling


@dataclasses.dataclass(frozen=True, kw_only=True)
class _PredictionFlags(NetworkFlags):
    collectives: str | None = option(
        None,
        Role.INVOCATION,
        "A profile or a table of measured collectives, with which to predict the step on larger meshes.",
    )
    predict_devices: str | None = option(
        None,
        Role.INVOCATION,
        "Their sizes, joined by commas. Default: the measured groups and, given links, six doublings.",
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(_PredictionFlags, ProcessFlags, TrainOptions):
    workdir: str = option(
        "runs/train", Role.INVOCATION, "The run's folder. The same command again resumes it."
    )
    profile: bool = option(
        False,
        Role.INVOCATION,
        "Write a trace for Perfetto in the workdir, of some further steps that are not kept. A finished run "
        "is not repeated.",
    )
    figures: bool = option(True, Role.INVOCATION, "Draw the finished run's figures into its workdir.")


def _quality(results: dict[str, Any]) -> list[str]:
    if results["auc"] is None:
        return ["Quality   not measured: no pair could be held out and ranked"]
    return [
        f"Quality   on {results['held_out_pairs']:,} held-out pairs, after {results['steps']:,} steps "
        f"({results['epochs']:.1f} passes)",
        f"          AUC        {results['auc']:.3f}   popularity {results['popularity_auc']:.3f}",
        f"          recall@20  {results['recall']:.3f}   popularity {results['popularity_recall']:.3f}",
    ]


def _since(step: int | None, what: str) -> str:
    return f", from step {step:,}, where {what} changed" if step else ""


def _hit_rate(results: dict[str, Any]) -> str:
    if results["hit_rate"] is None:
        return "hit rate not measured: no step has run on this cache"
    return f"hit rate {results['hit_rate']:.3f}" + _since(results.get("hit_rate_from_step"), "the cache")


def _speed(results: dict[str, Any]) -> list[str]:
    if results["mfu"] is None:
        return ["Speed     not measured: no step was timed, since the first compiles"]
    is_measured, devices = results["peak_source"] == "measured", results["devices"]
    times = f"{devices} x " if devices > 1 else ""
    return [
        f"Speed     {results['samples_per_second']:,.0f} samples/s, without compiling and checkpoints"
        + _since(results.get("speed_from_step"), "the machine or the cache"),
        f"          MFU {100 * results['mfu']:.3g}% of {times}{results['peak_flops'] / 1e9:,.0f} float32 "
        + "GFLOP/s, "
        + (
            f"a measured peak ({results['device']} has no published one)"
            if is_measured
            else f"the published peak of {results['device']}"
        ),
    ]


def _devices(results: dict[str, Any]) -> list[str]:
    if results["devices"] == 1:
        return []
    line = f"Devices   {results['devices']} of kind {results['device']}"
    if results["processes"] > 1:
        line += f", in {results['processes']} processes"
    return [
        line
        + ("; those of one machine share its cores, so MFU reads low" if results["device"] == "cpu" else "")
    ]


def _prediction(results: dict[str, Any]) -> list[str]:
    if "prediction" not in results:
        return []
    if (prediction := results["prediction"]) is None:
        return ["Predicted nothing, since no step was timed"]
    return [
        f"Predicted not run: from the measured {1e3 * prediction['measured_step_seconds']:.3g} ms a step, "
        "with as many pairs on each device",
        "          devices  ms a step  in collectives   samples/s  source of the collectives",
        *(
            f"          {mesh['devices']:>7,}  {1e3 * mesh['step_seconds']:>9.3f}  "
            f"{1e3 * mesh['collective_seconds']:>14.3f}  {mesh['samples_per_second']:>10,.0f}  "
            + ", ".join(mesh["sources"])
            for mesh in prediction["meshes"]
        ),
        *(f"          profile: {origin}" for origin in prediction["origins"]),
    ]


def _profile(results: dict[str, Any]) -> list[str]:
    if (profile := results.get("profile")) is None:
        return []
    return [
        f"Profile   {profile['trace']}, of {profile['steps']} further steps that were not kept",
        '          To see it, choose "Open trace file" at https://ui.perfetto.dev',
    ]


def _shown(name: str) -> str:
    """Keeps a name's control characters away from the terminal, and its spaces from reading as two names."""
    name = name if len(name) <= 40 else name[:37] + "..."
    return name if name.isprintable() and " " not in name else repr(name)


def _summary(results: dict[str, Any], workdir: str) -> list[str]:
    repeats = results["rows"] - results["pairs"]
    lines = [
        f"Data      {results['data']}",
        f"          {results['pairs']:,} pairs of {results['users']:,} users and {results['items']:,} items"
        + (f", after merging {repeats:,} repeats" if repeats else ""),
        *_quality(results),
        f"Table     {results['ids']:,} ids over {results['cache_rows']:,} cache rows "
        f"({results['implementation']}, {results['policy']}), {_hit_rate(results)}",
        *_devices(results),
        *_speed(results),
        *_prediction(results),
        *_profile(results),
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
    return lines


def _scaling(flags: Flags, devices: int) -> "Scaling | None":
    network, sizes = network_of(flags), flags.predict_devices
    if flags.collectives is None:
        if network or sizes is not None:
            raise InputError("--predict_devices and the links are for a prediction. Give --collectives too.")
        return None
    if not flags.collectives:
        raise InputError("--collectives is empty. Give a profile, or leave the flag out.")
    if sizes is not None and not re.fullmatch(r"( *[0-9]{1,7} *(,(?!\Z)|\Z))+", sizes):
        raise InputError(
            f"--predict_devices is {sizes!r}. Give whole numbers joined by commas, such as 16,64."
        )

    from jaxfront._jobs.train._scaling import Scaling

    asked = [int(size) for size in sizes.split(",")] if sizes else []
    return Scaling(flags, devices, profile_without_flags(flags.collectives), network, asked)


def _run(flags: Flags) -> Outcome:
    from jaxfront._jobs.train._train import train
    from jaxfront._jobs.train.input._data import read_data
    from jaxfront._run.launch._launch import start
    from jaxfront._run.workdir._workdir import Workdir

    launch = start(flags, flags.devices)
    with launch.processes.together():
        workdir, scaling = Workdir(flags.workdir, launch.processes), _scaling(flags, launch.devices or 1)
        data = read_data(flags)
    results = train(flags, data, workdir, launch, profile=flags.profile)
    if scaling:
        rate = results["samples_per_second"]
        results["prediction"] = rate and scaling.predict(flags.batch_size / rate)
    drawn, status = own_figures(flags.workdir) if flags.figures and launch.processes.index == 0 else ([], 0)
    summary = [*_summary(results, flags.workdir), *drawn]
    return Outcome({**results, "workdir": flags.workdir}, summary, status)


COMMAND = Command(
    "train",
    (),
    "Train a recommender on a tiered table, cluster its items, and fingerprint every step.",
    "jaxfront train --workdir=runs/films --data=ratings.csv --user_column=userId --item_column=movieId",
    Flags,
    _run,
)
