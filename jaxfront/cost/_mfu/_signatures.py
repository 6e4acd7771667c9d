"""Counts a function's FLOPs once for each signature with which it is called."""

import math
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxfront.cost._mfu._flops import FlopCount, count_call, is_array
from jaxfront.cost._mfu._side_effects import StoresResults, holds_nnx_object, refusing_stored_tracers

_MOST_SIGNATURES = 512
_NOT_TRACED = "it is not traced"


def is_jitted(fn: Callable[..., Any]) -> bool:
    return isinstance(fn, jax.stages.Wrapped)


class Call(NamedTuple):
    """The flattened `(args, kwargs)` of a call."""

    leaves: list[Any]
    structure: Any
    outline: Hashable  # The structure, the arrays' shapes and types, and all other values but numbers.
    is_traced: bool

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Call":
        leaves, structure = jax.tree.flatten((args, kwargs))
        kinds = set(map(type, leaves))  # Cheaper than testing each leaf.
        arrays = {kind for kind in kinds if issubclass(kind, jax.Array | np.ndarray)}
        outlines = [(leaf.shape, leaf.dtype) if type(leaf) in arrays else _outline(leaf) for leaf in leaves]
        is_traced = any(issubclass(kind, jax.core.Tracer) for kind in kinds)
        return cls(leaves, structure, (structure, *outlines), is_traced)


class _Variants(NamedTuple):
    """The counts for one outline, by the values of the numbers that the count depends on."""

    static: list[int]
    counts: dict[tuple[Any, ...], FlopCount | str]


class Signatures:
    """A Python number belongs to the signature only if it is static, so a step counter costs no new count.

    Args:
        fn: with None, nothing is traced, and all calls are alike.

    Attributes:
        may_store: whether tracing runs Python code that `jax.jit` would not have traced anyway.
    """

    def __init__(self, fn: Callable[..., Any] | None) -> None:
        self._fn = fn
        self.may_store = fn is not None and not is_jitted(fn)
        self._known: dict[Hashable, _Variants] = {}
        self._size = 0

    def known(self, call: Call) -> FlopCount | str | None:
        """What `count` returned for this signature, if it was asked."""
        if self._fn is None:
            return _NOT_TRACED if self._size else None
        variants = self._known.get(call.outline)
        return variants and variants.counts.get(tuple(call.leaves[i] for i in variants.static))

    def count(self, call: Call) -> FlopCount | str:
        """The count or, if the function cannot be traced, the reason."""
        if self._fn is None:
            self._size = 1
            return _NOT_TRACED
        if self._size == _MOST_SIGNATURES:
            self._known.clear()
            self._size = 0
        numbers = [i for i, leaf in enumerate(call.leaves) if _is_number(leaf)]
        variants = self._known.get(call.outline)
        static = variants.static if variants else []
        count = self._trace(call, static)
        if numbers and not variants and _doubts(count):
            # A traced number also hides the length of a `fori_loop` that it bounds.
            fixed = self._trace(call, numbers)
            if _doubts(fixed) < _doubts(count):
                count, static = fixed, self._static(call, numbers, _doubts(fixed))
        variants = self._known.setdefault(call.outline, _Variants(static, {}))
        variants.counts[tuple(call.leaves[i] for i in static)] = count
        self._size += 1
        return count

    def _static(self, call: Call, numbers: list[int], doubts: float) -> list[int]:
        """Which of `numbers` are static, given that at least one is."""
        static = numbers
        for place in numbers:
            rest = [i for i in static if i != place]
            if rest and _doubts(self._trace(call, rest)) <= doubts:
                static = rest
        return static

    def _trace(self, call: Call, static: list[int]) -> FlopCount | str:
        assert self._fn is not None
        if self.may_store and holds_nnx_object(self._fn):
            return "it holds a Flax NNX object that is not among its arguments"
        traced = [
            i
            for i, leaf in enumerate(call.leaves)
            if (is_array(leaf) or _is_number(leaf)) and i not in static
        ]
        try:
            with refusing_stored_tracers(self._fn, call.leaves) if self.may_store else nullcontext():
                return count_call(self._fn, call.structure, call.leaves, traced)
        except StoresResults:
            raise
        except Exception as error:  # Anything may come of tracing. A real fault shows in the real call.
            return f"tracing it raised {type(error).__name__}"


def _doubts(count: FlopCount | str) -> float:
    return math.inf if isinstance(count, str) else len(count.uncounted)


def _is_number(leaf: object) -> bool:
    return isinstance(leaf, int | float | np.number) and not isinstance(leaf, bool)


def _outline(leaf: Any) -> Any:
    if _is_number(leaf):
        return type(leaf)
    if is_array(leaf):
        return leaf.shape, leaf.dtype
    try:
        hash(leaf)
    except TypeError:
        return type(leaf)
    return leaf
