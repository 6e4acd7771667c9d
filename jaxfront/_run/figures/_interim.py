"""Stands in for the jobs until they implement the protocol."""

from types import SimpleNamespace
from typing import Any

from jaxfront._jobs.cluster._options import ClusterOptions
from jaxfront._jobs.cluster.figures import _speed, _timeline
from jaxfront._jobs.collective.figures import _collectives
from jaxfront._jobs.generate._options import GenerateOptions
from jaxfront._jobs.plan.figures import _planned_mfu
from jaxfront._jobs.replay.figures import _hit_rate
from jaxfront._jobs.train._options import TrainOptions
from jaxfront._jobs.train.figures import _roofline, _training
from jaxfront._run._command import OutputFlags
from jaxfront._run.figures._divergence import BY_REQUEST, BY_STEP


def _job(name: str, options: Any, figures: Any, *incidental: str) -> Any:
    fields = {"incidental_flags": incidental, "labels_show_input": name == "train"}
    return SimpleNamespace(name=name, options=options, figures=lambda: figures, **fields)


JOBS = [
    _job("replay", OutputFlags, [_hit_rate.FIGURE]),
    _job("train", TrainOptions, [_training.FIGURE, _roofline.FIGURE, BY_STEP], "devices"),
    _job("cluster", ClusterOptions, [_timeline.FIGURE, _speed.FIGURE, BY_STEP]),
    _job(
        "generate", GenerateOptions, [BY_REQUEST], "batch_size", "prefill_chunk", "order", "checkpoint_every"
    ),
    _job("collective fit", OutputFlags, [_collectives.FIGURE]),
    _job("collective measure", OutputFlags, [_collectives.FIGURE]),
    _job("plan", OutputFlags, [_planned_mfu.FIGURE]),
]
