"""Tries an optimizer, and refuses one that would be wrong on the few rows of each batch."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var

from jaxfront._core._errors import InputError
from jaxfront.embedding._types import Array

PROBE_ROWS = 256  # Past the size from which optax factors a matrix's state.
# A probe takes some steps with the counters at each of these, for optimizers that have phases.
_COUNTS = (0, 100, 10_000, 2**30)
_STEPS = 3
_CYCLE_STEPS = 16
_TRACED_ROWS = 4099  # A prime, so that an array's size says whether it has the rows' axis.

_State = tuple[list[jax.Array], list[jax.Array]]


def coupled(cause: str) -> InputError:
    return InputError(
        f"The optimizer cannot be applied row by row: {cause}. Transform the gradients in your step before "
        "table.update (clip_by_global_norm, for one), and give the table an element-wise optimizer."
    )


def _is_counter(array: Array) -> bool:
    return array.dtype in (np.int32, np.int64)


def _advanced(shared: Sequence[Array], count: int) -> list[Array]:
    """The shared leaves, with the counters `count` steps later."""
    return [
        np.asarray(np.asarray(leaf) + count, leaf.dtype) if _is_counter(leaf) else leaf for leaf in shared
    ]


def _agree(ones: Sequence[Array], others: Sequence[Array]) -> bool:
    return all(map(np.array_equal, ones, others))


def _has_rows(variable: Var | Literal) -> bool:
    return math.prod(getattr(variable.aval, "shape", ())) % _TRACED_ROWS == 0


def _reduced_over_rows(traced: Jaxpr | ClosedJaxpr, inputs: Sequence[bool]) -> list[bool]:
    """Which outputs derive from a reduction over the rows, given which inputs do."""
    jaxpr = traced.jaxpr if isinstance(traced, ClosedJaxpr) else traced
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(variables: Sequence[Var | Literal]) -> list[bool]:
        return [not isinstance(each, Literal) and known.get(each, False) for each in variables]

    for equation in jaxpr.eqns:
        given = read(equation.invars)
        name, params = equation.primitive.name, equation.params
        if name == "cond":
            branches = (_reduced_over_rows(branch, given[1:]) for branch in params["branches"])
            outputs = [given[0] or any(each) for each in zip(*branches, strict=True)]
        elif name != "scan" and (inner := params.get("jaxpr", params.get("call_jaxpr"))) is not None:
            outputs = _reduced_over_rows(inner, given)
        else:
            reads_rows = any(map(_has_rows, equation.invars))
            outputs = [any(given) or (reads_rows and not _has_rows(each)) for each in equation.outvars]
        known.update(zip(equation.outvars, outputs, strict=True))
    return read(jaxpr.outvars)


class Probe(NamedTuple):
    """An optimizer as functions of the rows followed by their own state, and of the shared state."""

    start: Callable[[np.ndarray], _State]
    step: Callable[..., _State]
    dim: int

    def _after_steps(self, size: int, watched: slice, others: float) -> list[np.ndarray]:
        """The fields of a few fixed rows after some steps among rows whose gradients are near `others`."""
        ours, theirs = np.random.default_rng(0), np.random.default_rng(1)
        rows = np.full((size, self.dim), 0 if others == 0 else 3, np.float32)
        # Half of the watched rows start at zero, where the smallest update shows.
        rows[watched] = ours.normal(size=(8, self.dim)) * (np.arange(8) % 2)[:, None]
        found = []
        noise = (others * theirs.normal(size=(size, self.dim))).astype(np.float32)
        for count in _COUNTS:
            values, shared = self.start(rows)
            shared = jax.device_put(_advanced(shared, count))
            for _ in range(_STEPS):
                grads = noise.copy()
                grads[watched] = ours.normal(size=(8, self.dim))
                values, shared = self.step(values, shared, grads)
            found += [np.asarray(array)[watched] for array in values]
        return found

    def refuse_coupled_rows(self) -> None:
        """Which rows share a batch, and how it is padded, must not change any of them."""
        alone = self._after_steps(PROBE_ROWS // 2, slice(0, 8), 0)
        for others in (1e12, math.nan):
            for one, other in zip(alone, self._after_steps(PROBE_ROWS, slice(100, 108), others), strict=True):
                if not np.allclose(one, other, rtol=1e-4, atol=0, equal_nan=True):
                    raise coupled(
                        "a row's update depends on other rows, their number or its place among them"
                    )

    def refuse_reductions(self) -> None:
        """Finds what no small trial can, such as a bound on the norm that only a large batch reaches."""
        rows = jax.ShapeDtypeStruct((_TRACED_ROWS, self.dim), np.float32)
        values, shared = jax.eval_shape(self.start, rows)
        jaxpr = jax.make_jaxpr(self.step)(values, shared, rows)
        state = [False] * (len(values) + len(shared))
        for _ in range(len(shared) + 1):  # A reduction may pass through the shared state, a leaf a step.
            state = _reduced_over_rows(jaxpr, [*state, False])
            if any(state[: len(values)]):
                raise coupled("a row's update depends on a sum or other reduction over all rows")

    def _actions(self, values: list[jax.Array], shared: Sequence[Array], steps: int) -> str:
        """What each step does with its gradient: applies it ("a"), holds it in the state ("h"), or drops it.

        It ends early at two in a row that apply it, as the first two of most optimizers do.
        """
        random = np.random.default_rng(0)
        shared = jax.device_put(list(shared))
        actions = ""
        while len(actions) < steps and not actions.endswith("aa"):
            grads = random.standard_normal(values[0].shape, np.float32)
            opposite, _ = self.step(values, shared, -grads)
            values, shared = self.step(values, shared, grads)
            if not _agree(values[:1], opposite[:1]):
                actions += "a"
            else:
                actions += "d" if _agree(values[1:], opposite[1:]) else "h"
        return actions

    def _cycles(self) -> Iterator[bool]:
        """For each of some runs, whether it held gradients back for every k-th step."""
        values, shared = self.start(np.zeros((PROBE_ROWS // 2, self.dim), np.float32))
        if len(values) == 1 or not shared:
            return
        # It must happen twice, since a very short schedule from zero to zero does it once.
        yield bool(re.search("hah+a", self._actions(values, shared, _CYCLE_STEPS)))
        # A counter at -2 is about to end a cycle of any length. The others are past the start of a warm-up.
        for count in (2, *_COUNTS[1:]):
            for number in np.flatnonzero(list(map(_is_counter, shared))):
                later = _advanced(shared, count)
                later[number] = np.full_like(later[number], -2)
                yield "hah" in self._actions(values, later, 4)

    def refuse_accumulation(self) -> None:
        """The cycle is the table's, so a row that misses its last batch would lose its gradients."""
        if any(self._cycles()):
            raise InputError(
                "The optimizer cannot be applied row by row: it holds gradients back for a later step, as "
                "MultiSteps and apply_every do, and a row that is not in that step's batch would lose them. "
                "Give the table the inner optimizer, and make one step of several batches with "
                "table.update([batch, ...], [grads, ...]), which adds their gradients up."
            )
