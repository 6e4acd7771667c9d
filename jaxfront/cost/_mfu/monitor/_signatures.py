"""Counts a function's FLOPs once for each signature with which it is called."""

import math
from collections.abc import Callable, Hashable, Mapping
from contextlib import nullcontext
from typing import NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from jaxfront.cost._mfu.flops._arrays import is_array
from jaxfront.cost._mfu.flops._count import FlopCount
from jaxfront.cost._mfu.flops._trace import count_call
from jaxfront.cost._mfu.flops._user_state import StoresResultsError, nnx_objects, refusing_stored_tracers

_MOST_SIGNATURES = 512


class Untraced(NamedTuple):
    """Stands for the count of a function that cannot be traced."""

    reason: str


_NOT_TRACED = Untraced("it is not traced")


def is_jitted(fn: Callable[..., object]) -> bool:
    return isinstance(fn, jax.stages.Wrapped)


class Call(NamedTuple):
    """The flattened `(args, kwargs)` of a call."""

    leaves: list[object]
    structure: PyTreeDef
    key: Hashable  # The structure, the arrays' shapes and types, and all other values but numbers.
    is_traced: bool

    @classmethod
    def of(cls, args: tuple[object, ...], kwargs: Mapping[str, object]) -> "Call":
        leaves, structure = jax.tree.flatten((args, kwargs))
        kinds = set(map(type, leaves))  # Cheaper than testing each leaf.
        arrays = {kind for kind in kinds if issubclass(kind, jax.Array | np.ndarray)}
        keys = [(leaf.shape, leaf.dtype) if type(leaf) in arrays else _leaf_key(leaf) for leaf in leaves]
        is_traced = any(issubclass(kind, jax.core.Tracer) for kind in kinds)
        return cls(leaves, structure, (structure, *keys), is_traced)


class _Variants(NamedTuple):
    """The counts for one key, by the values of the numbers that the count depends on."""

    static: list[int]  # Those numbers' indices among the leaves.
    counts: dict[tuple[object, ...], FlopCount | Untraced]


class Signatures:
    """A Python number belongs to the signature only if it is static, so a step counter costs no new count.

    With no `fn`, nothing is traced, and all calls are alike.
    """

    def __init__(self, fn: Callable[..., object] | None) -> None:
        self._fn = fn
        # Whether tracing runs Python code that `jax.jit` would not have traced anyway.
        self.may_store = fn is not None and not is_jitted(fn)
        self._known: dict[Hashable, _Variants] = {}
        self._size = 0

    def known(self, call: Call) -> FlopCount | Untraced | None:
        """What `count` returned for this signature, if it was asked."""
        if self._fn is None:
            return _NOT_TRACED if self._size else None
        variants = self._known.get(call.key)
        if variants is None:
            return None
        return variants.counts.get(tuple(call.leaves[i] for i in variants.static))

    def count(self, call: Call) -> FlopCount | Untraced:
        """Traces the function for this signature, and keeps the count."""
        if self._fn is None:
            self._size = 1
            return _NOT_TRACED
        if self._size == _MOST_SIGNATURES:
            self._known.clear()
            self._size = 0
        numbers = [i for i, leaf in enumerate(call.leaves) if _is_number(leaf)]
        variants = self._known.get(call.key)
        static = variants.static if variants else []
        count = self._trace(call, static)
        if numbers and not variants and _unknowns(count):
            # A traced number also hides the length of a `fori_loop` that it bounds.
            fixed = self._trace(call, numbers)
            if _unknowns(fixed) < _unknowns(count):
                count = fixed
                static = self._static(call, numbers, _unknowns(fixed))
        variants = self._known.setdefault(call.key, _Variants(static, {}))
        variants.counts[tuple(call.leaves[i] for i in static)] = count
        self._size += 1
        return count

    def _static(self, call: Call, numbers: list[int], unknowns: float) -> list[int]:
        """Which of `numbers` are static, given that at least one is."""
        static = numbers
        for place in numbers:
            rest = [i for i in static if i != place]
            if rest and _unknowns(self._trace(call, rest)) <= unknowns:
                static = rest
        return static

    def _trace(self, call: Call, static: list[int]) -> FlopCount | Untraced:
        assert self._fn is not None
        if self.may_store and nnx_objects(self._fn):
            return Untraced("it holds a Flax NNX object that is not among its arguments")
        traced = [
            i
            for i, leaf in enumerate(call.leaves)
            if (is_array(leaf) or _is_number(leaf)) and i not in static
        ]
        try:
            with refusing_stored_tracers(self._fn, call.leaves) if self.may_store else nullcontext():
                return count_call(self._fn, call.structure, call.leaves, traced)
        except StoresResultsError:
            raise
        except Exception as error:  # Anything may come of tracing. A real fault shows in the real call.
            return Untraced(f"tracing it raised {type(error).__name__}")


def _unknowns(count: FlopCount | Untraced) -> float:
    """How many operations are missing from it."""
    return math.inf if isinstance(count, Untraced) else len(count.uncounted)


def _is_number(leaf: object) -> bool:
    return isinstance(leaf, int | float | np.number) and not isinstance(leaf, bool)


def _leaf_key(leaf: object) -> object:
    """Its part of a `Call.key`, which can be hashed."""
    if _is_number(leaf):
        return type(leaf)
    if is_array(leaf):
        return leaf.shape, leaf.dtype
    try:
        hash(leaf)
    except TypeError:
        return type(leaf)
    return leaf
