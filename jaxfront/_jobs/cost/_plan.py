"""`jaxfront plan`."""

import contextlib
import dataclasses
import hashlib
import os
import re
import sys
import traceback
import types
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxfront._core._errors import InputError, positive_number
from jaxfront._jobs.cost._collective import AsWrittenFlags, absolute_paths, points_of, profile_without_flags
from jaxfront._jobs.cost._network import NetworkFlags, network_of
from jaxfront._run._calculation import Calculation, Findings, calculate, sha256_of
from jaxfront._run._command import Command, Outcome, WorkdirFlags
from jaxfront._run.options._flags import Role, option

if TYPE_CHECKING:
    from jaxfront.cost import Profile

_UNLISTED_TYPES = ("int16", "int32", "int64", "uint16", "uint32", "uint64", "complex64", "complex128")


def _stored(name: str) -> Any:
    """A flag of the network, which here decides the result."""
    return option(None, Role.RESULT, NetworkFlags.__dataclass_fields__[name].metadata["help"])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(AsWrittenFlags, NetworkFlags, WorkdirFlags):
    intra_node_bandwidth: float | None = _stored("intra_node_bandwidth")
    intra_node_latency: float | None = _stored("intra_node_latency")
    inter_node_bandwidth: float | None = _stored("inter_node_bandwidth")
    inter_node_latency: float | None = _stored("inter_node_latency")

    function: str | None = option(None, Role.INPUT, "The step, as FILE.py:NAME. The file is imported.")
    arguments: str = option(
        "arguments",
        Role.INPUT,
        "The name, in that file, of the step's arguments: a tuple, or a function of the mesh that gives one.",
    )
    mesh: str | None = option(
        None,
        Role.RESULT,
        "Such as data=64,model=8, with the axis within a node last; or a mesh's name in the file.",
    )
    device: str | None = option(None, Role.RESULT, "As JAX names it, such as 'NVIDIA H100 80GB HBM3'.")
    data: str | None = option(None, Role.INPUT, "Measured collectives: a saved profile, or a table of them.")
    devices_per_node: int | None = option(
        None, Role.RESULT, "Default: the most that --data has on one node.", lower_bound=1
    )
    efficiency: float = option(1.0, Role.RESULT, "The share of the peak that products reach.")
    model_flops: float | None = option(None, Role.RESULT, "MFU's numerator for one step. Default: counted.")
    peak_flops: float | None = option(None, Role.RESULT, "Dense FLOP/s, for every type. Default: published.")
    memory_bandwidth: float | None = option(None, Role.RESULT, "In GB/s. Default: published.")
    memory_size: float | None = option(None, Role.RESULT, "In GiB. Default: published.")


def _mesh_shape(text: str) -> dict[str, int]:
    axes = [re.fullmatch(r"\s*([^\s=]+)\s*=\s*([1-9][0-9]{0,8})\s*", part) for part in text.split(",")]
    shape = {axis[1]: int(axis[2]) for axis in axes if axis}
    if len(shape) < len(axes):
        raise InputError(
            f"--mesh={text!r} is not a shape. Name and size each axis once, as in data=64,model=8."
        )
    return shape


def _device(flags: Flags) -> Any:
    from jaxfront import cost
    from jaxfront.cost._mfu._devices import BY_KIND, TYPES

    figures: dict[str, Any] = {}
    if flags.peak_flops is not None:
        figures["flops"] = dict.fromkeys(
            (*TYPES, *_UNLISTED_TYPES), positive_number("--peak_flops", flags.peak_flops)
        )
    if flags.memory_bandwidth is not None:
        figures["memory_bytes_per_second"] = (
            positive_number("--memory_bandwidth", flags.memory_bandwidth) * 1e9
        )
    if flags.memory_size is not None:
        figures["memory_nbytes"] = int(positive_number("--memory_size", flags.memory_size) * 2**30)
    if len(figures) == 3:
        return cost.DeviceSpec(kind=str(flags.device), **figures)
    if figures and flags.device in BY_KIND:
        return dataclasses.replace(cost.device_spec(flags.device), **figures)
    return flags.device


@contextlib.contextmanager
def _users_code(path: Path, doing: str) -> Iterator[None]:
    """Reports its errors as bad input, with the line."""
    try:
        yield
    except (Exception, SystemExit) as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        where = f"{path}, line {lines[-1]}" if lines else path
        raise InputError(f"{doing} failed ({where}): {type(error).__name__}: {error}") from error


