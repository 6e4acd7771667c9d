"""The results of `train`, as a person reads them."""

from jaxfront._jobs.train._files import CLUSTERS
from jaxfront._run._outcome import Results


def _quality(results: Results) -> list[str]:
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


def _hit_rate(results: Results) -> str:
    if results["hit_rate"] is None:
        return "hit rate not measured: no step has run on this cache"
    return f"hit rate {results['hit_rate']:.3f}" + _since(results.get("hit_rate_from_step"), "the cache")


def _speed(results: Results) -> list[str]:
    if results["mfu"] is None:
        return ["Speed     not measured: no step was timed, since the first compiles"]
    is_measured = results["peak_source"] == "measured"
    devices = results["devices"]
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


def _devices(results: Results) -> list[str]:
    if results["devices"] == 1:
        return []
    line = f"Devices   {results['devices']} of kind {results['device']}"
    if results["processes"] > 1:
        line += f", in {results['processes']} processes"
    return [
        line
        + ("; those of one machine share its cores, so MFU reads low" if results["device"] == "cpu" else "")
    ]


def _prediction(results: Results) -> list[str]:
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


def _profile(results: Results) -> list[str]:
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


def summary(results: Results, workdir: str) -> list[str]:
    repeats = results["rows"] - results["pairs"]
    return [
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
        f"Workdir   {workdir}, with every item's cluster in {CLUSTERS}",
    ]
