"""What `plan` reads: the user's file, which it imports, and perhaps measured collectives."""

import contextlib
import dataclasses
import functools
import hashlib
import sys
import traceback
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxfront import cost
from jaxfront._core._errors import InputError, positive_number
from jaxfront._jobs.plan._options import PlanOptions, target_of
from jaxfront._run._job import sha256_of
from jaxfront._run.options._collectives import network_of, points_of, profile_without_flags

_UNLISTED_TYPES = ("int16", "int32", "int64", "uint16", "uint32", "uint64", "complex64", "complex128")


class PlanInput:
    """The user's code runs only when the `plan` is asked for, and so after the workdir has had its say."""

    def __init__(self, options: PlanOptions) -> None:
        self._options = options
        self.target = target_of(options)
        self._profile = None
        if options.data:
            self._profile = profile_without_flags(options.data, as_written=bool(options.as_written))

    def sha256(self) -> str:
        code = hashlib.sha256(self.target.path.read_bytes()).hexdigest()
        points = None if self._profile is None else points_of(self._profile)
        return sha256_of([code, self.target.function, self._options.arguments, points])

    @functools.cached_property
    def plan(self) -> cost.Plan:
        options = self._options
        path, function, shape = self.target
        device = _device(options)
        analytical = network_of(options)
        with _imported(path) as module:
            step = _named(module, function, "function", "Give the name of a function at its top level")
            mesh = shape or _named(
                module, str(options.mesh), "mesh", "Give a mesh's name, or a shape such as data=8"
            )
            remedy = "Add a tuple of the step's arguments, as ShapeDtypeStructs"
            args = _named(module, options.arguments, "arguments", remedy)
            if callable(args):
                mesh = cost.as_mesh(mesh)
                with _users_code(path, f"{options.arguments}(mesh)"):
                    args = args(mesh)
            if not isinstance(args, tuple | list):
                raise InputError(
                    f"{options.arguments} gives a {type(args).__name__}. Give a tuple of the arguments."
                )
            return cost.plan(
                step,
                *args,
                mesh=mesh,
                device=device,
                profile=self._profile,
                analytical=analytical,
                devices_per_node=options.devices_per_node,
                efficiency=options.efficiency,
                model_flops=options.model_flops,
            )


def _device(options: PlanOptions) -> cost.DeviceSpec | str:
    """The named device, with the figures that the flags give in place of the published ones."""
    kind = str(options.device)
    figures: dict[str, Any] = {}
    if options.peak_flops is not None:
        peak = positive_number("--peak_flops", options.peak_flops)
        figures["flops"] = dict.fromkeys((*cost.PEAK_TYPES, *_UNLISTED_TYPES), peak)
    if options.memory_bandwidth is not None:
        gigabytes_per_second = positive_number("--memory_bandwidth", options.memory_bandwidth)
        figures["memory_bytes_per_second"] = gigabytes_per_second * 1e9
    if options.memory_size is not None:
        figures["memory_nbytes"] = int(positive_number("--memory_size", options.memory_size) * 2**30)
    if len(figures) == 3:
        return cost.DeviceSpec(kind=kind, **figures)
    if figures and kind in cost.DEVICE_KINDS:
        return dataclasses.replace(cost.device_spec(kind), **figures)
    return kind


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
    search_path = list(sys.path)
    command_line = sys.argv
    skips_bytecode = sys.dont_write_bytecode
    sys.dont_write_bytecode = True  # Python would miss an edit that keeps a module's size and second.
    sys.path[:0] = [str(path.resolve().parent), str(Path.cwd())]
    sys.modules[module.__name__] = module
    sys.argv = [str(path)]
    try:
        with contextlib.redirect_stdout(sys.stderr):
            with _users_code(path, "Importing the file"):
                exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
            yield module
    finally:
        sys.path[:] = search_path
        sys.argv = command_line
        sys.dont_write_bytecode = skips_bytecode
        del sys.modules[module.__name__]


def _named(module: types.ModuleType, name: str, flag: str, remedy: str) -> Any:
    if name not in vars(module):
        raise InputError(f"{module.__file__} defines no {name!r}, which --{flag} names. {remedy}.")
    return vars(module)[name]
