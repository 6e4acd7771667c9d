"""The kernels that an accelerator's compiler would make of a computation, with their FLOPs and traffic.

The CPU compiler's own figures are of no use: it widens bfloat16 to float32, fuses differently and counts a
loop's body once. The model here is that elementwise operations, slices and gathers fuse into whatever
consumes them, and that products, collectives, loops and custom calls read their operands from memory.
"""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from jaxfront.cost._plan.hlo._graph import Computation, Instruction, arrays, jax_type_name, nbytes

_VIEWS = frozenset({"reshape", "transpose", "bitcast"})
_FUSIBLE = frozenset(
    """abs acos acosh add and asin asinh atan2 atanh bitcast-convert broadcast cbrt ceil clamp compare complex
    concatenate convert cosh cosine count-leading-zeros divide dynamic-slice erf exponential
    exponential-minus-one floor gather imag iota is-finite log log-plus-one logistic maximum minimum mulhi
    multiply negate not or pad popcnt power real reduce-precision remainder reverse round-nearest-afz
    round-nearest-even rsqrt select shift-left shift-right-arithmetic shift-right-logical sign sine sinh slice
    sqrt stochastic-convert subtract tan tanh xor""".split()  # noqa: SIM905
)
_REDUCTIONS = frozenset({"reduce", "reduce-window"})
IN_PLACE = frozenset({"dynamic-update-slice", "scatter"})
# These only name buffers that exist already.
ALIASING = frozenset({"tuple", "get-tuple-element", "opt-barrier"})

# For each instruction whose result is in memory, in order: how many elements it reads of which others.
Fusion = Mapping[Instruction, Mapping[Instruction, int]]


class Kernel(NamedTuple):
    """`nbytes` are read or written. `dtype` is what a product multiplies, as the table of peaks names it."""

    nbytes: int
    flops: int = 0
    dtype: str = ""


def fuse(computation: Computation) -> Fusion:
    """Decides which results reach memory."""
    stored = _stored(computation)
    reads: dict[Instruction, dict[Instruction, int]] = {}
    for one in computation.instructions:
        own_reads = reads.setdefault(one, {})
        for operand in one.operands:
            whole = {operand: sum(array.size for array in arrays(operand.shape))}
            for source, elements in (whole if operand in stored else reads[operand]).items():
                # A slice or a gather reads no more than it gives.
                needed = min(elements, one.array.size) if one.opcode in _FUSIBLE else elements
                own_reads[source] = max(own_reads.get(source, 0), needed)
    return {one: reads[one] for one in computation.instructions if one in stored}


def viewed(instruction: Instruction) -> Instruction:
    """The instruction whose buffer this one shows in another shape or order, or else itself."""
    while instruction.opcode in _VIEWS:
        instruction = instruction.operands[0]
    return instruction


def kernel(one: Instruction, reads: Mapping[Instruction, int]) -> Kernel | None:
    """The work of an instruction that `fuse` keeps and that is no collective."""
    if one.opcode in ALIASING or one.opcode in ("parameter", "constant") or one.bodies:
        return None
    written = nbytes(one.shape)
    if one.opcode in IN_PLACE:
        reads = {source: count for source, count in reads.items() if source is not viewed(one.operands[0])}
        written = (
            2 * nbytes(one.operands[-1].shape) if one.opcode == "scatter" else nbytes(one.operands[1].shape)
        )
    traffic = written + sum(count * source.array.bits // 8 for source, count in reads.items() if count)
    if one.opcode not in ("dot", "ragged-dot", "convolution"):
        return Kernel(traffic)
    return Kernel(traffic, 2 * _multiply_adds(one), _multiplied_type(one))


def _multiplied_type(one: Instruction) -> str:
    if algorithm := re.match(r"dot_(?:any_)?([a-z]+\d+)_", one.attribute("algorithm") or ""):
        name = algorithm[1]
    else:
        name = max((operand.array for operand in one.operands[:2]), key=lambda array: array.bits).dtype
        if name == "f32" and "highest" not in (one.attribute("operand_precision") or ""):
            name = "tf32"
    return {"f8": "fp8", "f4": "fp4", "u8": "int8"}.get(name[:2]) or jax_type_name(name)


def _stored(computation: Computation) -> set[Instruction]:
    """The instructions whose results reach memory."""
    broadcasts: set[Instruction] = set()  # Results that come from far less data than they hold.
    for one in computation.instructions:
        derived = one.opcode in _FUSIBLE | _VIEWS and broadcasts.issuperset(one.operands)
        if derived or one.opcode in ("broadcast", "constant"):
            broadcasts.add(one)

    stored: set[Instruction] = set()
    wanted = {viewed(computation.root)}  # Those that some user reads from memory.
    consumers: dict[Instruction, set[Instruction]] = {}  # The kernels that would compute each result.
    for one in reversed(computation.instructions):
        kernels = set().union(*(consumers[user] for user in computation.users[one]))
        # To repeat an operation in several kernels pays only if it reads no more than its result would take.
        is_dear_to_repeat = (
            len(kernels) > 1 and len(set(one.operands) - broadcasts) > 1 and "slice" not in one.opcode
        )
        if one.opcode not in _VIEWS and (one.opcode not in _FUSIBLE or one in wanted or is_dear_to_repeat):
            stored.add(one)
        consumers[one] = {one} if one in stored else kernels
        if one.opcode in IN_PLACE:
            wanted.add(viewed(one.operands[0]))
        elif one.opcode not in _FUSIBLE and one.opcode not in _VIEWS and one.opcode not in _REDUCTIONS:
            wanted.update(map(viewed, one.operands))
    return stored


def _multiply_adds(one: Instruction) -> int:
    left, right = (operand.array for operand in one.operands[:2])
    if one.opcode == "dot":
        return one.array.size * math.prod(left.dims[axis] for axis in one.integers("lhs_contracting_dims"))
    if one.opcode == "ragged-dot":
        bound = [
            axis for kind in ("contracting", "batch", "group") for axis in one.integers(f"rhs_{kind}_dims")
        ]
        return left.size * math.prod(size for axis, size in enumerate(right.dims) if axis not in bound)
    labels = re.split("_|->", str(one.attribute("dim_labels")))
    image, window, output = (
        dict(zip(letters, array.dims, strict=True))
        for letters, array in zip(labels, (left, right, one.array), strict=True)
    )
    # As `count_flops` counts a convolution.
    taps = (math.prod(sorted((image[a], window[a], output[a]))[:2]) for a in output if a.isdigit())
    return output["b"] * output["f"] * window["i"] * math.prod(taps)