@contextlib.contextmanager
def _imported(path: Path) -> Iterator[types.ModuleType]:
    """Runs a file as a module that can import its neighbours. What it prints goes to standard error."""
    module = types.ModuleType("_jaxfront_planned")
    module.__file__ = str(path)
    search_path, command_line, skips_bytecode = list(sys.path), sys.argv, sys.dont_write_bytecode
    sys.dont_write_bytecode = True  # Python would miss an edit that keeps a module's size and second.
    sys.path[:0] = [str(path.resolve().parent), str(Path.cwd())]
    sys.modules[module.__name__], sys.argv = module, [str(path)]
    try:
        with contextlib.redirect_stdout(sys.stderr):
            with _users_code(path, "Importing the file"):
                exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
            yield module
    finally:
        sys.path[:], sys.argv, sys.dont_write_bytecode = search_path, command_line, skips_bytecode
        del sys.modules[module.__name__]


def _named(module: types.ModuleType, name: str, flag: str, remedy: str) -> Any:
    if name not in vars(module):
        raise InputError(f"{module.__file__} defines no {name!r}, which --{flag} names. {remedy}.")
    return vars(module)[name]


def _check(flags: Flags) -> tuple[Path, str, dict[str, int] | None]:
    """Returns the file, the step's name in it, and the mesh's shape unless the file has the mesh."""
    file, _, name = (flags.function or "").rpartition(":")
    if not file or not name.isidentifier():
        raise InputError(
            f"--function is {flags.function or 'missing'}. Give a file and a name, as in model.py:step."
        )
    if not (path := Path(file)).is_file():
        raise InputError(f"--function names {file}, which is not a file.")
    if not flags.mesh or not flags.device:
        raise InputError("Give both --mesh, such as data=64,model=8, and --device, such as 'NVIDIA H200'.")
    return path, name, None if flags.mesh.isidentifier() else _mesh_shape(flags.mesh)


def _planned(flags: Flags, profile: "Profile | None") -> Findings:
    from jaxfront import cost
    from jaxfront.cost._plan._partition import as_mesh

    path, name, shape = _check(flags)
    device, analytical = _device(flags), network_of(flags)
    with _imported(path) as module:
        step = _named(module, name, "function", "Give the name of a function at its top level")
        mesh = shape or _named(
            module, str(flags.mesh), "mesh", "Give a mesh's name, or a shape such as data=8"
        )
        args = _named(
            module, flags.arguments, "arguments", "Add a tuple of the step's arguments, as ShapeDtypeStructs"
        )
        if callable(args):
            mesh = as_mesh(mesh)
            with _users_code(path, f"{flags.arguments}(mesh)"):
                args = args(mesh)
        if not isinstance(args, tuple | list):
            raise InputError(
                f"{flags.arguments} gives a {type(args).__name__}. Give a tuple of the arguments."
            )
        plan = cost.plan(
            step,
            *args,
            mesh=mesh,
            device=device,
            profile=profile,
            analytical=analytical,
            devices_per_node=flags.devices_per_node,
            efficiency=flags.efficiency,
            model_flops=flags.model_flops,
        )
    bounds = {"step_seconds": plan.step_seconds._asdict(), "mfu": plan.mfu._asdict()}
    return Findings({**dataclasses.asdict(plan), **bounds}, str(plan).split("\n"))


def calculation(flags: Flags) -> Calculation:
    """The function may import and read anything, so a stored plan is always made again and compared."""
    path, name, _ = _check(flags)
    profile = profile_without_flags(flags.data, as_written=bool(flags.as_written)) if flags.data else None

    def sha256() -> str:
        code = hashlib.sha256(path.read_bytes()).hexdigest()
        return sha256_of([code, name, flags.arguments, None if profile is None else points_of(profile)])

    return Calculation(
        command="plan",
        options=dataclasses.replace(
            flags, function=f"{os.path.abspath(path)}:{name}", data=flags.data and absolute_paths(flags.data)
        ),
        source=f"{flags.function}, with {flags.data}" if flags.data else str(flags.function),
        sha256=sha256,
        run=lambda: _planned(flags, profile),
        runs_user_code=True,
    )


def _run(flags: Flags) -> Outcome:
    return Outcome(*calculate(calculation(flags), flags.workdir)[:2])


COMMAND = Command(
    "plan",
    (),
    "Give a sharded function's collectives, memory, step time and MFU on a cluster that you do not have.",
    "jaxfront plan --function=model.py:step --mesh=data=8 --device='NVIDIA H200' --data=profile.json",
    Flags,
    _run,
    _check,
)
