"""`jaxfront plan`."""

from __future__ import annotations

import dataclasses
import os
from typing import TYPE_CHECKING

from jaxfront._core._errors import InputError
from jaxfront._jobs.plan._options import PlanOptions, target_of
from jaxfront._run._job import Context, Figures, Input, Job
from jaxfront._run._outcome import Results, without
from jaxfront._run.options._collectives import absolute_paths

if TYPE_CHECKING:
    from jaxfront._jobs.plan._input import PlanInput
    from jaxfront._run._runner import Run


class Plan(Job[PlanOptions, "PlanInput"]):
    """Give a sharded function's collectives, memory, step time and MFU on a cluster that you do not have."""

    name = "plan"
    options = PlanOptions
    example = "--function=model.py:step --mesh=data=8 --device='NVIDIA H200' --data=profile.json"
    headline = ("devices", "mfu.low", "mfu.high", "memory.fits")

    def check(self, options: PlanOptions) -> None:
        target_of(options)

    def read(self, options: PlanOptions, context: Context) -> Input[PlanOptions, PlanInput]:
        from jaxfront._jobs.plan._input import PlanInput

        data = PlanInput(options)
        stored = dataclasses.replace(
            options,
            function=f"{os.path.abspath(data.target.path)}:{data.target.function}",
            data=options.data and absolute_paths(options.data),
        )
        source = f"{options.function}, with {options.data}" if options.data else str(options.function)
        return Input(stored, data, source, data.sha256, "Give the originals with --function and --data.")

    def run(self, run: Run[PlanOptions, PlanInput]) -> Results:
        plan = run.data.plan
        bounds = {"step_seconds": plan.step_seconds._asdict(), "mfu": plan.mfu._asdict()}
        return dataclasses.asdict(plan) | bounds

    def summary(self, run: Run[PlanOptions, PlanInput], results: Results) -> list[str]:
        return str(run.data.plan).split("\n")

    def comparable(self, results: Results) -> Results:
        """Without where a file was, and what only comments on the others."""
        return without(results, "origin", "caveats", "fits")

    def has_unseen_input(self, options: PlanOptions) -> bool:
        """The function may import and read anything."""
        return True

    def is_current(self, run: Run[PlanOptions, PlanInput], stored: Results) -> bool:
        """No checksum covers all that the function reads, so a stored plan is made again and compared."""
        from jaxfront._run._diff import first_changed_result

        if change := first_changed_result(self, stored, self.run(run)):
            raise InputError(
                f"{run.workdir.path} holds results that no longer hold, as the code has changed, or "
                f"something that it imports or reads: {change}. Give another --workdir."
            )
        return True

    def figures(self) -> Figures:
        from jaxfront._jobs.plan.figures import _planned_mfu

        return (_planned_mfu.FIGURE,)
