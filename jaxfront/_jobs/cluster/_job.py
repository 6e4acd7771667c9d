"""`jaxfront cluster`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

from jaxfront._core._errors import InputError
from jaxfront._jobs.cluster._files import CENTROIDS, KEYED_LABELS, LABELS, TIMELINE
from jaxfront._jobs.cluster._options import ClusterFlags
from jaxfront._jobs.cluster._summary import summary
from jaxfront._run._job import Context, Figures, Input, Job
from jaxfront._run._outcome import Results

if TYPE_CHECKING:
    from jaxfront._jobs.cluster._input import ClusterInput
    from jaxfront._jobs.cluster._work import ClusterRun


class Cluster(Job[ClusterFlags, "ClusterInput"]):
    """Cluster the rows of a file of any size with exact KMeans, or label them with given centroids."""

    name = "cluster"
    options = ClusterFlags
    example = "--workdir=runs/words --data=model.safetensors --select=wte.weight --k=1024"
    has_steps = True
    other_files = (TIMELINE,)
    headline = ("inertia", "iterations", "wait_seconds", "digest")

    def check(self, options: ClusterFlags) -> None:
        options.checked()

    def read(self, options: ClusterFlags, context: Context) -> Input[ClusterFlags, ClusterInput]:
        from jaxfront import kmeans
        from jaxfront._jobs.cluster._input import open_input

        workdir = context.workdir
        if workdir and context.is_rerun:
            stored = workdir.description()["flags"]
            if stored["data"] == stored["weights"] == options.weights:  # One file, which may have moved.
                options = dataclasses.replace(options, weights=options.data)
        data = context.resources.enter_context(open_input(options))
        kmeans.choose_implementation(options.implementation)
        if workdir and workdir.path.resolve() == Path(options.data or "").resolve():
            raise InputError(
                "--workdir is --data, so the results would count as shards. Give another folder."
            )
        return Input(cast(ClusterFlags, data.options), data, data.source, lambda: data.sha256)

    def run(self, run: ClusterRun) -> Results:
        from jaxfront._jobs.cluster._work import cluster

        return cluster(run) | {"files": list(self.outputs(run.input))}

    def outputs(self, input: Input[ClusterFlags, ClusterInput]) -> Sequence[str]:
        return [CENTROIDS, LABELS, KEYED_LABELS] if input.data.is_table else [CENTROIDS, LABELS]

    def comparable(self, results: Results) -> Results:
        names = ("inertia", "iterations", "levels", "digest")
        return {name: results[name] for name in names}

    def summary(self, run: ClusterRun, results: Results) -> list[str]:
        return summary(results, run.options.workdir)

    def figures(self) -> Figures:
        from jaxfront._jobs.cluster.figures import _speed, _timeline

        return (_timeline.FIGURE, _speed.FIGURE, *super().figures())
