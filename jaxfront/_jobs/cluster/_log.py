"""The fingerprints, metrics and timeline of `jaxfront cluster`."""

import collections
import contextlib
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from jaxfront import kmeans
from jaxfront._core._types import Json
from jaxfront._jobs.cluster._files import TIMELINE
from jaxfront._jobs.cluster._input import ClusterInput
from jaxfront._jobs.cluster._options import ClusterFlags
from jaxfront._run._runner import Run

_STAGES = ("read", "copy", "compute", "wait")


class ClusterLog(contextlib.ExitStack):
    """Writes each step's records before its checkpoint commits.

    Only KMeans knows where its checkpoint resumes, and whether it accepts the data and the options. So the
    run begins, and the logs are opened, when the first step comes. Until then the workdir is as it was. Among
    several processes, each records all rows' labels, so that its log is that of a process alone. The metrics
    and the timeline are those of process 0.
    """

    def __init__(self, run: Run[ClusterFlags, ClusterInput]) -> None:
        super().__init__()
        self._run = run
        self._workdir = run.workdir
        self._is_open = False
        self._written: dict[int, set[kmeans.Event]] = collections.defaultdict(set)

    def record(self, step: kmeans.Step) -> None:
        self._open(step.number)
        (labels,) = self._workdir.processes.joined(step.labels)
        arrays = {"centroids": step.centroids, "labels": labels, "inertia": np.float64(step.inertia)}
        self._log.fingerprints.record(step.number, arrays)
        self._log.metrics.append(
            step=step.number,
            level=step.level,
            start=step.start,
            iteration=step.iteration,
            inertia=step.inertia,
            changed=step.changed,
            **_seconds((event.stage, event.stop_seconds - event.start_seconds) for event in step.events),
        )
        self._append_events(step.number, step.level, step.events)
        self._log.sync()

    def finish(
        self, steps: int, outputs: dict[str, np.ndarray], levels: Sequence[kmeans.Result]
    ) -> dict[str, float]:
        """Records what comes after the last step, and returns the whole run's seconds in each stage."""
        self._open(steps)
        self._log.fingerprints.record(steps, {"result": outputs})
        for number, level in enumerate(levels):
            self._append_events(steps, number, level.timings.events)
        self._timeline.sync()
        events = _read_events(self._workdir.path / TIMELINE)
        spans = ((event["stage"], event["stop_seconds"] - event["start_seconds"]) for event in events)
        return self._workdir.on_first(lambda: _seconds(spans))

    def _open(self, step: int) -> None:
        if self._is_open:
            return
        self._is_open = True
        self._log = self.enter_context(self._run.steps(step))
        self._timeline = self._log.open_lines(TIMELINE)
        resumes = (event["resumes"] for event in _read_events(self._workdir.path / TIMELINE))
        self._resumes = self._workdir.on_first(lambda: 1 + max(resumes, default=-1))

    def _append_events(self, step: int, level: int, events: Iterable[kmeans.Event]) -> None:
        for event in events:
            if event not in self._written[level]:
                self._written[level].add(event)
                self._timeline.append(step=step, resumes=self._resumes, level=level, **event._asdict())


def _read_events(path: Path) -> Iterator[Json]:
    with path.open("rb") as file:
        yield from map(json.loads, file)


def _seconds(spans: Iterable[tuple[str, float]]) -> dict[str, float]:
    totals = {f"{stage}_seconds": 0.0 for stage in _STAGES}
    for stage, seconds in spans:
        totals[f"{stage}_seconds"] += seconds
    return totals
