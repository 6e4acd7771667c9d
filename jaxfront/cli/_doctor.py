"""`jaxfront doctor`."""

import dataclasses
import importlib.metadata
from typing import TYPE_CHECKING

from jaxfront._core._errors import InputError
from jaxfront._run._outcome import Outcome, Results
from jaxfront._run.options._flags import Role, option
from jaxfront._run.options._shared import OutputFlags
from jaxfront.cli._command import Command

if TYPE_CHECKING:
    import jax

    from jaxfront.determinism import Verdict

_VERSIONS = ("jaxfront", "python", "jax", "jaxlib", "flax", "optax", "numpy", "numba")
_CUDA_PLUGINS = ("jax-cuda12-plugin", "jax-cuda13-plugin")
_DTYPES = ("float32", "bfloat16", "float16")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Flags(OutputFlags):
    invariance: bool = option(
        True, Role.INVOCATION, "Check the plain and the invariant ops on this hardware."
    )
    strict: bool = option(
        True,
        Role.INVOCATION,
        "Exit with status 1 if a kernel fails its check, an invariant op depends on its batch, or a run does "
        "not repeat.",
    )
    dtypes: str = option(
        "float32,bfloat16", Role.INVOCATION, f"The types to check them in: any of {','.join(_DTYPES)}."
    )

    def __post_init__(self) -> None:
        if not set(self.checked_dtypes) <= set(_DTYPES):
            raise InputError(f"--dtypes is {self.dtypes!r}. Give any of {','.join(_DTYPES)}.")

    @property
    def checked_dtypes(self) -> list[str]:
        return list(dict.fromkeys(name.strip() for name in self.dtypes.split(",")))


def _plugin_versions() -> dict[str, str]:
    found = ((name, importlib.metadata.distributions(name=name)) for name in _CUDA_PLUGINS)
    return {name: first.version for name, copies in found if (first := next(iter(copies), None))}


def _describe_device(device: "jax.Device") -> Results:
    from jaxfront._core._dispatch import compute_capability, default_device

    return {
        "id": device.id,
        "platform": device.platform,
        "kind": device.device_kind,
        "compute_capability": compute_capability(device) or None,
        "memory_nbytes": (device.memory_stats() or {}).get("bytes_limit"),
        "default": device == default_device(),
    }


def _survey(dtypes: list[str]) -> Results:
    """Whether each op keeps its bits at any batch size. Plain ops need not."""
    from jaxfront import determinism

    def described(verdict: "Verdict") -> Results:
        return {"passed": verdict.passed, "batch_size": verdict.batch_size, "reason": verdict.reason}

    check = determinism.check_device(dtypes)
    by_dtype = {
        dtype: {
            name: {"plain": described(check.plain[dtype][name]), "invariant": described(verdict)}
            for name, verdict in ops.items()
        }
        for dtype, ops in check.invariant.items()
    }
    return {
        "passed": check.passed,
        "batch_sizes": check.batch_sizes,
        "ops_by_dtype": by_dtype,
        "repeatable": described(check.repeatable),
    }


def _device_line(device: Results) -> str:
    facts = [device["kind"]]
    if device["compute_capability"]:
        facts.append(f"compute capability {device['compute_capability']}")
    if device["memory_nbytes"]:
        facts.append(f"{device['memory_nbytes'] / 2**30:.1f} GiB for JAX")
    if device["default"]:
        facts.append("the default")
    return f"  {device['platform']}:{device['id']:<6} {', '.join(facts)}"


def _invariance_lines(survey: Results) -> list[str]:
    def cell(found: Results) -> str:
        return "same bits" if found["passed"] else f"differs at batch size {found['batch_size']}"

    sizes = " and ".join(map(str, survey["batch_sizes"]))
    repeatable = survey["repeatable"]
    lines, failed = [], []
    for dtype, ops in survey["ops_by_dtype"].items():
        lines += [
            f"Batch invariance, in {dtype} at batch sizes {sizes}",
            f"  {'':<12} {'plain':<26} invariant",
        ]
        lines += [f"  {name:<12} {cell(op['plain']):<26} {cell(op['invariant'])}" for name, op in ops.items()]
        failed += [f"{name} in {dtype}" for name, op in ops.items() if not op["invariant"]["passed"]]
    lines += [
        "Repeatability, over runs and compilations",
        f"  {'scatter, dot':<12} {'same bits' if repeatable['passed'] else repeatable['reason']}",
    ]
    if failed:
        lines.append(
            "An invariant op depends on its batch here, so do not rely on it with this JAX and device: "
            f"{', '.join(failed)}."
        )
    if not repeatable["passed"]:
        lines.append("Runs do not repeat here. See whether XLA_FLAGS turns off the flags that make them.")
    return lines


def _summary(report: Results) -> list[str]:
    system, model, cores = report["host"].values()
    lines = [
        "Versions",
        *(f"  {name:<10} {version or 'not installed'}" for name, version in report["versions"].items()),
        "Devices",
        f"  {'host':<10} {system}, {cores} cores of {model or 'unknown type'}",
        *map(_device_line, report["devices"]),
        "Implementations",
        *(f"  {name:<10} {op['implementation']}, since {op['reason']}" for name, op in report["ops"].items()),
        "XLA flags",
        *(f"  {flag}" for flag in report["xla_flags"].split()),
        *(_invariance_lines(report["invariance"]) if report["invariance"] else ()),
    ]
    if report["failed_kernels"]:
        lines.append(
            f"Kernels failed their check, so XLA runs instead: {', '.join(report['failed_kernels'])}."
        )
    on_cpu = all(device["platform"] == "cpu" for device in report["devices"])
    if on_cpu and not report["versions"].keys() & _CUDA_PLUGINS:
        lines.append("JAX has no CUDA plugin here. For an NVIDIA GPU, install the cuda12 or cuda13 extra.")
    return lines


def _run(flags: _Flags) -> Outcome:
    import jax

    from jaxfront import determinism, embedding, kmeans

    try:
        devices = jax.local_devices()
    except (RuntimeError, AssertionError) as error:  # JAX asserts when it skips every platform it was given.
        raise InputError(
            f"JAX {jax.__version__} cannot start ({str(error) or 'it found no device'}). "
            "Check the driver, or unset JAX_PLATFORMS."
        ) from error
    environment = determinism.describe_environment()
    survey = _survey(flags.checked_dtypes) if flags.invariance else None
    choices = {"embedding": embedding.choose_implementation(), "kmeans": kmeans.choose_implementation()}
    failed_kernels = [name for name, choice in choices.items() if choice.failed_check]
    passed = not failed_kernels and (survey is None or survey["passed"])
    report = {
        "passed": passed,
        "versions": {name: environment[name] for name in _VERSIONS} | _plugin_versions(),
        "host": {name: environment[name] for name in ("system", "cpu_model", "cpu_count")},
        "devices": [_describe_device(device) for device in devices],
        "ops": {
            name: {"implementation": choice.implementation, "reason": choice.reason}
            for name, choice in choices.items()
        },
        "failed_kernels": failed_kernels,
        "xla_flags": environment["xla_flags"],
        "invariance": survey,
    }
    return Outcome(report, _summary(report), int(flags.strict and not passed))


COMMAND = Command(
    "doctor",
    (),
    "Print versions, devices and each op's implementation, and check batch invariance here.",
    "jaxfront doctor --json",
    _Flags,
    _run,
)
