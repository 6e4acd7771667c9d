"""The one place that decides which implementation an op gets."""

from typing import Literal

import jax

from jaxfront._errors import InputError

Implementation = Literal["xla", "cpu"]


def default_device() -> jax.Device:
    """The device on which JAX puts new arrays, honouring `jax.default_device`."""
    chosen = jax.config.jax_default_device
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def choose(op: str, requested: str | None) -> Implementation:
    """Returns `requested` if it can run `op` here, or the fastest implementation if it is None."""
    if requested is None:
        return "cpu" if default_device().platform == "cpu" else "xla"
    if requested == "xla":
        return "xla"
    if requested == "cpu":
        return "cpu"
    cause = f"{op} has no Pallas kernel" if requested == "pallas" else "there is no such implementation"
    raise InputError(f"implementation={requested!r} cannot run: {cause}. Use 'xla', 'cpu' or None.")
