"""The shell of a plan: traces a function for a mesh that is not there, and has a child process partition it.

Only text crosses to the child, so the function may be any closure and its module is not imported again.
"""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import mlir, partial_eval
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh, NamedSharding

from jaxfront._core._errors import InputError, whole_number
from jaxfront._io.store._atomic import writing_to
from jaxfront.cost._mfu._flops import FlopCount, count_device_kernels, count_jaxpr, is_array

_CHILD = Path(__file__).with_name("_partition_child.py")
_FRAME = re.compile(r"\s+@\s+0x|\*\*\* ")
_CALLBACKS = ("debug_print", "debug_callback", "pure_callback", "io_callback", "buffer_callback")
_PLATFORMS = {"TPU": "tpu", "AMD": "rocm", "NVIDIA": "cuda", "Tesla": "cuda", "A100": "cuda"}


class Partitioned(NamedTuple):
    """`hlo` is one device's program, in the types as written. `flops` are over all devices.

    `kernel_flops` are one device's in Pallas kernels, which `hlo` does not show. `uses_host` says that some
    arrays lie in host memory.
    """

    hlo: str
    flops: FlopCount
    kernel_flops: FlopCount
    uses_host: bool


def as_mesh(mesh: Mapping[str, int] | AbstractMesh | Mesh, args: Sequence[Any] = ()) -> AbstractMesh | Mesh:
    """A bare shape stands for the arguments' mesh if that has the shape, or else takes its axes' types."""
    if isinstance(mesh, AbstractMesh | Mesh) and not mesh.empty:
        return mesh
    if not isinstance(mesh, Mapping) or not mesh or not all(isinstance(axis, str) for axis in mesh):
        raise InputError(
            f"mesh is {mesh!r}; give each axis's size, such as {{'data': 64, 'model': 8}}, or a mesh."
        )
    sizes = tuple(whole_number(f"The size of axis {axis!r}", mesh[axis], minimum=1) for axis in mesh)
    types = dict.fromkeys(mesh, AxisType.Auto)
    for leaf in jax.tree.leaves(args):
        if isinstance(sharding := getattr(leaf, "sharding", None), NamedSharding):
            theirs = sharding.mesh
            if (tuple(theirs.axis_names), tuple(theirs.axis_sizes)) == (tuple(mesh), sizes):
                return theirs
            types.update(zip(theirs.axis_names, theirs.axis_types, strict=True))
    return AbstractMesh(sizes, tuple(mesh), axis_types=tuple(types[axis] for axis in mesh))


def partition(
    fn: Callable[..., Any], args: Sequence[Any], mesh: AbstractMesh | Mesh, device_kind: str
) -> Partitioned:
    platform = next((name for maker, name in _PLATFORMS.items() if device_kind.startswith(maker)), "cpu")
    meshes = [mesh]
    if isinstance(mesh, AbstractMesh) and mesh.abstract_device is None and platform != "cpu":
        # Pallas asks the mesh for its device. A function that holds the mesh itself refuses this copy.
        device = AbstractDevice(device_kind, None, "tpu" if platform == "tpu" else "gpu")
        meshes.insert(
            0, AbstractMesh(mesh.axis_sizes, mesh.axis_names, mesh.axis_types, abstract_device=device)
        )
    for attempt in meshes:
        try:
            program, flops, kernel_flops = _lower(fn, args, attempt, platform)
            break
        except Exception as error:
            if attempt is mesh or "mesh" not in str(error).lower():
                raise InputError(_refusal(fn, mesh, error)) from error
    if "@CustomSPMDPartitioning" in program:
        raise InputError(
            "The function uses custom_partitioning, as cuDNN attention does, whose Python rules cannot "
            "follow it to the compiler's process; call that operation inside jax.shard_map."
        )
    return Partitioned(partition_in_child(program, mesh.size), flops, kernel_flops, "pinned_host" in program)


def _lower(
    fn: Callable[..., Any], args: Sequence[Any], mesh: AbstractMesh | Mesh, platform: str
) -> tuple[str, FlopCount, FlopCount]:
    with _current(mesh):
        jitted = fn if isinstance(fn, jax.stages.Wrapped) else jax.jit(fn)
        traced = jitted.trace(*jax.tree.map(lambda leaf: _abstract(leaf, mesh), tuple(args)))
        traced = getattr(traced, "traced", traced)  # Flax's nnx.jit wraps it.
        jaxpr = getattr(traced.jaxpr, "jaxpr", traced.jaxpr)
        rules: Any = tuple((primitive, _as_custom_call) for primitive in set(_callbacks(jaxpr)))
        options = (
            {"_private_parameters": mlir.LoweringParameters(override_lowering_rules=rules)} if rules else {}
        )
        lowered = traced.lower(lowering_platforms=(platform,), **options)
        # A product whose result nothing uses would count as the model's work and take no time.
        used, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
        return lowered.as_text(debug_info=True), count_jaxpr(used), count_device_kernels(used)


