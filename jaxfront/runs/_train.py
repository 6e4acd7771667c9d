"""The main job: train, evaluate, cluster, measure and fingerprint, in a workdir that resumes."""

from typing import Any, cast

import numpy as np

from jaxfront import determinism, embedding, kmeans
from jaxfront._dispatch import choose, default_device
from jaxfront.cost._measure import device_peak
from jaxfront.determinism._digest import digest_rows, hex_digest
from jaxfront.determinism._environment import describe_environment
from jaxfront.embedding._op import CACHE
from jaxfront.io._csv_output import write_csv
from jaxfront.io._interactions import Interactions, read_interactions
from jaxfront.io._stdlib import stdlib_interactions
from jaxfront.kmeans._op import ASSIGNMENT
from jaxfront.runs import _clusters
from jaxfront.runs._metrics import metrics_file
from jaxfront.runs._options import TrainOptions
from jaxfront.runs._pairs import Pairs
from jaxfront.runs._progress import say
from jaxfront.runs._ranking import evaluate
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


def table_digest(table: embedding.Table) -> np.ndarray:
    """Covers every key, row, optimizer state, frequency and version, whichever tier holds them."""
    return digest_rows({name: block[name] for name in block.dtype.names or ()} for block in table._entries())


def train(options: TrainOptions, data: Interactions, workdir: Workdir) -> dict[str, Any]:
    """Runs or resumes the job, and returns its results."""
    for op in (CACHE, ASSIGNMENT):  # Before any work is done.
        choose(op, options.implementation)
    pairs = Pairs.split(data, most_held_out=options.eval_pairs, seed=options.seed)
    users, items = len(data.user_names), len(data.item_names)
    options = options.settled(users=users, items=items, train_pairs=len(pairs.train))
    environment, input = describe_environment(), {"source": data.source, "sha256": data.checksum()}
    with workdir.claim("train", options, input, [workdir.clusters]):
        results = workdir.stored_results()
        if results is not None and results["steps"] == options.steps and workdir.clusters.exists():
            say(f"The run in {workdir.path} is finished. These are its stored results.")
            return results
        trainer = Trainer(options, pairs, workdir.checkpoint)
        if trainer.table.step:
            workdir.announce_resume(trainer.table.step, environment)
        workdir.begin("train", options, input, environment)
        results = {
            "data": data.source,
            "rows": len(data.users),
            "pairs": len(pairs.users),
            "users": users,
            "items": items,
            "ids": users + items,
            **_run(trainer, options, pairs, data, workdir),
            **_speed(trainer, options),
        }
        workdir.write_results(results)
        return results


def _run(
    trainer: Trainer, options: TrainOptions, pairs: Pairs, data: Interactions, workdir: Workdir
) -> dict[str, Any]:
    """All that the fingerprint log covers. The options are settled."""
    table, steps, k = trainer.table, cast(int, options.steps), cast(int, options.clusters)
    with determinism.Recorder(workdir.fingerprints, resume_at=table.step) as log:
        with metrics_file(workdir.metrics, resume_at=table.step) as metrics:
            trainer.train(steps, log, metrics)
        digest = table_digest(table)
        log.record(steps, {"table": digest})
        log.record(steps, {"dense": determinism.digest(trainer.dense)})

        qualities = evaluate(table, trainer.model, trainer.dense.variables, pairs)
        say(f"Clustering {len(data.item_names):,} items")
        fit = kmeans.fit(
            _clusters.ItemRows(table, len(data.item_names)),
            k,
            metric="cosine",
            seed=options.seed,
            chunk_rows=options.chunk_rows,
            implementation=options.implementation,
        )
        log.record(steps, {"centroids": fit.centroids, "labels": fit.labels})
        write_csv(workdir.clusters, {"item": data.item_names, "cluster": fit.labels})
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
        "example_clusters": _clusters.examples(fit.labels, pairs.item_counts, data.item_names),
        "table_digest": hex_digest(digest),
    }


def _speed(trainer: Trainer, options: TrainOptions) -> dict[str, Any]:
    totals, flops, device = trainer.totals, trainer.flops_per_step(), default_device()
    peak = device_peak(device, "float32")
    steps_per_second = totals.timed_steps / totals.timed_seconds if totals.timed_steps else None
    return {
        "implementation": trainer.table.implementation,
        "cache_rows": trainer.table.cache_rows,
        "policy": options.policy,
        "hit_rate": totals.hits / (totals.hits + totals.misses),
        "samples_per_second": steps_per_second and steps_per_second * options.batch_size,
        "flops_per_step": flops,
        "device": device.device_kind,
        "peak_flops": peak.flops,
        "peak_source": peak.source,
        "mfu": steps_per_second and steps_per_second * flops / peak.flops,
    }
