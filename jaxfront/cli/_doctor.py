"""`jaxfront doctor`."""

import importlib.metadata
import warnings
from typing import Any

from jaxfront.cli._command import Command, Outcome, OutputFlags

_VERSIONS = ("jaxfront", "python", "jax", "jaxlib", "flax", "optax", "numpy", "numba")
_CUDA_PLUGINS = ("jax-cuda12-plugin", "jax-cuda13-plugin")


def _plugin_versions() -> dict[str, str]:
    found = ((name, importlib.metadata.distributions(name=name)) for name in _CUDA_PLUGINS)
    return {name: first.version for name, copies in found if (first := next(iter(copies), None))}


def _describe_device(device: Any) -> dict[str, Any]:
    from jaxfront._dispatch import compute_capability, default_device

    return {
        "id": device.id,
        "platform": device.platform,
        "kind": device.device_kind,
        "compute_capability": compute_capability(device) or None,
        "memory_nbytes": (device.memory_stats() or {}).get("bytes_limit"),
        "default": device == default_device(),
    }


def _choices() -> dict[str, dict[str, str]]:
    from jaxfront._dispatch import fastest
    from jaxfront.embedding._op import CACHE
    from jaxfront.kmeans._op import ASSIGNMENT

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A failed self-check is the reason that is reported.
        return {name: fastest(op)._asdict() for name, op in (("embedding", CACHE), ("kmeans", ASSIGNMENT))}


def _device_line(device: dict[str, Any]) -> str:
    facts = [device["kind"]]
    if device["compute_capability"]:
        facts.append(f"compute capability {device['compute_capability']}")
    if device["memory_nbytes"]:
        facts.append(f"{device['memory_nbytes'] / 2**30:.1f} GiB for JAX")
    if device["default"]:
        facts.append("the default")
    return f"  {device['platform']}:{device['id']:<6} {', '.join(facts)}"


def _summary(report: dict[str, Any]) -> str:
    system, model, cores = report["host"].values()
    lines = [
        "Versions",
        *(f"  {name:<10} {version or 'not installed'}" for name, version in report["versions"].items()),
        "Devices",
        f"  {'host':<10} {system}, {cores} cores of {model or 'unknown type'}",
        *map(_device_line, report["devices"]),
        "Implementations",
        *(f"  {name:<10} {op['implementation']}, since {op['reason']}" for name, op in report["ops"].items()),
    ]
    on_cpu = all(device["platform"] == "cpu" for device in report["devices"])
    if on_cpu and not report["versions"].keys() & _CUDA_PLUGINS:
        lines.append("JAX has no CUDA plugin here. For an NVIDIA GPU, install the cuda12 or cuda13 extra.")
    return "\n".join(lines)


def _run(flags: OutputFlags) -> Outcome:
    import jax

    from jaxfront._errors import InputError
    from jaxfront.determinism._environment import describe_environment

    try:
        devices = jax.local_devices()
    except (RuntimeError, AssertionError) as error:  # JAX asserts when it skips every platform it was given.
        raise InputError(
            f"JAX {jax.__version__} cannot start ({str(error) or 'it found no device'}). "
            "Check the driver, or unset JAX_PLATFORMS."
        ) from error
    environment = describe_environment()
    report = {
        "versions": {name: environment[name] for name in _VERSIONS} | _plugin_versions(),
        "host": {name: environment[name] for name in ("system", "cpu_model", "cpu_count")},
        "devices": [_describe_device(device) for device in devices],
        "ops": _choices(),
    }
    return Outcome(report, _summary(report))


COMMAND = Command(
    "doctor",
    (),
    "Print versions, devices, and which implementation each op gets and why.",
    "jaxfront doctor --json",
    OutputFlags,
    _run,
)
