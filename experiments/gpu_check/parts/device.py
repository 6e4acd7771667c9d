"""Records the card and the versions, and refuses anything but an NVIDIA GPU."""

import contextlib
import importlib.metadata
import subprocess

import jax.numpy as jnp

from experiments.gpu_check.report import Report, require
from jaxfront._core._dispatch import compute_capability, default_device
from jaxfront.determinism import describe_environment

_PACKAGES = ("jax-cuda12-plugin", "jax-cuda13-plugin", "torch")
_CARD = "name,driver_version,compute_mode,memory.total,memory.used,power.limit,clocks.max.sm"


def _versions() -> dict[str, str]:
    versions = {}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def _card() -> str | None:
    query = ["nvidia-smi", f"--query-gpu={_CARD}", "--format=csv"]
    try:
        return subprocess.run(query, capture_output=True, text=True, timeout=5, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None


def main(report: Report) -> None:
    with report.check("JAX computes on the CPU" if report.toy else "JAX computes on an NVIDIA GPU"):
        device = default_device()
        require(report.toy or compute_capability(device), f"JAX's default device is {device.device_kind}")
        report.note(
            **describe_environment(),
            **_versions(),
            device=device.device_kind,
            compute_capability=compute_capability(device) or None,
            memory_nbytes=(device.memory_stats() or {}).get("bytes_limit"),
            nvidia_smi=None if report.toy else _card(),
        )
        require(jnp.arange(5).sum() == 10, "it adds wrongly")
