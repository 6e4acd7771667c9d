"""The main job: train, evaluate, cluster, measure and fingerprint, in a workdir that resumes."""

import dataclasses
import shutil
from typing import Any, cast

import numpy as np

from jaxfront import determinism, embedding
from jaxfront._core._dispatch import choose, default_device
from jaxfront._io.store._csv_output import write_csv
from jaxfront._jobs.train._clusters import example_clusters, fit_items, item_rows
from jaxfront._jobs.train._options import TrainOptions
from jaxfront._jobs.train._profile import write_trace
from jaxfront._jobs.train._ranking import evaluate
from jaxfront._jobs.train._trainer import Trainer
from jaxfront._jobs.train.input._data import TrainInput
from jaxfront._run._progress import say
from jaxfront._run.launch._launch import ALONE, Launch
from jaxfront._run.workdir._resuming import MACHINE, last_change
from jaxfront._run.workdir._workdir import Workdir
from jaxfront.cost._mfu._measure import device_bandwidth, device_peak
from jaxfront.determinism._hash._digest import digest_rows, hex_digest
from jaxfront.determinism._log._environment import describe_environment
from jaxfront.embedding._cache._op import CACHE
from jaxfront.kmeans._engines._op import ASSIGNMENT

Results = dict[str, Any]
_CACHE_FLAGS = ("cache_rows", "policy")
_ROOF = ("peak_flops", "peak_source", "memory_bytes_per_second", "memory_source")


def table_digest(table: embedding.Table, launch: Launch = ALONE) -> np.ndarray:
    """Covers every key, row, optimizer state, frequency and version, whichever tier and shard holds them."""
    with launch.processes.together():
        own = digest_rows({name: each[name] for name in each.dtype.names or ()} for each in table._entries())
    return launch.processes.total(own)[0]


def train(
    options: TrainOptions,
    data: TrainInput,
    workdir: Workdir,
    launch: Launch = ALONE,
    *,
    profile: bool = False,
    earlier: Results | None = None,
) -> Results:
    """Runs or resumes the job, and returns its results. Every process has all the data.

    `earlier` is the results of a run in this very environment, whose peak and bandwidth need no measuring.
    """
    pairs = data.pairs
    with launch.processes.together():
        for op in (CACHE, ASSIGNMENT):  # Before any work is done.
            choose(op, options.implementation)
        options = options.settled(
            users=pairs.user_total, items=pairs.item_total, train_pairs=pairs.train_total
        )
        options = dataclasses.replace(options, devices=launch.devices)
    launch.processes.agree({"--profile": profile})
    input = {"source": data.source, "sha256": data.sha256}
    with workdir.claim("train", options, input, [workdir.clusters]):
        workdir.on_first(lambda: shutil.rmtree(workdir.trace_scratch, ignore_errors=True))  # A killed run's
        results = workdir.stored_results()
        if results and results["steps"] == options.steps and workdir.on_first(workdir.clusters.exists):
            say(f"The run in {workdir.path} is finished. These are its stored results.")
            if any(workdir.description()["flags"][name] != getattr(options, name) for name in _CACHE_FLAGS):
                say("They are of the cache that they name. To measure this one, give another --workdir.")
            results = {"devices": 1, "processes": 1} | results  # Older results do not say.
        else:
            results = _run(options, data, input, workdir, launch)
            results |= _against_the_roof(results, options, workdir, earlier or {})
            workdir.write_results(results)
        return results | ({"profile": write_trace(options, pairs, workdir, launch)} if profile else {})


def _run(
    options: TrainOptions, data: TrainInput, input: dict[str, str], workdir: Workdir, launch: Launch
) -> Results:
    """The options are settled."""
    pairs, steps, environment = data.pairs, cast(int, options.steps), describe_environment()
    trainer = Trainer(options, pairs, workdir.checkpoint, launch)
    first = trainer.table.step
    workdir.begin("train", options, input, environment, step=first)
    since = workdir.on_first(lambda: _rates_since(workdir))
    if since["hit_rate_from_step"] == first:
        trainer.totals.hits = trainer.totals.misses = 0
    if since["speed_from_step"] == first:
        trainer.totals.timed_steps, trainer.totals.timed_seconds = 0, 0.0
    with workdir.recorder(resume_at=first) as log:
        with workdir.lines(workdir.metrics, resume_at=first) as metrics:
            trainer.train(log, metrics)
        digest = table_digest(trainer.table, launch)
        log.record(steps, {"table": digest})
        log.record(steps, {"dense": determinism.digest(trainer.dense)})
        qualities = evaluate(trainer.table, trainer.model, trainer.dense.variables, pairs, launch)
        speed = trainer.speed()

        say(f"Clustering {pairs.item_total:,} items")
        with item_rows(trainer.table, pairs.item_total, options.chunk_rows, workdir) as rows:
            del trainer  # KMeans takes over the table's memory.
            fit = fit_items(rows, options, workdir.seeding_version, launch)
        log.record(steps, {"centroids": fit.centroids, "labels": fit.labels})
        workdir.on_first(
            lambda: write_csv(workdir.clusters, {"item": data.item_names, "cluster": fit.labels})
        )
    model, popularity = qualities or ((None, None), (None, None))
    return {
        "data": data.source,
        "rows": data.rows,
        "pairs": len(pairs.items),
        "users": pairs.user_total,
        "items": pairs.item_total,
        "ids": pairs.user_total + pairs.item_total,
        "steps": steps,
        "epochs": steps * options.batch_size / pairs.train_total,
        "held_out_pairs": len(pairs.held_out),
        **dict(
            zip(("auc", "recall", "popularity_auc", "popularity_recall"), (*model, *popularity), strict=True)
        ),
        "clusters": options.clusters,
        "inertia": float(fit.inertia),
        "iterations": fit.iterations,
        "converged": fit.converged,
        "example_clusters": example_clusters(fit.labels, pairs.item_counts, data.item_names),
        "table_digest": hex_digest(digest),
        **speed,
        **since,
    }


def _rates_since(workdir: Workdir) -> dict[str, int]:
    """A rate is reported with the last cache and machine, so it leaves out the steps that had others."""
    description = workdir.description()
    return {
        "hit_rate_from_step": last_change(description, _CACHE_FLAGS),
        "speed_from_step": last_change(description, (*_CACHE_FLAGS, "host_rows", *MACHINE)),
    }


def _against_the_roof(speed: Results, options: TrainOptions, workdir: Workdir, earlier: Results) -> Results:
    device, devices, rate = default_device(), options.devices or 1, speed["samples_per_second"]

    def roof() -> Results:
        if earlier.keys() >= set(_ROOF):
            return {name: earlier[name] for name in _ROOF}
        peak, memory = device_peak(device, "float32"), device_bandwidth(device)
        return dict(
            zip(_ROOF, (peak.flops, peak.source, memory.bytes_per_second, memory.source), strict=True)
        )

    # One process measures them, since those of one machine would slow each other down.
    limits = workdir.on_first(roof)
    return {
        "device": device.device_kind,
        "devices": devices,
        "processes": workdir.processes.count,
        **limits,
        "mfu": rate
        and rate / options.batch_size * speed["flops_per_step"] / (devices * limits["peak_flops"]),
    }
