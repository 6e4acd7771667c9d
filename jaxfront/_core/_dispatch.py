"""The one place that decides which implementation an op gets.

A hot op has three implementations, and one suite of tests for all of them:

- "cpu": Numba kernels. The default on a CPU.
- "pallas": GPU kernels. The default on an NVIDIA GPU from Ampere on, with jax 0.11.2 or later.
  "pallas_interpreter" runs them slowly on a CPU, for tests.
- "xla": the reference, in plain JAX. The default on any other accelerator.

On its first use of a GPU, an op runs its kernels on a small, awkward input and compares them with the
reference. If they disagree or do not compile, the default warns and uses XLA. An implementation that the
caller names raises if it cannot run.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, NamedTuple, cast, get_args

import jax

from jaxfront._core._errors import InputError

Implementation = Literal["xla", "cpu", "pallas", "pallas_interpreter"]

_OLDEST_PALLAS_JAX = (0, 11, 2)
_OLDEST_PALLAS_GPU = 8.0


class Op(NamedTuple):
    """A hot op.

    Attributes:
        name: What messages call it.
        self_check: Runs its Pallas kernels on JAX's default device, on a small input, and raises if they do
            not compile or disagree with the reference. None if it has no kernels.
    """

    name: str
    self_check: Callable[[], None] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImplementationChoice:
    """Which implementation a library uses on JAX's default device, and why.

    Attributes:
        implementation: "cpu", "xla", "pallas" or "pallas_interpreter".
        reason: Why, as a clause that can follow "since".
        failed_check: Whether the Pallas kernels should run on this device but failed their self-check, so
            that XLA runs instead.
    """

    implementation: Implementation
    reason: str
    failed_check: bool = False


def default_device() -> jax.Device:
    """The device on which JAX puts new arrays, honouring `jax.default_device`."""
    chosen = jax.config.jax_default_device
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def compute_capability(device: jax.Device) -> float:
    """An NVIDIA GPU's, such as 9.0, or 0 for any other device."""
    try:
        return float(device.compute_capability) if device.platform == "gpu" else 0.0
    except (AttributeError, ValueError):  # AMD's are names.
        return 0.0


def _obstacle(op: Op, device: jax.Device | None) -> str | None:
    """Why the op's Pallas kernels cannot be tried on `device`, or in the interpreter if that is None."""
    if op.self_check is None:
        return "it has no Pallas kernel"
    if jax.__version_info__ < _OLDEST_PALLAS_JAX:
        return f"the Pallas kernels need jax 0.11.2, and so Python 3.12, and this is jax {jax.__version__}"
    if device is not None and compute_capability(device) < _OLDEST_PALLAS_GPU:
        return f"the Pallas kernels need an NVIDIA GPU from Ampere on, and the device is {device.device_kind}"
    return None


@functools.cache
def _fault(op: Op, device: jax.Device) -> str | None:
    """What the op's self-check found on this device, if anything."""

    def check() -> None:
        with jax.default_device(device):
            cast(Callable[[], None], op.self_check)()

    # On a thread of its own, since the caller may be inside a trace.
    with ThreadPoolExecutor(1) as pool:
        error = pool.submit(check).exception()
    if error is None:
        return None
    cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return f"its Pallas kernels failed their check on {device.device_kind} ({cause})"


def explain_choice(op: Op, requested: str | None) -> ImplementationChoice:
    """`requested` if it can run `op` here, or the fastest implementation if it is None. Never warns."""
    if requested is not None:
        return ImplementationChoice(implementation=_usable(op, requested), reason="it was requested")
    device = default_device()
    if device.platform == "cpu":
        return ImplementationChoice(implementation="cpu", reason="JAX's default device is a CPU")
    if obstacle := _obstacle(op, device):
        return ImplementationChoice(implementation="xla", reason=obstacle)
    if fault := _fault(op, device):
        return ImplementationChoice(implementation="xla", reason=fault, failed_check=True)
    reason = f"its Pallas kernels agree with the reference on {device.device_kind}"
    return ImplementationChoice(implementation="pallas", reason=reason)


def choose(op: Op, requested: str | None) -> Implementation:
    """The implementation to run `op` with. Warns if it is XLA because the kernels failed their check."""
    choice = explain_choice(op, requested)
    if choice.failed_check:
        warnings.warn(f"{op.name} uses XLA, since {choice.reason}.", stacklevel=3)
    return choice.implementation


def _usable(op: Op, requested: str) -> Implementation:
    """Refuses an implementation that cannot run `op` here."""
    cause = None
    if requested not in get_args(Implementation):
        cause = "there is no such implementation"
    elif requested == "pallas":
        cause = _obstacle(op, default_device()) or _fault(op, default_device())
    elif requested == "pallas_interpreter":
        cause = _obstacle(op, None)
    if cause is None:
        return cast(Implementation, requested)
    others = "'xla', 'cpu' or None"
    if requested == "pallas" and not _obstacle(op, None):
        others += ", or 'pallas_interpreter' to test the kernels slowly on a CPU"
    raise InputError(f"{op.name} cannot use implementation={requested!r}: {cause}. Use {others}.")
