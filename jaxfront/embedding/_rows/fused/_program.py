"""Compiles an optimizer's arithmetic into one loop that updates scattered records in place.

A program is a list of instructions, whose operands number earlier ones. Each stands for a value in every
column of a row, and a truth value is 0 or 1. Every op is one IEEE operation, never fused with the
next, and sums have a fixed order. So a row's bits depend on that row alone, on any CPU.

It goes to LLVM directly, which takes a fiftieth of a second where Numba would take one.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from llvmlite import binding, ir

from jaxfront._numba import _llvm
from jaxfront._numba._internals import alloca_once_value, for_range

# The ops that start a value: the gradient, field number n of the record, and row n of the uniforms.
GRADIENT, FIELD, UNIFORM = "gradient", "field", "uniform"
# The sum of a value over the columns, in every column
SUM = "sum"

_ARITHMETIC = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "neg": "fneg"}
_INTRINSICS = {"sqrt": "sqrt", "abs": "fabs", "max": "maximum", "min": "minimum"}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}
# These have the names and the meanings of JAX's primitives.
ELEMENTWISE = {*_ARITHMETIC, *_INTRINSICS, *_COMPARISONS, "select_n", "sign"}

_LANES = 16
_ROWS_AHEAD = 8
_FLOAT = ir.FloatType()
_INDEX = ir.IntType(64)


class Instruction(NamedTuple):
    op: str
    operands: tuple[int, ...]


class Store(NamedTuple):
    """A field of the record, whose width is `dim` or 1, and the instruction that gives its new value."""

    start: int
    width: int
    value: int


class Program(NamedTuple):
    dim: int
    record_width: int
    values: tuple[Instruction, ...]
    fields: tuple[Store, ...]


def _elementwise(b: ir.IRBuilder, op: str, x: list[ir.Value]) -> ir.Value:
    """Emits one of `ELEMENTWISE`, on vectors of one type."""
    kind = x[0].type
    zero, one = kind(None), kind([_FLOAT(1)] * kind.count)
    if op in _ARITHMETIC:
        return getattr(b, _ARITHMETIC[op])(*x)
    if op in _INTRINSICS:
        return _llvm.float_intrinsic(b, _INTRINSICS[op], *x)
    if op in _COMPARISONS:
        return b.select(b.fcmp_ordered(_COMPARISONS[op], *x), one, zero)
    if op == "select_n":
        return b.select(b.fcmp_ordered("==", x[0], zero), x[1], x[2])
    # What is left is "sign", which keeps a zero or a NaN as it is.
    unless_positive = b.select(b.fcmp_ordered("<", x[0], zero), b.fneg(one), x[0])
    return b.select(b.fcmp_ordered(">", x[0], zero), one, unless_positive)


class _Row:
    """Emits the update of one record."""

    def __init__(
        self,
        builder: ir.IRBuilder,
        program: Program,
        record: ir.Value,
        gradient: ir.Value,
        uniforms: ir.Value,
    ) -> None:
        self._builder = builder
        self._program = program
        self._record = record
        self._gradient = gradient
        self._uniforms = uniforms
        self._numbers: dict[int, ir.Value] = {}
        """The values that are one number for the whole row: sums, and fields of width 1."""

    def _address(self, base: ir.Value, start: int, column: ir.Value, kind: ir.Type) -> ir.Value:
        b = self._builder
        return b.bitcast(b.gep(base, [b.add(column, _INDEX(start))]), kind.as_pointer())

    def _values_at(self, column: ir.Value, lanes: int) -> Callable[[int], ir.Value]:
        """Returns a function that emits a value for the `lanes` columns from `column` on, each once."""
        b = self._builder
        kind = ir.VectorType(_FLOAT, lanes)

        def load(base: ir.Value, start: int) -> ir.Value:
            return b.load(self._address(base, start, column, kind), align=4)

        @functools.cache
        def value(number: int) -> ir.Value:
            op, operands = self._program.values[number]
            if number in self._numbers:
                return _llvm.broadcast(b, self._numbers[number], lanes)
            if op == GRADIENT:
                return load(self._gradient, 0)
            if op == FIELD:
                return load(self._record, self._program.fields[operands[0]].start)
            if op == UNIFORM:
                return load(self._uniforms, operands[0] * self._program.dim)
            return _elementwise(b, op, [value(operand) for operand in operands])

        return value

    def _over_columns(self, emit: Callable[[ir.Value, int], None]) -> None:
        whole, rest = divmod(self._program.dim, _LANES)
        if whole:
            with for_range(self._builder, _INDEX(whole)) as loop:
                emit(self._builder.mul(loop.index, _INDEX(_LANES)), _LANES)
        if rest:
            emit(_INDEX(whole * _LANES), rest)

    def _sum(self, operand: int) -> ir.Value:
        """Adds up each lane, and then halves the lanes."""
        b = self._builder
        kind = ir.VectorType(_FLOAT, _LANES)
        totals = alloca_once_value(b, kind(None))

        def shuffled(vector: ir.Value, picks: list[int]) -> ir.Value:
            return _llvm.pick(b, vector, vector.type(None), picks)

        def add(column: ir.Value, lanes: int) -> None:
            terms = self._values_at(column, lanes)(operand)
            b.store(b.fadd(b.load(totals), shuffled(terms, [min(i, lanes) for i in range(_LANES)])), totals)

        self._over_columns(add)
        total = b.load(totals)
        while half := total.type.count // 2:
            total = b.fadd(shuffled(total, list(range(half))), shuffled(total, list(range(half, 2 * half))))
        return b.extract_element(total, _llvm.I32(0))

    def _store(self, column: ir.Value, lanes: int, width: int) -> None:
        value = self._values_at(column, lanes)
        results = [
            (field.start, value(field.value)) for field in self._program.fields if field.width == width
        ]
        for start, result in results:
            self._builder.store(result, self._address(self._record, start, column, result.type), align=4)

    def emit(self) -> None:
        dim, fields = self._program.dim, self._program.fields
        for number, (op, operands) in enumerate(self._program.values):
            if op == SUM:
                self._numbers[number] = self._sum(operands[0])
            elif op == FIELD and fields[operands[0]].width < dim:
                start = fields[operands[0]].start
                self._numbers[number] = self._builder.load(
                    self._address(self._record, start, _INDEX(0), _FLOAT)
                )
        if dim > 1:  # Narrow fields are read already, and their new values need no later column.
            self._store(_INDEX(0), 1, 1)
        self._over_columns(lambda column, lanes: self._store(column, lanes, dim))


def _module(program: Program) -> ir.Module:
    floats, indices = _FLOAT.as_pointer(), _INDEX.as_pointer()
    kind = ir.FunctionType(ir.VoidType(), [floats, floats, floats, indices, indices, _INDEX])
    function = ir.Function(ir.Module(), kind, "update")
    records, grads, uniforms, slots, positions, count = function.args
    b = ir.IRBuilder(function.append_basic_block())

    def record_and_gradient(i: ir.Value) -> tuple[ir.Value, ir.Value]:
        position = b.load(b.gep(positions, [i]))
        slot = b.load(b.gep(slots, [position]))
        return (
            b.gep(records, [b.mul(slot, _INDEX(program.record_width))]),
            b.gep(grads, [b.mul(position, _INDEX(program.dim))]),
        )

    with for_range(b, count) as loop:
        ahead = b.add(loop.index, _INDEX(_ROWS_AHEAD))
        coming, _ = record_and_gradient(b.select(b.icmp_signed("<", ahead, count), ahead, loop.index))
        width = min(program.record_width, 512)  # The hardware follows a longer record by itself.
        for word in [*range(0, width, 16), width - 1]:
            _llvm.prefetch(b, b.gep(coming, [_INDEX(word)]), to_write=True)
        _Row(b, program, *record_and_gradient(loop.index), uniforms).emit()
    b.ret_void()
    return function.module


class Kernel:
    """A program as machine code. It runs free of the GIL."""

    def __init__(self, program: Program) -> None:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
            cpu=binding.get_host_cpu_name(), features=binding.get_host_cpu_features().flatten(), jit=True
        )
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(str(_module(program))), machine)
        self._engine.finalize_object()
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 5, ctypes.c_int64)
        self._update = signature(self._engine.get_function_address("update"))

    def __call__(
        self,
        records: np.ndarray,
        grads: np.ndarray,
        uniforms: np.ndarray,
        slots: np.ndarray,
        positions: np.ndarray,
    ) -> None:
        """Updates `records[slots[i]]` with `grads[i]`, for each i in `positions`. All are contiguous.

        Args:
            records: `[any, record_width]`, holding float32.
            grads: float32 `[len(slots), dim]`.
            uniforms: float32 `[any, dim]`.
            slots: int64, distinct at `positions`.
            positions: int64.
        """
        self._update(
            *(array.ctypes.data for array in (records, grads, uniforms, slots, positions)), len(positions)
        )
