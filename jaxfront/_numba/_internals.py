"""The only module that uses Numba's private interfaces.

Everything else keeps to `numba`, `numba.types`, `numba.extending` and llvmlite. Before the ceiling on Numba's
version in `setup.cfg` is raised, this is the file to check against the new release.
"""

import pickle
from collections.abc import Callable, Sequence
from typing import NamedTuple, ParamSpec, Protocol

from llvmlite import ir
from numba import typeof, types
from numba._dispatcher import compute_fingerprint
from numba.core.base import BaseContext as Context
from numba.core.caching import NullCache
from numba.core.cgutils import alloca_once, alloca_once_value, for_range, raw_memcpy
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import CompileResult, Flags, compile_extra
from numba.core.registry import cpu_target
from numba.core.serialize import dumps
from numba.core.typing import Signature
from numba.cpython.unsafe.numbers import leading_zeros

__all__ = [
    "NO_REFERENCE_COUNTS",
    "ArrayFields",
    "CodeStore",
    "Context",
    "Signature",
    "alloca_once",
    "alloca_once_value",
    "array_fields",
    "compile_inline",
    "for_range",
    "leading_zeros",
    "raw_memcpy",
    "set_cache",
    "specialise",
    "target_features",
]

_Arguments = ParamSpec("_Arguments")

NO_REFERENCE_COUNTS = {"_nrt": False}
"""The option of `numba.njit` that leaves out its runtime, and with it all counting and allocating."""


def target_features() -> list[str]:
    """The features of the CPU that Numba compiles for, such as `+avx2` and `-avx512f`."""
    _, _, features = cpu_target.target_context.codegen().magic_tuple()
    return str(features).split(",")


class ArrayFields(NamedTuple):
    """An array as an intrinsic sees it."""

    data: ir.Value
    shape: ir.Value
    itemsize: ir.Value


def array_fields(context: Context, builder: ir.IRBuilder, kind: types.Array, array: ir.Value) -> ArrayFields:
    """Unpacks an intrinsic's argument `array`, whose Numba type is `kind`."""
    fields = context.make_array(kind)(context, builder, array)
    return ArrayFields(fields.data, fields.shape, fields.itemsize)


class _LinkOnlyLibrary(JITCodeLibrary):
    """IR that is only ever linked into other functions. Numba would optimise and assemble it too."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def compile_inline(
    function: Callable[..., object], arguments: Sequence[types.Type]
) -> tuple[Signature, Callable[[Context, ir.IRBuilder, Signature, Sequence[ir.Value]], ir.Value]]:
    """`function` as an intrinsic for these types of `arguments`: its signature, and what emits a call."""
    flags = Flags()
    flags.error_model = "numpy"
    flags.nrt = False
    flags.forceinline = flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    target = cpu_target.target_context
    library = _LinkOnlyLibrary(target.codegen(), function.__name__)
    compiled = compile_extra(cpu_target.typing_context, target, function, arguments, None, flags, {}, library)

    def generate(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        context.add_linking_libs([library])
        return context.call_internal(builder, compiled.fndesc, signature, args)

    return compiled.signature, generate


_entry_points: dict[tuple[object, bytes], Callable[..., int]] = {}


def specialise(
    kernel: Callable[_Arguments, int], *args: _Arguments.args, **kwargs: _Arguments.kwargs
) -> Callable[_Arguments, int]:
    """`kernel` for the types of `args`. Its calls check no types, so they must pass exactly those.

    Numba's own check of a few named tuples holds the GIL for microseconds, which short tasks would notice.
    """
    key = kernel, compute_fingerprint(args)  # type: ignore[arg-type]
    if key not in _entry_points:
        _entry_points[key] = kernel.compile(tuple(typeof(arg) for arg in args))  # type: ignore[attr-defined]
    return _entry_points[key]


class CodeStore(Protocol):
    """Keeps a function's machine code. A `variant` names the arguments' types and the CPU."""

    def load(self, variant: str) -> bytes | None:
        """What was saved for `variant`, if it still holds. It is unpickled, so it must be trusted."""

    def save(self, variant: str, code: bytes) -> None: ...


def set_cache(dispatcher: Callable[..., object], store: CodeStore) -> None:
    """Makes a function of `numba.njit` ask `store` before it compiles, and tell it afterwards."""
    vars(dispatcher)["_cache"] = _Cache(store)


class _Cache(NullCache):
    def __init__(self, store: CodeStore) -> None:
        self._store = store

    def load_overload(self, signature: Signature, context: Context) -> CompileResult | None:
        context.refresh()
        code = self._store.load(ascii((signature, context.codegen().magic_tuple())))
        return None if code is None else CompileResult._rebuild(context, *pickle.loads(code))

    def save_overload(self, signature: Signature, compiled: CompileResult) -> None:
        if not compiled.library.has_dynamic_globals:  # Those are addresses in this process.
            self._store.save(ascii((signature, compiled.codegen.magic_tuple())), dumps(compiled._reduce()))
