"""What may change when a run is resumed, and how its workdir remembers that.

A run may go on with other tuning flags, on another machine or with other versions, as it must after a
preemption or an upgrade. That changes only rounding and speed. The workdir's description keeps the step of
each such change, so that no rate is reported over steps that ran under another set-up.
"""

from collections.abc import Iterable

from jaxfront._core._errors import InputError
from jaxfront._run._progress import say
from jaxfront._run.options._flags import Flags
from jaxfront._run.workdir._description import Description, Environment, History

# These change what is computed by more than rounding. An environment variable of that name sets each back.
_SETTINGS = (
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_random_seed_offset",
    "jax_threefry_partitionable",
    "NVIDIA_TF32_OVERRIDE",
)
MACHINE = ("backend", "device_kinds", "cpu_model", "cpu_count")


def started(environment: Environment) -> History:
    """The history of a run that starts at step 0."""
    return {"environment": environment, "last_environment": environment, "changed_at": {}}


def resumed(description: Description, flags: Flags, environment: Environment, step: int) -> History:
    """The history of a run that goes on from `step`."""
    first = description["environment"]
    for name in _SETTINGS:
        if (was := first.get(name)) != environment.get(name):
            remedy = f"Leave {name.upper()} unset" if was is None else f"Set {name.upper()}={was}"
            raise InputError(
                f"The run began with {name} at {was!r}, and it is {environment.get(name)!r}, so its steps "
                f"would be of two computations. {remedy}, or give another --workdir."
            )
    last = description.get("last_environment", first)
    moved = [name for name in {**last, **environment} if last.get(name) != environment.get(name)]
    say(f"Resuming from step {step:,}")
    for name in moved:
        change = f"{name} was {last.get(name)!r} and is {environment.get(name)!r}"
        say(f"Warning: {change}, so a rerun may round otherwise.")
    retuned = [name for name, value in description["flags"].items() if flags.get(name) != value]
    changed_at = description.get("changed_at", {}) | dict.fromkeys([*moved, *retuned], step)
    return {"environment": first, "last_environment": environment, "changed_at": changed_at}


def last_change(description: Description, names: Iterable[str]) -> int:
    """The step from which all of these flags and facts of the environment have been as they are."""
    return max(description["changed_at"].get(name, 0) for name in names)
