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
    """Train a recommender on a tiered table, cluster its items, and fingerprint every step."""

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

        stored = run.workdir.description()["flags"]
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