def _callbacks(jaxpr: Any) -> Iterator[core.Primitive]:
    for equation in jaxpr.eqns:
        if equation.primitive.name in _CALLBACKS:
            yield equation.primitive
        for inner in core.jaxprs_in_params(equation.params):
            yield from _callbacks(inner)


def _as_custom_call(context: mlir.LoweringRuleContext, *operands: Any, **_: Any) -> Any:
    """JAX lowers a callback only for a backend that is here. One with no result costs the device nothing."""
    context.set_tokens_out(context.tokens_in)
    return jax.ffi.ffi_lowering("callback")(context, *operands) if context.avals_out else []


def partition_in_child(program: str, devices: int) -> str:
    """From StableHLO text to HLO text. A crash of the compiler ends only the child."""
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
        "TF_CPP_MIN_LOG_LEVEL": "2",
    }
    # Flags for a GPU's plugin would be unknown there, and those for dumps would move ours.
    environment.pop("XLA_FLAGS", None)
    # Not by JAX's flag, which newer versions keep and ignore.
    partitioner = "gspmd" if "mhlo.sharding" in program and "sdy.mesh" not in program else "shardy"
    with tempfile.TemporaryDirectory(prefix="jaxfront-plan-") as name:
        folder = Path(name)
        with writing_to(folder):
            (folder / "program.mlir").write_text(program, encoding="utf-8")
        command = [sys.executable, "-P", str(_CHILD), name, str(devices), partitioner]
        child = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
        if (folder / "partitioned.hlo").exists():
            return (folder / "partitioned.hlo").read_text(encoding="utf-8", errors="replace")
        if (folder / "error.txt").exists():
            cause = _one_line((folder / "error.txt").read_text(encoding="utf-8"))
            raise InputError(f"XLA cannot partition the function for {devices} devices: {cause}")
    ending = f"by signal {-child.returncode}" if child.returncode < 0 else f"with status {child.returncode}"
    # A native stack's frames would crowd out the cause, which comes before them.
    lines = [line for line in child.stderr.decode(errors="replace").splitlines() if not _FRAME.match(line)]
    output = " ".join(lines).strip()[-2000:] or "nothing, as when memory runs out"
    raise ChildProcessError(f"The process that partitions the function ended {ending}. It printed: {output}")


@contextlib.contextmanager
def _current(mesh: AbstractMesh | Mesh) -> Iterator[None]:
    """Makes `mesh` the one that a bare `PartitionSpec` refers to.

    `jit` resolves its own specs only against a mesh of devices. Tracing and lowering merely count those, so
    where there are too few, one stands for all.
    """
    concrete = mesh
    if isinstance(mesh, AbstractMesh):
        present = jax.devices()
        devices = present[: mesh.size] if len(present) >= mesh.size else present[:1] * mesh.size
        concrete = Mesh(np.reshape(np.array(devices), mesh.axis_sizes), mesh.axis_names, mesh.axis_types)
    assert isinstance(concrete, Mesh)
    with jax.set_mesh(concrete), jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        yield


def _abstract(leaf: Any, mesh: AbstractMesh | Mesh) -> Any:
    """Keeps an array's shape, type, `PartitionSpec` and place in host memory, and moves it to `mesh`."""
    if not is_array(leaf) or isinstance(leaf, np.generic):  # A NumPy scalar may be a static argument.
        return leaf
    old, sharding = getattr(leaf, "sharding", None), None
    if isinstance(old, NamedSharding):
        memory_kind = old.memory_kind if old.memory_kind == "pinned_host" else None
        sharding = NamedSharding(mesh, old.spec, memory_kind=memory_kind)
    weak_type = getattr(leaf, "weak_type", False)
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding, weak_type=weak_type)


def _refusal(fn: Callable[..., Any], mesh: AbstractMesh | Mesh, error: Exception) -> str:
    cause = f"{type(error).__name__}: {_one_line(error)}"
    message = f"{getattr(fn, '__name__', 'fn')} cannot be lowered for the mesh {dict(mesh.shape)}. {cause}"
    if any(sign in cause for sign in ("incompatible devices", "context mesh", "device_assignment")):
        message += (
            " If the function holds a mesh of its own, give that as mesh=, or write its shardings as bare "
            "PartitionSpecs, which follow the plan's mesh."
        )
    return message


def _one_line(text: object) -> str:
    words = " ".join(str(text).split())
    return (words if len(words) <= 600 else words[:600] + " ..").removesuffix(".") + "."
