"""Multiplying and adding `_simd`'s vectors: floats on any CPU, and packed integers in x86 assembly."""

from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

from jaxfront._numba import _llvm
from jaxfront._numba._llvm import I32, pick
from jaxfront._numba._target import HAS_AVX512, HAS_PAIRS, HAS_VNNI, HAS_WIDE_VNNI, REGISTER_LANES

# At import, since a kernel from Numba's cache is assembled again whenever a new caller links it in.
binding.initialize_native_asmparser()


def _by_register(b: Any, lanes: int, emit: Callable[..., Any], *args: Any) -> Any:
    """Applies `emit` to each run of `lanes` lanes of the vectors `args`."""
    runs = [range(at, at + lanes) for at in range(0, args[0].type.count, lanes)]
    return _llvm.concatenate(b, [emit(*(pick(b, value, value, run) for value in args)) for run in runs])


@intrinsic
def multiply_add(_: Any, addend: Any, x: Any, y: Any) -> Any:
    """`addend + x * y`. In an int32 lane: the dot product of x's four unsigned bytes and y's signed ones.

    With `HAS_PAIRS`, each half of the lane adds up its own two bytes' products, which must fit in 16 bits,
    and then wraps round. A uint32 lane holds two signed 16-bit values instead, which needs `HAS_INT8` too.
    """

    def generate(context: Any, b: Any, signature: Any, args: Any) -> Any:
        if isinstance(addend.dtype, types.Float):
            return _llvm.float_intrinsic(b, "fmuladd", args[1], args[2], args[0])
        return _byte_products(b, *args) if addend.dtype.signed else _short_products(b, *args)

    return addend(addend, addend, addend), generate


def _short_products(b: Any, *args: Any) -> Any:
    code, (lanes, r) = "vpmaddwd $4,$3,$1\nvpaddd $1,$0,$0", (16, "v") if HAS_AVX512 else (8, "x")
    return _by_register(b, lanes, lambda *inputs: _multiply_then_add(b, code, r, inputs), *args)


def _multiply_then_add(b: Any, code: str, r: str, inputs: Any) -> Any:
    register = inputs[0].type
    kind = ir.FunctionType(ir.LiteralStructType([register] * 2), [register] * 3)
    return b.extract_value(b.asm(kind, code, f"={r},=&{r},0,{r},{r}", inputs, False), 0)


def _byte_products(b: Any, *args: Any) -> Any:
    # Assembly, because the signatures of LLVM's intrinsics differ between its versions, and because LLVM
    # would hold many products at once and run out of registers.
    wide = HAS_WIDE_VNNI or (HAS_AVX512 and HAS_PAIRS)
    register, r = ir.VectorType(I32, 16 if wide else 8), "v" if wide else "x"

    def emit(*inputs: Any) -> Any:
        if HAS_VNNI:
            code = ("" if wide else "{vex} ") + "vpdpbusd $3,$2,$0"
            return b.asm(ir.FunctionType(register, [register] * 3), code, f"={r},0,{r},{r}", inputs, False)
        return _multiply_then_add(b, "vpmaddubsw $4,$3,$1\nvpaddw $1,$0,$0", r, inputs)

    return _by_register(b, register.count, emit, *args)


@intrinsic
def joined(_: Any, sums: Any) -> Any:
    """The results of `multiply_add` as whole lanes. Only with `HAS_PAIRS` is there anything to do."""

    def generate(context: Any, b: Any, signature: Any, args: Any) -> Any:
        if not HAS_PAIRS or sums.dtype != types.int32:
            return args[0]
        register = ir.VectorType(I32, REGISTER_LANES)
        kind, ones = ir.FunctionType(register, [register] * 2), ir.Constant(register, 0x10001)
        operands = "=v,v,v" if HAS_AVX512 else "=x,x,x"
        return _by_register(
            b, register.count, lambda x: b.asm(kind, "vpmaddwd $2,$1,$0", operands, [x, ones], False), *args
        )

    return sums(sums), generate
