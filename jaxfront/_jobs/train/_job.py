"""`jaxfront train`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from jaxfront._jobs.train._files import CLUSTERS
from jaxfront._jobs.train._options import CACHE_FLAGS, TrainFlags
from jaxfront._jobs.train._summary import summary
from jaxfront._run._job import Context, Figures, Input, Job
from jaxfront._run._outcome import Outcome, Results
from jaxfront._run._progress import say

if TYPE_CHECKING:
    import pyarrow as pa

    from jaxfront._jobs.train._work import Prepared, TrainRun
    from jaxfront._run.workdir._workdir import Workdir


class Train(Job[TrainFlags, "Prepared"]):
    """Train a recommender on a tiered table, cluster its items, and fingerprint every step.

    Model. Ids number the names in order of first appearance. The tower starts as the identity, and the
    weight of popularity at 1. In AUC and recall, a tie counts as its expectation. table_digest covers
    every key, row, optimizer state, frequency and version. The summary shows the clusters whose members
    are used most, by their most frequent members.

    Speed. Samples per second covers drawing the batch, the lookup, the step, the update and the
    fingerprints. It leaves out checkpoints, and each process's first step, which compiles. MFU is over
    the dense float32 peak of all devices, which is measured if none is published. So is the memory
    bandwidth, as the best of five passes over 256 MiB. flops_per_step and nbytes_per_step, which is
    XLA's count of what the kernels read and write, leave out the table's lookup and update.

    After a resume, the hit rate covers the steps since the cache's size or policy last changed. Speed
    and MFU cover those since the cache, --host_rows or the machine did. The results give these steps as
    hit_rate_from_step and speed_from_step.

    Several devices. --batch_size and --cache_rows are totals, and need not divide evenly. Every process
    reads all interactions and draws the same batch, and each device ranks a share of the held-out
    pairs. The bits repeat for one number of devices and of processes.

    Trace. Beside XLA's ops, each step has the spans lookup, draw, step, update, fingerprints and
    metrics. With a cache on a device, step is only the dispatch. Several processes share one file, and
    their clocks agree only roughly. Your own jax.profiler trace gets the same spans, but only without
    --profile.

    Prediction. The run's own collectives stay in its step if the profile cannot price them, or prices
    them above the whole step. Ids count as distinct and evenly hashed, with the table's padding.
    """

    name = "train"
    options = TrainFlags
    example = "--workdir=runs/films --data=ratings.csv --user_column=userId --item_column=movieId"
    has_steps = True
    headline = ("auc", "recall", "cache_rows", "policy", "hit_rate", "mfu", "table_digest")
    own_figures = ("training", "roofline")
    incidental_flags = ("devices",)

    def read(self, options: TrainFlags, context: Context) -> Input[TrainFlags, Prepared]:
        from jaxfront._jobs.train._work import prepare

        if context.is_rerun:
            options = dataclasses.replace(options, checkpoint_every=0)
        return prepare(options)

    def run(self, run: TrainRun) -> Results:
        from jaxfront._jobs.train._work import train

        return train(run)

    def outputs(self, input: Input[TrainFlags, Prepared]) -> Sequence[str]:
        return [CLUSTERS]

    def audit(self, original: Workdir, rerun: TrainRun) -> Results:
        from jaxfront._jobs.train._work import checkpoint_digest

        disk_tier = rerun.options.disk_tier(rerun.workdir.path)
        return {"table_digest": checkpoint_digest(original, rerun.launch, disk_tier)}

    def comparable(self, results: Results) -> Results:
        names = ("auc", "recall", "popularity_auc", "popularity_recall", "inertia", "table_digest")
        return {name: results[name] for name in names}

    def summary(self, run: TrainRun, results: Results) -> list[str]:
        return summary(results, run.options.workdir)

    def outcome(self, run: TrainRun, results: Results) -> Outcome:
        """Adds the trace and the prediction, which a finished run can be asked for too."""
        from jaxfront._jobs.train.analysis._profile import trace_if_asked

        stored = run.workdir.on_first(run.workdir.description)["flags"]
        if any(stored[name] != getattr(run.options, name) for name in CACHE_FLAGS):
            say("They are of the cache that they name. To measure this one, give another --workdir.")
        results = results | trace_if_asked(run.options, run.data.input.pairs, run.workdir, run.launch)
        if scaling := run.data.scaling:
            rate = results["samples_per_second"]
            results["prediction"] = rate and scaling.predict(run.options.batch_size / rate)
        return super().outcome(run, results)

    def figures(self) -> Figures:
        from jaxfront._jobs.train.figures import _roofline, _training

        return (_training.FIGURE, _roofline.FIGURE, *super().figures())

    def id_names(self, workdir: Workdir, features: Sequence[str]) -> Mapping[str, pa.Array]:
        from jaxfront._jobs.train.input._names import id_names

        return id_names(workdir, features)
