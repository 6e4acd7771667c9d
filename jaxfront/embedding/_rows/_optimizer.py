"""Runs the user's optax optimizer on some rows of a table, with each row's state stored beside it."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._memory import require_memory
from jaxfront._core._types import PyTree
from jaxfront.embedding._records._fields import Field
from jaxfront.embedding._rows._probe import PROBE_ROWS, Probe, coupled
from jaxfront.embedding._rows.fused._translation import FusedStep, Untranslatable
from jaxfront.embedding._types import Array

_OTHER_ROWS = 4099  # A second number of rows, to see which shapes follow it


class Optimizer(Protocol):
    """What the table uses of an `optax.GradientTransformation`."""

    def init(self, params: jax.Array, /) -> PyTree: ...

    def update(self, updates: jax.Array, state: PyTree, params: jax.Array, /) -> tuple[PyTree, PyTree]: ...


class StateLeaf(NamedTuple):
    """One array of the optimizer's state. A per-row leaf's shape leaves out the rows' axis."""

    path: str
    shape: tuple[int, ...]
    dtype: np.dtype
    per_row: bool

    @property
    def stored_dtype(self) -> str:
        """The 32-bit type that holds every value of this leaf."""
        if jnp.issubdtype(self.dtype, jnp.floating):
            return "float32"
        return "int32" if jnp.issubdtype(self.dtype, jnp.signedinteger) else "uint32"


def _failure(call: str, error: Exception) -> InputError:
    return InputError(
        f"optimizer.{call} failed: {str(error).partition(chr(10))[0]}. Give an optimizer that takes a plain "
        "array of rows, and needs nothing else."
    )


def _describe_state(optimizer: Optimizer, dim: int) -> tuple[list[StateLeaf], jax.tree_util.PyTreeDef]:
    """Tells the per-row leaves from the table's own by how their shapes follow the number of rows."""
    few, many = (
        jax.eval_shape(optimizer.init, jax.ShapeDtypeStruct((rows, dim), jnp.float32))
        for rows in (PROBE_ROWS, _OTHER_ROWS)
    )
    with_paths, structure = jax.tree_util.tree_flatten_with_path(few)
    leaves = []
    for (path, small), large in zip(with_paths, jax.tree.leaves(many), strict=True):
        name = jax.tree_util.keystr(path)
        per_row = small.shape != large.shape
        if per_row and (small.shape[0], large.shape) != (PROBE_ROWS, (_OTHER_ROWS, *small.shape[1:])):
            raise coupled(f"its state{name} does not have one entry for each row")
        if per_row and small.dtype.itemsize > 4:
            raise InputError(f"The optimizer's state{name} is {small.dtype}. Use a type of at most 32 bits.")
        leaves.append(StateLeaf(name, small.shape[per_row:], small.dtype, per_row))
    return leaves, structure


def _record_fields(dim: int, leaves: Sequence[StateLeaf]) -> list[Field]:
    fields = [Field(0, dim, "float32")]
    for leaf in leaves:
        if leaf.per_row:
            fields.append(
                Field(fields[-1].start + fields[-1].width, math.prod(leaf.shape), leaf.stored_dtype)
            )
    return fields


