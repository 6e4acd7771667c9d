"""The inner loop of the matrix products: floats on any CPU, and packed integers in x86 assembly.

An integer vector has 32-bit lanes, called words. An int32 word packs four bytes, and a uint32 word two int16.
"""

from collections.abc import Callable

from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

from jaxfront._numba import _llvm
from jaxfront._numba._internals import Context, Signature
from jaxfront._numba._jit import inline
from jaxfront._numba._llvm import I32, Arguments, Lowering, pick
from jaxfront._numba._pointers import Pointer, advance, load
from jaxfront._numba._simd import Vector, VectorType
from jaxfront._numba._target import HAS_AVX2, HAS_AVX512_VNNI, HAS_VNNI, REGISTER_LANES, REGISTERS

HAS_INT8 = HAS_AVX2
"""Whether `multiply_add` takes packed integers."""

SUMS_IN_INT16 = HAS_INT8 and not HAS_VNNI
"""Whether it sums the products of bytes in the two halves of each word, which must not overflow."""

# A tile of 6 vectors, each a panel wide, keeps its products in three quarters of the registers.
TILE = 6
PANEL = REGISTER_LANES * REGISTERS // 8

# At import, since a kernel from the cache is assembled again whenever a new caller links it in.
binding.initialize_native_asmparser()


@intrinsic
def multiply_add(_: object, addend: VectorType, x: types.Type, y: types.Type) -> Lowering:
    """`addend + x * y`. In an int32 lane: the dot product of x's four unsigned bytes and y's signed ones.

    With `SUMS_IN_INT16`, each half of the lane adds up its own two bytes' products, which must fit in 16
    bits, and then wraps round. In a uint32 lane it is the dot product of two signed 16-bit values each.
    """

    def generate(context: Context, b: ir.IRBuilder, signature: Signature, args: Arguments) -> ir.Value:
        if isinstance(addend.dtype, types.Float):
            return _llvm.float_intrinsic(b, "fmuladd", args[1], args[2], args[0])
        return _int8_products(b, args) if addend.dtype.signed else _int16_products(b, args)

    return addend(addend, addend, addend), generate


def _int8_products(b: ir.IRBuilder, args: Arguments) -> ir.Value:
    # Assembly, because the signatures of LLVM's intrinsics differ between its versions, and because LLVM
    # would hold many products at once and run out of registers.
    if SUMS_IN_INT16:
        return _multiply_then_add(b, "vpmaddubsw $4,$3,$1\nvpaddw $1,$0,$0", args)
    lanes = 16 if HAS_AVX512_VNNI else 8
    code = "vpdpbusd $3,$2,$0" if HAS_AVX512_VNNI else "{vex} vpdpbusd $3,$2,$0"
    r = _register_class(lanes)

    def emit(inputs: Arguments) -> ir.Value:
        kind = ir.FunctionType(inputs[0].type, [value.type for value in inputs])
        return b.asm(kind, code, f"={r},0,{r},{r}", inputs, False)

    return _by_register(b, lanes, emit, args)


def _int16_products(b: ir.IRBuilder, args: Arguments) -> ir.Value:
    return _multiply_then_add(b, "vpmaddwd $4,$3,$1\nvpaddd $1,$0,$0", args)


def _multiply_then_add(b: ir.IRBuilder, code: str, args: Arguments) -> ir.Value:
    """Runs `code` on each register. It has the sum in $0, a temporary in $1, and the factors in $3 and $4."""
    register = ir.VectorType(I32, REGISTER_LANES)
    kind = ir.FunctionType(ir.LiteralStructType([register] * 2), [register] * 3)
    r = _register_class(REGISTER_LANES)

    def emit(inputs: Arguments) -> ir.Value:
        return b.extract_value(b.asm(kind, code, f"={r},=&{r},0,{r},{r}", inputs, False), 0)

    return _by_register(b, REGISTER_LANES, emit, args)


@intrinsic
def _add_halves(_: object, sums: VectorType) -> Lowering:
    """The results of `multiply_add` as whole lanes. Only with `SUMS_IN_INT16` is there anything to do."""

    def generate(context: Context, b: ir.IRBuilder, signature: Signature, args: Arguments) -> ir.Value:
        if not SUMS_IN_INT16 or sums.dtype != types.int32:
            return args[0]
        register = ir.VectorType(I32, REGISTER_LANES)
        kind = ir.FunctionType(register, [register] * 2)
        ones = ir.Constant(register, 0x10001)
        r = _register_class(REGISTER_LANES)

        def emit(inputs: Arguments) -> ir.Value:
            return b.asm(kind, "vpmaddwd $2,$1,$0", f"={r},{r},{r}", [inputs[0], ones], False)

        return _by_register(b, REGISTER_LANES, emit, args)

    return sums(sums), generate


def _register_class(lanes: int) -> str:
    """LLVM's constraint for a register. Only AVX-512's instructions reach all 32."""
    return "v" if lanes == 16 else "x"


def _by_register(
    b: ir.IRBuilder, lanes: int, emit: Callable[[Arguments], ir.Value], args: Arguments
) -> ir.Value:
    """Applies `emit` to each run of `lanes` lanes of the vectors `args`."""
    runs = [range(at, at + lanes) for at in range(0, args[0].type.count, lanes)]
    return _llvm.concatenate(b, [emit([pick(b, value, value, run) for value in args]) for run in runs])


@inline
def tile_products(
    tile: Pointer[float], words: int, panel: Pointer[float]
) -> tuple[Vector, Vector, Vector, Vector, Vector, Vector]:
    """The products of a `tile` [words, TILE] and a `panel` [1 + words, PANEL] that opens with biases."""
    p0 = p1 = p2 = p3 = p4 = p5 = load(panel, 0, PANEL)
    for j in range(words):
        left = advance(tile, j * TILE)
        right = load(panel, (j + 1) * PANEL, PANEL)
        p0 = multiply_add(p0, left[0], right)
        p1 = multiply_add(p1, left[1], right)
        p2 = multiply_add(p2, left[2], right)
        p3 = multiply_add(p3, left[3], right)
        p4 = multiply_add(p4, left[4], right)
        p5 = multiply_add(p5, left[5], right)
    return (
        _add_halves(p0),
        _add_halves(p1),
        _add_halves(p2),
        _add_halves(p3),
        _add_halves(p4),
        _add_halves(p5),
    )
