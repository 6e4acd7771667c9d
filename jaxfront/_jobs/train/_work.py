"""The stages of `train`: train, evaluate, cluster the items, and measure against the device's limits."""

import dataclasses
from typing import NamedTuple, cast

import numpy as np
import optax

from jaxfront import cost, determinism, embedding, kmeans
from jaxfront._core._dispatch import default_device
from jaxfront._io.store._csv_output import write_csv
from jaxfront._jobs.train._files import CLUSTERS
from jaxfront._jobs.train._options import CACHE_FLAGS, DiskTier, TrainFlags
from jaxfront._jobs.train._trainer import Trainer
from jaxfront._jobs.train.analysis._clusters import example_clusters, fit_items, item_rows
from jaxfront._jobs.train.analysis._profile import prepare_trace
from jaxfront._jobs.train.analysis._ranking import Quality, evaluate
from jaxfront._jobs.train.analysis._scaling import Scaling, scaling_of
from jaxfront._jobs.train.input._data import TrainInput, read_data
from jaxfront._run._job import Input
from jaxfront._run._outcome import Results
from jaxfront._run._progress import say
from jaxfront._run._runner import Run
from jaxfront._run.launch._launch import ALONE, Launch
from jaxfront._run.workdir._resuming import MACHINE, last_change
from jaxfront._run.workdir._workdir import Workdir


class Prepared(NamedTuple):
    """Every process has all the data. There is a `scaling` if a prediction is asked for."""

    input: TrainInput
    scaling: Scaling | None


TrainRun = Run[TrainFlags, Prepared]


def prepare(options: TrainFlags) -> Input[TrainFlags, Prepared]:
    """Reads the data, and refuses what would otherwise fail only after the training."""
    scaling = scaling_of(options)
    data = read_data(options)
    embedding.choose_implementation(options.implementation)
    kmeans.choose_implementation(options.implementation)
    pairs = data.pairs
    options = options.settled(users=pairs.user_total, items=pairs.item_total, train_pairs=pairs.train_total)
    remedy = Input.remedy if options.data else "Use the Python that made the run."
    return Input(options, Prepared(data, scaling), data.source, lambda: data.sha256, remedy)


def train(run: TrainRun) -> Results:
    """Runs or resumes the job."""
    options = run.options
    data = run.data.input
    launch = run.launch
    workdir = run.workdir
    pairs = data.pairs
    steps = cast(int, options.steps)
    prepare_trace(options, workdir)
    trainer = Trainer(options, pairs, workdir.checkpoint, launch)
    with run.steps(trainer.table.step) as log:
        since = _restart_changed_rates(trainer, workdir)
        trainer.train(log.fingerprints, log.metrics)
        digest = table_digest(trainer.table, launch)
        log.fingerprints.record(steps, {"table": digest})
        log.fingerprints.record(steps, {"dense": determinism.digest(trainer.dense)})
        qualities = evaluate(trainer.table, trainer.model, trainer.dense.variables, pairs, launch)
        speed = trainer.speed()

        say(f"Clustering {pairs.item_total:,} items")
        with item_rows(trainer.table, pairs.item_total, options.chunk_rows, workdir) as rows:
            del trainer  # KMeans takes over the table's memory.
            fit = fit_items(rows, options, launch)
        log.fingerprints.record(steps, {"centroids": fit.centroids, "labels": fit.labels})
        path = run.output(CLUSTERS)
        workdir.on_first(lambda: write_csv(path, {"item": data.item_names, "cluster": fit.labels}))
    return {
        **_data_results(data, steps, options.batch_size),
        **_quality_results(qualities),
        "clusters": options.clusters,
        "inertia": float(fit.inertia),
        "iterations": fit.iterations,
        "converged": fit.converged,
        "example_clusters": example_clusters(fit.labels, pairs.item_counts, data.item_names),
        "table_digest": determinism.hex_digest(digest),
        **speed,
        **since,
        **_device_results(run, speed),
    }


def table_digest(table: embedding.Table, launch: Launch = ALONE) -> np.ndarray:
    """Covers every key, row, optimizer state, frequency and version, whichever tier and shard holds them."""
    with launch.processes.together():
        blocks = ({name: block[name] for name in block.dtype.names or ()} for block in table.scan())
        own = determinism.digest_rows(blocks)
    return launch.processes.total(own)[0]


def checkpoint_digest(workdir: Workdir, launch: Launch, disk_tier: DiskTier) -> str:
    """The `table_digest` of the table that a workdir holds."""
    table = embedding.Table.restore(
        workdir.checkpoint, cache_rows=1, optimizer=optax.adagrad(0.0), mesh=launch.mesh, **disk_tier
    )
    return determinism.hex_digest(table_digest(table, launch))


def _restart_changed_rates(trainer: Trainer, workdir: Workdir) -> dict[str, int]:
    """A rate is reported with the last cache and machine, so it leaves out the steps that had others.

    Returns the step from which each rate counts.
    """
    description = workdir.on_first(workdir.description)
    hit_rate_from = last_change(description, CACHE_FLAGS)
    speed_from = last_change(description, (*CACHE_FLAGS, "host_rows", *MACHINE))
    totals = trainer.totals
    if hit_rate_from == trainer.table.step:
        totals.hits = totals.misses = 0
    if speed_from == trainer.table.step:
        totals.timed_steps = 0
        totals.timed_seconds = 0.0
    return {"hit_rate_from_step": hit_rate_from, "speed_from_step": speed_from}


def _data_results(data: TrainInput, steps: int, batch_size: int) -> Results:
    pairs = data.pairs
    return {
        "data": data.source,
        "rows": data.rows,
        "pairs": len(pairs.items),
        "users": pairs.user_total,
        "items": pairs.item_total,
        "ids": pairs.user_total + pairs.item_total,
        "steps": steps,
        "epochs": steps * batch_size / pairs.train_total,
        "held_out_pairs": len(pairs.held_out),
    }


def _quality_results(qualities: tuple[Quality, Quality] | None) -> Results:
    model, popularity = qualities or (None, None)
    return {
        "auc": model and model.auc,
        "recall": model and model.recall,
        "popularity_auc": popularity and popularity.auc,
        "popularity_recall": popularity and popularity.recall,
    }


def _device_results(run: TrainRun, speed: Results) -> Results:
    devices = run.options.devices or 1
    rate = speed["samples_per_second"]
    # One process measures them, since those of one machine would slow each other down.
    limits = run.workdir.on_first(lambda: _roofline(run.original))
    peak_flops = devices * limits["peak_flops"]
    return {
        "device": default_device().device_kind,
        "devices": devices,
        "processes": run.launch.processes.count,
        **limits,
        "mfu": rate and rate / run.options.batch_size * speed["flops_per_step"] / peak_flops,
    }


def _roofline(original: Workdir | None) -> Results:
    """The device's peak and bandwidth. A rerun in its run's very environment need not measure them again."""
    names = [field.name for field in dataclasses.fields(cost.Roofline)]
    if original and original.description()["environment"] == determinism.describe_environment():
        earlier = Workdir(original.path).finished_results()  # Read by this process alone
        if earlier.keys() >= set(names):
            return {name: earlier[name] for name in names}
    return dataclasses.asdict(cost.device_roofline(default_device(), "float32"))
