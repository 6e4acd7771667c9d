"""The main job: train, evaluate, cluster, measure and fingerprint, in a workdir that resumes."""

import dataclasses
from typing import Any, cast

import numpy as np

from jaxfront import determinism, embedding
from jaxfront._dispatch import choose, default_device
from jaxfront.cost._measure import Bandwidth, Peak, device_bandwidth, device_peak
from jaxfront.determinism._digest import digest_rows, hex_digest
from jaxfront.determinism._environment import describe_environment
from jaxfront.embedding._op import CACHE
from jaxfront.io._csv_output import write_csv
from jaxfront.io._interactions import Interactions, read_interactions
from jaxfront.io._stdlib import stdlib_interactions
from jaxfront.kmeans._op import ASSIGNMENT
from jaxfront.runs import _train_clusters
from jaxfront.runs._launch import ALONE, Launch
from jaxfront.runs._pairs import Pairs
from jaxfront.runs._progress import say
from jaxfront.runs._ranking import evaluate
from jaxfront.runs._train_options import TrainOptions
from jaxfront.runs._trainer import Trainer
from jaxfront.runs._workdir import Workdir


def read_data(options: TrainOptions) -> Interactions:
    if options.data is None:
        say("Reading the standard library")
        return stdlib_interactions()
    data = read_interactions(
        options.data,
        user_column=options.user_column,
        item_column=options.item_column,
        delimiter=options.delimiter,
        encoding=options.encoding,
        header=options.header,
    )
    for note in data.notes:
        say(note)
    return data


def table_digest(table: embedding.Table, launch: Launch = ALONE) -> np.ndarray:
    """Covers every key, row, optimizer state, frequency and version, whichever tier and shard holds them."""
    with launch.processes.together():
        own = digest_rows({name: each[name] for name in each.dtype.names or ()} for each in table._entries())
    return np.sum([part for (part,) in launch.processes.gather(own)], axis=0, dtype=np.uint32)


def train(
    options: TrainOptions, data: Interactions, workdir: Workdir, launch: Launch = ALONE
) -> dict[str, Any]:
    """Runs or resumes the job, and returns its results. Every process has all the data."""
    with launch.processes.together():
        for op in (CACHE, ASSIGNMENT):  # Before any work is done.
            choose(op, options.implementation)
        pairs = Pairs.split(data, most_held_out=options.eval_pairs, seed=options.seed)
        users, items = len(data.user_names), len(data.item_names)
        options = options.settled(users=users, items=items, train_pairs=len(pairs.train))
        options = dataclasses.replace(options, devices=launch.devices)
    environment, input = describe_environment(), {"source": data.source, "sha256": data.checksum()}
    with workdir.claim("train", options, input, [workdir.clusters]):
        results = workdir.stored_results()
        if results and results["steps"] == options.steps and workdir.on_first(workdir.clusters.exists):
            say(f"The run in {workdir.path} is finished. These are its stored results.")
            return {"devices": 1, "processes": 1} | results  # Older results do not say.
        trainer = Trainer(options, pairs, workdir.checkpoint, launch)
        if trainer.table.step:
            workdir.announce_resume(trainer.table.step, environment)
        workdir.begin("train", options, input, environment, step=trainer.table.step)
        results = {
            "data": data.source,
            "rows": len(data.users),
            "pairs": len(pairs.users),
            "users": users,
            "items": items,
            "ids": users + items,
            **_run(trainer, options, pairs, data, workdir, launch),
            **_speed(trainer, options, workdir),
        }
        workdir.write_results(results)
        return results


def _run(
    trainer: Trainer,
    options: TrainOptions,
    pairs: Pairs,
    data: Interactions,
    workdir: Workdir,
    launch: Launch,
) -> dict[str, Any]:
    """All that the fingerprint log covers. The options are settled."""
    table, steps, k = trainer.table, cast(int, options.steps), cast(int, options.clusters)
    with workdir.recorder(resume_at=table.step) as log:
        with workdir.lines(workdir.metrics, resume_at=table.step) as metrics:
            trainer.train(steps, log, metrics)
        digest = table_digest(table, launch)
        log.record(steps, {"table": digest})
        log.record(steps, {"dense": determinism.digest(trainer.dense)})

        qualities = evaluate(table, trainer.model, trainer.dense.variables, pairs, launch)
        say(f"Clustering {len(data.item_names):,} items")
        fit = _train_clusters.fit_items(
            _train_clusters.ItemRows(table, len(data.item_names)), options, workdir, launch
        )
        log.record(steps, {"centroids": fit.centroids, "labels": fit.labels})
        workdir.on_first(
            lambda: write_csv(workdir.clusters, {"item": data.item_names, "cluster": fit.labels})
        )
    model, popularity = qualities or ((None, None), (None, None))
    return {
        "steps": steps,
        "epochs": steps * options.batch_size / len(pairs.train),
        "held_out_pairs": len(pairs.held_out),
        **dict(
            zip(("auc", "recall", "popularity_auc", "popularity_recall"), (*model, *popularity), strict=True)
        ),
        "clusters": k,
        "inertia": float(fit.inertia),
        "iterations": fit.iterations,
        "converged": fit.converged,
        "example_clusters": _train_clusters.examples(fit.labels, pairs.item_counts, data.item_names),
        "table_digest": hex_digest(digest),
    }


def _speed(trainer: Trainer, options: TrainOptions, workdir: Workdir) -> dict[str, Any]:
    totals, (flops, nbytes), device = trainer.totals, trainer.work_per_step(), default_device()
    # One process measures them, since those of one machine would slow each other down.
    peak = Peak(**workdir.on_first(lambda: dataclasses.asdict(device_peak(device, "float32"))))
    memory = Bandwidth(**workdir.on_first(lambda: dataclasses.asdict(device_bandwidth(device))))
    devices = options.devices or 1
    steps_per_second = totals.timed_steps / totals.timed_seconds if totals.timed_steps else None
    return {
        "implementation": trainer.table.implementation,
        "cache_rows": trainer.table.cache_rows,
        "policy": options.policy,
        "hit_rate": totals.hits / (totals.hits + totals.misses),
        "samples_per_second": steps_per_second and steps_per_second * options.batch_size,
        "flops_per_step": flops,
        "nbytes_per_step": nbytes,
        "device": device.device_kind,
        "devices": devices,
        "processes": workdir.processes.count,
        "peak_flops": peak.flops,
        "peak_source": peak.source,
        "memory_bytes_per_second": memory.bytes_per_second,
        "memory_source": memory.source,
        "mfu": steps_per_second and steps_per_second * flops / (devices * peak.flops),
    }
