"""The facts about a process that can change the bits of its results."""

import functools
import importlib.metadata
import os
import platform

import jax

from jaxfront._core._types import Json
from jaxfront._version import __version__

_PACKAGES = ("jax", "jaxlib", "flax", "optax", "numpy", "numba")
# Named only where they have another value than this, as are the variables where they are set.
_USUAL_SETTINGS = {
    "jax_default_prng_impl": "threefry2x32",
    "jax_threefry_partitionable": True,
    "jax_random_seed_offset": 0,
    "jax_disable_jit": False,
    "jax_disable_most_optimizations": False,
}
_VARIABLES = ("NVIDIA_TF32_OVERRIDE", "NCCL_ALGO", "NCCL_PROTO")


def describe_environment() -> dict[str, Json]:
    """Returns the versions, devices and settings that can change a result's bits, as in a log's header.

    The result is a flat JSON object that is the same for every run of one set-up. A package that is not
    installed has the version None. Rare settings, such as another PRNG, appear only where they are made. The
    call starts JAX's backend.
    """
    devices = jax.devices()
    precision = jax.config.jax_default_matmul_precision
    settings = {name: jax.config.values.get(name, usual) for name, usual in _USUAL_SETTINGS.items()}
    return {
        "python": platform.python_version(),
        "jaxfront": __version__,
        **{package: _installed_version(package) for package in _PACKAGES},
        "system": f"{platform.system()} {platform.machine()}",
        "cpu_model": _cpu_model(),
        "cpu_count": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "backend": devices[0].platform,
        "device_kinds": sorted({device.device_kind for device in devices}),
        "device_count": len(devices),
        "xla_flags": os.environ.get("XLA_FLAGS", ""),
        "jax_enable_x64": bool(jax.config.jax_enable_x64),
        "jax_default_matmul_precision": None if precision is None else str(precision),
        **{name: value for name, value in settings.items() if value != _USUAL_SETTINGS[name]},
        **{name: os.environ[name] for name in _VARIABLES if name in os.environ},
    }


@functools.cache
def _installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _cpu_model() -> str | None:
    """XLA compiles for the instruction set at hand, so two CPUs can round differently."""
    try:
        with open("/proc/cpuinfo", encoding="utf-8") as file:
            names = (line.partition(":")[2].strip() for line in file if line.startswith("model name"))
            return next(names, None)
    except OSError:
        return platform.processor() or None
