"""`jaxfront collective measure`, `fit` and `predict`."""

from __future__ import annotations

import dataclasses
import itertools
import os
import statistics
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, cast

from jaxfront._core._errors import InputError
from jaxfront._jobs.collective._files import DEFAULT_OUT, PROFILE
from jaxfront._jobs.collective._options import (
    FitOptions,
    MeasureOptions,
    PredictOptions,
    group_sizes,
    parse_nbytes,
)
from jaxfront._jobs.collective._summary import ERRORS, prediction_summary, profile_summary
from jaxfront._run._job import Context, Data, Figures, Input, Job, sha256_of
from jaxfront._run._outcome import Outcome, Results, without
from jaxfront._run._progress import say
from jaxfront._run.options._collectives import absolute_paths, network_of, points_of
from jaxfront._run.options._flags import storable_delimiter

if TYPE_CHECKING:
    from jaxfront._jobs.collective._input import Grid
    from jaxfront._run._runner import Run
    from jaxfront._run.workdir._workdir import Workdir
    from jaxfront.cost import Profile

Options = TypeVar("Options", bound=MeasureOptions | FitOptions)


class _MakesProfile(Job[Options, Data]):
    """Keeps a profile in its workdir, and copies it to `--out`."""

    other_files = (PROFILE,)  # It says where its files were, so a rerun need not have its bytes.
    headline = ERRORS

    def is_current(self, run: Run[Options, Data], stored: Results) -> bool:
        return (run.workdir.path / PROFILE).exists()

    def comparable(self, results: Results) -> Results:
        return without(results, "origin")

    def summary(self, run: Run[Options, Data], results: Results) -> list[str]:
        return profile_summary(results)

    def outcome(self, run: Run[Options, Data], results: Results) -> Outcome:
        from jaxfront import cost

        lines = self.summary(run, results)
        out = run.options.out
        workdir = run.options.workdir
        kept = None if workdir is None else os.path.join(workdir, PROFILE)
        if out is not None:
            cost.Profile.load(run.workdir.path / PROFILE).save(Path(out))
            lines.append(f"Wrote {out}.")
        elif kept is not None:
            lines.append(f"The profile is {kept}.")
        return Outcome({**results, "profile": out or kept}, lines)

    def figures(self) -> Figures:
        from jaxfront._jobs.collective.figures import _collectives

        return (_collectives.FIGURE,)


class Measure(_MakesProfile[MeasureOptions, "Grid"]):
    """Time JAX's collectives on the devices at hand, and write a profile."""

    name = "collective measure"
    options = MeasureOptions
    example = "--out=profile.json --simulated_devices=4"
    timing_conditions = ("jaxlib", "xla_flags", "NCCL_")

    def check(self, options: MeasureOptions) -> None:
        from jaxfront._jobs.collective._input import asked_ops

        parse_nbytes("min_nbytes", options.min_nbytes)
        if options.nbytes:
            parse_nbytes("nbytes", options.nbytes)
        if options.simulated_devices:
            group_sizes(options.devices, options.simulated_devices)
        asked_ops(options)

    def read(self, options: MeasureOptions, context: Context) -> Input[MeasureOptions, Grid]:
        from jaxfront._jobs.collective._input import check_out, grid_of

        out = options.out
        if out is None and options.workdir is None:
            out = DEFAULT_OUT
            if Path(out).exists():
                raise InputError(f"{out} exists. Replace it with --out={out}, or give another path.")
        if out is not None:
            check_out(out)
        grid = grid_of(options)
        stored = dataclasses.replace(options, out=out, devices=",".join(map(str, grid.groups)))
        kind = grid.devices[0].device_kind
        source = "simulated CPU devices" if grid.is_simulated else f"devices of the kind {kind}"
        return Input(stored, grid, source, lambda: sha256_of(kind))

    def run(self, run: Run[MeasureOptions, Grid]) -> Results:
        from jaxfront import cost

        grid = run.data
        measurements = []
        for count, op in itertools.product(grid.groups, grid.ops):
            if count > 1:
                say(f"Timing {op} on {count} devices")
            measurements += cost.measure_collectives(
                grid.sizes, ops=[op], devices=grid.devices[:count], repeats=run.options.repeats
            )
        profile = cost.fit_profile(measurements)
        profile.save(run.output(PROFILE))
        about = {
            "device_kind": grid.devices[0].device_kind,
            "simulated": grid.is_simulated,
            "dtype": "float32",
        }
        return about | _held_out_errors(profile)


