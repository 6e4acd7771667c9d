"""Two jobs as a newcomer would write them: one with steps and checkpoints, and one without."""

from __future__ import annotations

import dataclasses
import random
from pathlib import Path
from typing import NamedTuple

from jaxfront._io.files._stream import open_stream
from jaxfront._io.files._text import text_chunks, whole_text
from jaxfront._run._job import Input, Job, sha256_of
from jaxfront._run.options._flags import Role, option
from jaxfront._run.options._shared import OutputFlags, WorkdirFlags, workdir_option


@dataclasses.dataclass(frozen=True, kw_only=True)
class WalkOptions(OutputFlags):
    workdir: str = workdir_option("runs/walk")
    steps: int = option(6, Role.LENGTH, "How many steps to take.", lower_bound=1)
    seed: int = option(0, Role.RESULT, "Decides their lengths.")
    checkpoint_every: int = option(2, Role.TUNING, "Steps between checkpoints.", lower_bound=1)


def stride(seed, step):
    return random.Random(f"{seed} {step}").uniform(-1, 1)


class Walk(Job):
    """Take a random walk.

    Each step is at most 1 long.
    """

    name = "walk"
    options = WalkOptions
    has_steps = True

    def run(self, run):
        first, position = run.restore(0.0)
        with run.steps(first) as log:
            for step in range(first, run.options.steps):
                position += stride(run.options.seed, step)
                log.record(step, position=position)
                if (step + 1) % run.options.checkpoint_every == 0:
                    log.save(step + 1, position)
        return {"position": position}


@dataclasses.dataclass(frozen=True, kw_only=True)
class CountOptions(WorkdirFlags):
    data: str = option("words.txt", Role.INPUT, "A text.")
    shortest: int = option(1, Role.RESULT, "Leave out the words with fewer letters.")


class Row(NamedTuple):
    shortest: int
    words: int


class Count(Job):
    """Count the words of a text."""

    name = "count"
    options = CountOptions

    def read(self, options, context):
        path = Path(options.data).absolute()
        with open_stream(path) as (file, _):
            words = whole_text(text_chunks(file, None, has_option=False)).split()
        return Input(dataclasses.replace(options, data=str(path)), words, path.name, lambda: sha256_of(words))

    def run(self, run):
        words = [word for word in run.data if len(word) >= run.options.shortest]
        run.output("kept.txt").write_text(" ".join(words), encoding="utf-8")
        return {"words": len(words)}

    def outputs(self, input):
        return ["kept.txt"]

    def figures(self):
        from jaxfront._run.figures._figure import Figure

        def tabulate(runs, omissions):
            return [[Row(run.flags["shortest"], run.results["words"]) for run in runs]] if runs else []

        def draw(page, rows):
            (axes,) = page.panels([100])
            axes.plot(*zip(*rows, strict=True))

        return [Figure("words", tabulate, draw)]
