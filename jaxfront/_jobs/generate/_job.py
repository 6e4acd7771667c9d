"""`jaxfront generate`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from jaxfront._jobs.generate._files import COMPLETIONS
from jaxfront._jobs.generate._options import GenerateFlags
from jaxfront._jobs.generate._summary import summary
from jaxfront._run._job import Context, Figures, Input, Job
from jaxfront._run._outcome import Results

if TYPE_CHECKING:
    from jaxfront._jobs.generate._input import GenerateInput
    from jaxfront._jobs.generate._work import GenerateRun


class Generate(Job[GenerateFlags, "GenerateInput"]):
    """Answer prompts with a language model, fingerprint every token, and make the bits ignore the batch."""

    name = "generate"
    options = GenerateFlags
    example = "--workdir=runs/batch-8 --prompts=prompts.txt --batch_size=8 --invariant"
    has_steps = True
    headline = ("new_tokens", "decode_tokens_per_second", "digest")
    incidental_flags = ("batch_size", "prefill_chunk", "order", "checkpoint_every")

    def read(self, options: GenerateFlags, context: Context) -> Input[GenerateFlags, GenerateInput]:
        from jaxfront._jobs.generate._input import read_input

        data = read_input(options, context.workdir)
        remedy = "Give the original model with --model, or the original prompts with --data."
        return Input(cast(GenerateFlags, data.options), data, data.source, lambda: data.sha256, remedy)

    def has_unseen_input(self, options: GenerateFlags) -> bool:
        """A model on a hub may change."""
        return not os.path.isdir(options.model)

    def run(self, run: GenerateRun) -> Results:
        from jaxfront._jobs.generate._work import generate

        return generate(run)

    def outputs(self, input: Input[GenerateFlags, GenerateInput]) -> Sequence[str]:
        return [COMPLETIONS]

    def comparable(self, results: Results) -> Results:
        names = ("texts", "digest")
        return {name: results[name] for name in names}

    def summary(self, run: GenerateRun, results: Results) -> list[str]:
        return summary(results, [prompt.content for prompt in run.data.prompts], run.options)

    def figures(self) -> Figures:
        from jaxfront._run.figures._divergence import BY_REQUEST

        return (BY_REQUEST,)