class Fit(_MakesProfile[FitOptions, "Profile"]):
    """Fit a profile to timings of collectives, and give each curve's held-out error."""

    name = "collective fit"
    options = FitOptions
    example = "--data=all_reduce.log --op=all_reduce --out=profile.json"

    def check(self, options: FitOptions) -> None:
        if not options.data:
            raise InputError("--data is missing. Give a file of timings, such as --data=all_reduce.log.")

    def read(self, options: FitOptions, context: Context) -> Input[FitOptions, Profile]:
        from jaxfront._jobs.collective._input import check_out, read_profile

        if options.out is not None:
            check_out(options.out)
        data = options.data or ""
        profile = read_profile(options, select=True)
        stored = dataclasses.replace(
            options, data=absolute_paths(data), delimiter=storable_delimiter(options.delimiter)
        )
        return Input(stored, profile, data, lambda: sha256_of(points_of(profile)))

    def run(self, run: Run[FitOptions, Profile]) -> Results:
        run.data.save(run.output(PROFILE))
        return _held_out_errors(run.data)

    def audit(self, original: Workdir, rerun: Run[FitOptions, Profile]) -> Results:
        """The results hold only a fit's errors, and the profile is what people use."""
        from jaxfront import cost

        path = original.path / PROFILE
        if sha256_of(points_of(cost.Profile.load(path))) != rerun.input.sha256():
            raise InputError(f"{path} is not the profile that this run fitted. Use an intact copy.")
        return {}


class Predict(Job[PredictOptions, None]):
    """Give a collective's time at any payload, with its source and error band."""

    name = "collective predict"
    options = PredictOptions
    example = "--data=profile.json --op=all_reduce --nbytes=64MiB --devices=8"

    def check(self, options: PredictOptions) -> None:
        if missing := [name for name in ("op", "nbytes", "devices") if getattr(options, name) is None]:
            raise InputError(
                f"--{missing[0]} is missing. Ask as in --op=all_reduce --nbytes=64MiB --devices=8."
            )

    def run(self, run: Run[PredictOptions, None]) -> Results:
        from jaxfront import cost
        from jaxfront._jobs.collective._input import read_profile

        options = run.options
        nbytes = parse_nbytes("nbytes", cast(str, options.nbytes))
        network = network_of(options)
        op = cost.op_name(cast(str, options.op))
        devices = cast(int, options.devices)
        per_node = options.devices_per_node
        if options.data:
            profile = read_profile(options, select=False)
            answer = profile.predict(
                op, nbytes, devices=devices, devices_per_node=per_node, analytical=network
            )
            layouts = (c.devices_per_node for c in profile.curves if (c.op, c.devices) == (op, devices))
            per_node = per_node or next(layouts, None)
        elif network:
            answer = network.predict(op, nbytes, devices=devices, devices_per_node=per_node)
        else:
            raise InputError(
                "--data is missing. Give a profile or a file of timings or, for the analytical model, a link "
                "such as --intra_node_bandwidth=450 --intra_node_latency=1."
            )
        group = {"op": op, "devices": devices, "devices_per_node": min(per_node or devices, devices)}
        return {**dataclasses.asdict(answer), **group, "nbytes": nbytes}

    def summary(self, run: Run[PredictOptions, None], results: Results) -> list[str]:
        return prediction_summary(results)


def _held_out_errors(profile: Profile) -> Results:
    """Each curve's, and their medians."""
    named = ("op", "devices", "devices_per_node", "origin", *ERRORS)
    curves = [
        {name: getattr(curve, name) for name in named}
        | {"points": len(curve.nbytes), "min_nbytes": curve.nbytes[0], "max_nbytes": curve.nbytes[-1]}
        for curve in profile.curves
    ]
    known = {name: [curve[name] for curve in curves if curve[name] is not None] for name in ERRORS}
    medians = {name: statistics.median(errors) if errors else None for name, errors in known.items()}
    return {**medians, "curves": curves}
