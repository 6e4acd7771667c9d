"""Translates an optimizer's step into a program for `_program`.

Through XLA, an update copies its records out, reads and writes them again, and copies them back. The
program touches each once. The step's jaxpr is split in two: what depends on a row becomes the program, and
the rest (constants, schedules, bias corrections) stays with XLA and gives the program its uniforms: the
values that are the same for every row.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxfront._numba._threads import ThreadPool
from jaxfront.embedding._records._fields import Field
from jaxfront.embedding._records._moves import in_parallel
from jaxfront.embedding._rows.fused._program import (
    ELEMENTWISE,
    FIELD,
    GRADIENT,
    SUM,
    UNIFORM,
    Instruction,
    Kernel,
    Program,
    Store,
)


class Untranslatable(Exception):
    """The step does something to rows that a program has no op for."""


def _array_type(atom: core.Var | core.Literal) -> jax.core.ShapedArray:
    if not isinstance(atom.aval, jax.core.ShapedArray):
        raise Untranslatable(str(atom.aval))
    return atom.aval


class _Translation:
    def __init__(self, rows: int, dim: int, gradient: core.Var, fields: Sequence[core.Var]) -> None:
        self._shapes = {(rows,), (rows, 1), (rows, dim)}
        self.values: list[Instruction] = []
        self.uniforms: list[core.Var | core.Literal] = []
        """The jaxpr's variables and literals that are uniforms 1, 2... Uniform 0 is the number 1."""
        self._per_row: dict[core.Var, int] = {}
        self._define(gradient, self._emit(GRADIENT))
        for number, variable in enumerate(fields):
            self._define(variable, self._emit(FIELD, number))

    def _emit(self, op: str, *operands: int) -> int:
        self.values.append(Instruction(op, operands))
        return len(self.values) - 1

    def _define(self, variable: core.Var, value: int) -> None:
        kind = _array_type(variable)
        if kind.shape not in self._shapes or kind.dtype not in (np.float32, np.bool_):
            raise Untranslatable(str(kind))
        self._per_row[variable] = value

    def is_per_row(self, atom: core.Var | core.Literal) -> bool:
        return isinstance(atom, core.Var) and atom in self._per_row

    def value_of(self, atom: core.Var | core.Literal) -> int:
        if isinstance(atom, core.Var) and atom in self._per_row:
            return self._per_row[atom]
        self.uniforms.append(atom)
        return self._emit(UNIFORM, len(self.uniforms))

    def translate(self, equations: Sequence[core.JaxprEqn]) -> list[core.JaxprEqn]:
        """Takes the equations that depend on a row, and returns the others."""
        others = []
        for equation in equations:
            if any(map(self.is_per_row, equation.invars)):
                result = self._result(equation, *map(self.value_of, equation.invars))
                self._define(equation.outvars[0], result)
            else:
                others.append(equation)
        return others

    def _result(self, equation: core.JaxprEqn, a: int, *others: int) -> int:
        name, params = equation.primitive.name, equation.params
        if name in ELEMENTWISE and (name != "select_n" or len(others) == 2):
            return self._emit(name, a, *others)
        # Among the shapes that a value may have, these move nothing.
        if name in ("broadcast_in_dim", "reshape", "squeeze", "copy"):
            return a
        if name == "convert_element_type" and params["new_dtype"] == np.float32:
            return a
        if name == "integer_pow" and params["y"] == 1:
            return a
        if name == "square" or (name == "integer_pow" and params["y"] == 2):
            return self._emit("mul", a, a)
        if name == "rsqrt":
            return self._emit("div", self._emit(UNIFORM, 0), self._emit("sqrt", a))
        if name == "reduce_sum" and tuple(params["axes"]) == (1,):
            return self._emit(SUM, a) if _array_type(equation.invars[0]).shape[1] > 1 else a
        raise Untranslatable(name)


class FusedStep:
    """`step(values, shared, grads) -> (values, shared)` as a kernel. It may raise `Untranslatable`."""

    def __init__(
        self, step: Callable[..., object], fields: Sequence[Field], shared: list[jax.Array], rows: int
    ) -> None:
        dim = fields[0].width
        rows += rows == dim  # So that a shape tells the two axes apart.
        values = [jax.ShapeDtypeStruct((rows, field.width), field.dtype) for field in fields]
        with jax.disable_jit():  # This inlines the calls that `jax.numpy` makes.
            traced = jax.make_jaxpr(step)(values, shared, values[0])
        jaxpr = traced.jaxpr
        if jaxpr.effects:
            raise Untranslatable("a side effect")
        translation = _Translation(rows, dim, jaxpr.invars[-1], jaxpr.invars[: len(fields)])
        left_to_xla = translation.translate(jaxpr.eqns)
        results, new_shared = jaxpr.outvars[: len(fields)], jaxpr.outvars[len(fields) :]
        if any(map(translation.is_per_row, new_shared)):
            raise Untranslatable("shared state that depends on the rows")
        stores = tuple(
            Store(field.start, field.width, translation.value_of(result))
            for field, result in zip(fields, results, strict=True)
        )
        width = sum(field.width for field in fields)
        self._kernel = Kernel(Program(dim, width, tuple(translation.values), stores))

        rest = jaxpr.replace(eqns=left_to_xla, outvars=[*translation.uniforms, *new_shared])
        evaluate = core.jaxpr_as_fun(core.ClosedJaxpr(rest, traced.consts))
        count = len(translation.uniforms)

        def uniforms_and_shared(shared: list[jax.Array]) -> tuple[jax.Array, list[jax.Array]]:
            unused = [jnp.zeros(value.shape, value.dtype) for value in values]
            outputs = evaluate(*unused, *shared, unused[0])
            return jnp.stack([_first_row(value, dim) for value in (1, *outputs[:count])]), outputs[count:]

        self._advance = jax.jit(uniforms_and_shared)

    @functools.cached_property
    def _constant_uniforms(self) -> np.ndarray:
        return np.asarray(self._advance([])[0])

    def begin(self, shared: list[jax.Array]) -> tuple[np.ndarray, list[jax.Array]]:
        """Returns one step's uniforms, and the shared state after it."""
        if not shared:
            return self._constant_uniforms, []
        uniforms, shared = self._advance(shared)
        return np.asarray(uniforms), shared

    def apply(
        self,
        uniforms: np.ndarray,
        records: np.ndarray,
        slots: np.ndarray,
        grads: np.ndarray,
        threads: ThreadPool,
    ) -> None:
        """Updates `records[slots]` in place, skipping slots of -1."""
        if len(positions := np.flatnonzero(slots >= 0)):
            update = functools.partial(self._kernel, records, grads, uniforms, slots)
            in_parallel(threads, len(positions), records.shape[1], lambda part: update(positions[part]))


def _first_row(value: jax.typing.ArrayLike, dim: int) -> jax.Array:
    """A uniform is a number, one for each row, or a matrix. The probe has shown its rows to be alike."""
    array = jnp.asarray(value).astype(jnp.float32)
    return jnp.broadcast_to(array[0] if array.ndim else array, (dim,))