class RowOptimizer:
    """A pure step on the fields of some records. State that is not per row, like Adam's count, is `shared`.

    Attributes:
        leaves: The arrays of the optimizer's state.
        fields: A record's parts: the row, and then each leaf that is per row.
        initial_shared: The other leaves, as they start.
        step: The step through XLA.
        fused: The same as a CPU program, if that was asked for and can express it.
    """

    def __init__(self, optimizer: Optimizer, dim: int, *, fuse: bool) -> None:
        if not (callable(getattr(optimizer, "init", None)) and callable(getattr(optimizer, "update", None))):
            raise InputError(f"optimizer is {optimizer!r}. Give an optax optimizer, like optax.adagrad(0.1).")
        self._optimizer = optimizer
        self._dim = dim
        try:
            self.leaves, self._structure = _describe_state(optimizer, dim)
        except (TypeError, AttributeError) as error:
            raise _failure("init(rows)", error) from error
        self.fields = _record_fields(dim, self.leaves)
        self.row_field = self.fields[0]
        self.record_width = sum(field.width for field in self.fields)
        # A probe holds its rows, their noise and gradients, and their records.
        nbytes = 4 * PROBE_ROWS * (3 * dim + self.record_width)
        require_memory(nbytes, f"Trying the optimizer on rows of {dim:,} values", "give a smaller dim")
        self.step = jax.jit(self._step)
        self._start = jax.jit(self._initial)
        with jax.debug_nans(False), jax.debug_infs(False):
            rows = np.random.default_rng(0).standard_normal((PROBE_ROWS, dim), np.float32)
            values, self.initial_shared = self._start(rows)
            state = _as_records(values)[:, dim:]
            self._constant_state = state[0] if (state == state[:1]).all() else None
            self._probe()
            self.fused = self._fuse() if fuse else None

    def _split(self, rows: jax.Array, state: PyTree) -> tuple[list[jax.Array], list[jax.Array]]:
        """Returns the values of `fields`, and the shared state."""
        leaves = list(zip(self.leaves, jax.tree.leaves(state), strict=True))
        own = [
            array.reshape(len(rows), -1).astype(leaf.stored_dtype) for leaf, array in leaves if leaf.per_row
        ]
        return [rows, *own], self._as_shared([array for leaf, array in leaves if not leaf.per_row])

    def _initial(self, rows: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
        return self._split(rows, self._optimizer.init(rows))

    def new_records(self, rows: np.ndarray) -> np.ndarray:
        """Returns each row followed by `optimizer.init` of it."""
        records = np.empty((len(rows), self.record_width), np.uint32)
        if self._constant_state is not None:
            records[:, : self._dim], records[:, self._dim :] = rows.view(np.uint32), self._constant_state
            return records
        # One shape for all, so that a row's bits ignore how many were new.
        padded = np.pad(rows, ((0, -len(rows) % PROBE_ROWS), (0, 0)))
        for start in range(0, len(rows), PROBE_ROWS):
            block = slice(start, start + PROBE_ROWS)
            records[block] = _as_records(self._start(padded[block])[0])[: len(rows) - start]
        return records

    def _as_shared(self, arrays: Sequence[Array]) -> list[jax.Array]:
        """Gives the shared leaves their declared types, so that the step's signature never changes."""
        shared = [leaf for leaf in self.leaves if not leaf.per_row]
        return [jnp.asarray(array, leaf.dtype) for leaf, array in zip(shared, arrays, strict=True)]

    def resumed(self, saved: Sequence[Array]) -> list[jax.Array]:
        """The saved shared state, but with this optimizer's own values under `optax.inject_hyperparams`."""
        leaves = zip(
            (leaf for leaf in self.leaves if not leaf.per_row), self.initial_shared, saved, strict=True
        )
        return self._as_shared([own if ".hyperparams[" in leaf.path else old for leaf, own, old in leaves])

    def _step(
        self, values: list[jax.Array], shared: list[jax.Array], grads: jax.Array
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        rows = values[0]
        own, common = iter(values[1:]), iter(shared)
        state = self._structure.unflatten(
            next(own).astype(leaf.dtype).reshape(len(rows), *leaf.shape) if leaf.per_row else next(common)
            for leaf in self.leaves
        )
        with jax.numpy_dtype_promotion("standard"):  # Even optax.adam fails under strict promotion.
            updates, state = self._optimizer.update(grads.astype(jnp.float32), state, rows)
            return self._split((rows + updates).astype(jnp.float32), state)

    def _probe(self) -> None:
        probe = Probe(self._start, self.step, self._dim)
        try:
            probe.refuse_coupled_rows()
            probe.refuse_reductions()
            probe.refuse_accumulation()
        except InputError:
            raise
        except (TypeError, AttributeError, ValueError) as error:
            raise _failure("update(grads, state, rows)", error) from error

    def _fuse(self) -> FusedStep | None:
        try:
            return FusedStep(self._step, self.fields, self.initial_shared, PROBE_ROWS)
        except Untranslatable:
            return None


def _as_records(values: Sequence[jax.Array]) -> np.ndarray:
    return np.hstack([np.asarray(array).view(np.uint32) for array in values])
