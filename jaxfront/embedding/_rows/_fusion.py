"""Translates an optimizer's step into a program for `jaxfront.embedding._rows._row_program`.

Through XLA, an update copies its records out, reads and writes them again, and copies them back. The
program touches each once. The step's jaxpr is split in two: what depends on a row becomes the program, and
the rest (constants, schedules, bias corrections) stays with XLA and gives the program its uniforms.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxfront._numba._threads import Team
from jaxfront.embedding._cache._interface import Field
from jaxfront.embedding._host._records import in_shares
from jaxfront.embedding._rows._row_program import ELEMENTWISE, FIELD, GRADIENT, SUM, UNIFORM, Kernel, Program


class Untranslatable(Exception):
    """The step does something to rows that a program has no op for."""


class _Translation:
    def __init__(self, rows: int, dim: int, gradient: Any, fields: Sequence[Any]) -> None:
        self._shapes = {(rows,), (rows, 1), (rows, dim)}
        self.values: list[tuple[Any, ...]] = []
        self.uniforms: list[Any] = []
        """The jaxpr's variables and literals that are uniforms 1, 2... Uniform 0 is the number 1."""
        self._per_row: dict[Any, int] = {}
        self._define(gradient, self._emit(GRADIENT))
        for number, variable in enumerate(fields):
            self._define(variable, self._emit(FIELD, number))

    def _emit(self, op: str, *operands: int) -> int:
        self.values.append((op, *operands))
        return len(self.values) - 1

    def _define(self, variable: Any, value: int) -> None:
        if variable.aval.shape not in self._shapes or variable.aval.dtype not in (np.float32, np.bool_):
            raise Untranslatable(str(variable.aval))
        self._per_row[variable] = value

    def is_per_row(self, atom: Any) -> bool:
        return isinstance(atom, core.Var) and atom in self._per_row

    def value_of(self, atom: Any) -> int:
        if self.is_per_row(atom):
            return self._per_row[atom]
        self.uniforms.append(atom)
        return self._emit(UNIFORM, len(self.uniforms))

    def add(self, equation: Any) -> None:
        result = self._result(equation, *map(self.value_of, equation.invars))
        self._define(equation.outvars[0], result)

    def _result(self, equation: Any, a: int, *others: int) -> int:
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
            return self._emit(SUM, a) if equation.invars[0].aval.shape[1] > 1 else a
        raise Untranslatable(name)


class FusedStep:
    """`step(values, shared, grads) -> (values, shared)` as a kernel. It may raise `Untranslatable`."""

    def __init__(
        self, step: Callable[..., Any], fields: Sequence[Field], shared: list[jax.Array], rows: int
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
        left_to_xla = []
        for equation in jaxpr.eqns:
            if any(map(translation.is_per_row, equation.invars)):
                translation.add(equation)
            else:
                left_to_xla.append(equation)
        results, new_shared = jaxpr.outvars[: len(fields)], jaxpr.outvars[len(fields) :]
        if any(map(translation.is_per_row, new_shared)):
            raise Untranslatable("shared state that depends on the rows")
        stores = tuple(
            (field.start, field.width, translation.value_of(result))
            for field, result in zip(fields, results, strict=True)
        )
        width = sum(field.width for field in fields)
        self._kernel = Kernel(Program(dim, width, tuple(translation.values), stores))

        rest = jaxpr.replace(eqns=left_to_xla, outvars=[*translation.uniforms, *new_shared])
        evaluate, count = core.jaxpr_as_fun(core.ClosedJaxpr(rest, traced.consts)), len(translation.uniforms)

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
        self, uniforms: np.ndarray, records: np.ndarray, lines: np.ndarray, grads: np.ndarray, team: Team
    ) -> None:
        """Updates `records[lines]` in place, skipping lines of -1."""
        if len(positions := np.flatnonzero(lines >= 0)):
            update = functools.partial(self._kernel, records, grads, uniforms, lines)
            in_shares(team, len(positions), records.shape[1], lambda part: update(positions[part]))


def _first_row(value: Any, dim: int) -> jax.Array:
    """A uniform is a number, one for each row, or a matrix. The probe has shown its rows to be alike."""
    array = jnp.asarray(value).astype(jnp.float32)
    return jnp.broadcast_to(array[0] if array.ndim else array, (dim,))
