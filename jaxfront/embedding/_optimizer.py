"""Runs the user's optax optimizer on some rows of a table, with each row's state stored beside it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfront._cache_layout import ROW_WORD, VERSION_WORD
from jaxfront._errors import InputError
from jaxfront.embedding._cache import Field

# Both are past the size from which optax factors a matrix's state.
_PROBE_ROWS, _OTHER_ROWS = 256, 4099


class StateLeaf(NamedTuple):
    """One array of the optimizer's state. A per-row leaf's shape leaves out the rows' axis."""

    path: str
    shape: tuple[int, ...]
    dtype: Any
    per_row: bool

    @property
    def stored_dtype(self) -> str:
        """The 32-bit type that holds every value of this leaf."""
        if jnp.issubdtype(self.dtype, jnp.floating):
            return "float32"
        return "int32" if jnp.issubdtype(self.dtype, jnp.signedinteger) else "uint32"


def _refusal(cause: str) -> InputError:
    return InputError(
        f"The optimizer cannot be applied row by row: {cause}. Transform the gradients in your step before "
        "table.update (clip_by_global_norm, for one), and give the table an element-wise optimizer."
    )


def _describe_state(optimizer: Any, dim: int) -> tuple[list[StateLeaf], Any]:
    """Tells the per-row leaves from the table's own by how their shapes follow the number of rows."""
    few, many = (
        jax.eval_shape(optimizer.init, jax.ShapeDtypeStruct((rows, dim), jnp.float32))
        for rows in (_PROBE_ROWS, _OTHER_ROWS)
    )
    with_paths, structure = jax.tree_util.tree_flatten_with_path(few)
    leaves = []
    for (path, small), large in zip(with_paths, jax.tree.leaves(many), strict=True):
        name, per_row = jax.tree_util.keystr(path), small.shape != large.shape
        if per_row and (small.shape[0], large.shape) != (_PROBE_ROWS, (_OTHER_ROWS, *small.shape[1:])):
            raise _refusal(f"its state{name} does not have one entry for each row")
        if per_row and small.dtype.itemsize > 4:
            raise InputError(f"The optimizer's state{name} is {small.dtype}. Use a type of at most 32 bits.")
        leaves.append(StateLeaf(name, small.shape[per_row:], small.dtype, per_row))
    return leaves, structure


class RowOptimizer:
    """A pure step on the fields of some records.

    A row's state is `optimizer.init(row)` until its first update, so a new row needs no call of the
    optimizer. State that is not per row, such as Adam's count, is `shared` by the table.
    """

    def __init__(self, optimizer: Any, dim: int) -> None:
        if not (callable(getattr(optimizer, "init", None)) and callable(getattr(optimizer, "update", None))):
            raise InputError(f"optimizer is {optimizer!r}. Give an optax optimizer, like optax.adagrad(0.1).")
        self._optimizer, self._dim = optimizer, dim
        self.leaves, self._structure = _describe_state(optimizer, dim)
        self.row_field = Field(ROW_WORD, dim, "float32")
        self.fields = [Field(VERSION_WORD, 2, "uint32"), self.row_field]
        self.record_width = ROW_WORD + dim
        for leaf in self.leaves:
            if leaf.per_row:
                self.fields.append(Field(self.record_width, math.prod(leaf.shape), leaf.stored_dtype))
                self.record_width += math.prod(leaf.shape)
        self.initial_shared = self.as_shared(self._initial(jnp.zeros((_PROBE_ROWS, dim), jnp.float32), False))
        self.step = jax.jit(self._step)
        self._refuse_coupled_rows()

    def _initial(self, rows: jax.Array, per_row: bool) -> list[jax.Array]:
        state = zip(self.leaves, jax.tree.leaves(self._optimizer.init(rows)), strict=True)
        return [array for leaf, array in state if leaf.per_row == per_row]

    def as_shared(self, arrays: Sequence[Any]) -> list[jax.Array]:
        """Gives the shared leaves their declared types, so that the step's signature never changes."""
        shared = [leaf for leaf in self.leaves if not leaf.per_row]
        return [jnp.asarray(array, leaf.dtype) for leaf, array in zip(shared, arrays, strict=True)]

    def _step(
        self, values: list[jax.Array], shared: list[jax.Array], grads: jax.Array, version: jax.Array
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        """Returns the new `fields` and shared state. `version` is this step's number, as two words."""
        versions, rows, *stored = values
        is_new = (versions[:, :1] | versions[:, 1:]) == 0
        own = (
            jnp.where(is_new, initial.reshape(words.shape), words.astype(initial.dtype)).reshape(
                initial.shape
            )
            for initial, words in zip(self._initial(rows, True), stored, strict=True)
        )
        common = iter(shared)
        state = self._structure.unflatten(next(own if leaf.per_row else common) for leaf in self.leaves)
        with jax.numpy_dtype_promotion("standard"):  # Even optax.adam fails under strict promotion.
            updates, state = self._optimizer.update(grads.astype(jnp.float32), state, rows)
            rows = (rows + updates).astype(jnp.float32)

        after = list(zip(self.leaves, jax.tree.leaves(state), strict=True))
        values = [jnp.broadcast_to(version, versions.shape), rows]
        values += [a.reshape(len(rows), -1).astype(leaf.stored_dtype) for leaf, a in after if leaf.per_row]
        return values, self.as_shared([array for leaf, array in after if not leaf.per_row])

    def _probe(self, watched: slice, others: float) -> list[np.ndarray]:
        """The fields of a few fixed rows after some steps among rows whose gradients are near `others`."""
        random = np.random.default_rng(0)
        values: list[Any] = [np.zeros((_PROBE_ROWS, field.width), field.dtype) for field in self.fields]
        values[1][:] = 0 if others == 0 else 3
        # Half of the watched rows start at zero, where the smallest update shows.
        values[1][watched] = random.normal(size=(8, self._dim)) * (np.arange(8) % 2)[:, None]
        shared = self.initial_shared
        for step in range(1, 5):
            grads = (others * random.normal(size=(_PROBE_ROWS, self._dim))).astype(np.float32)
            grads[watched] = random.normal(size=(8, self._dim))
            values, shared = self.step(values, shared, grads, np.array([step, 0], np.uint32))
        return [np.asarray(array)[watched] for array in values]

    def _refuse_coupled_rows(self) -> None:
        """Which rows share a batch, and how it is padded, must not change any of them."""
        with jax.debug_nans(False), jax.debug_infs(False):
            try:
                alone = self._probe(slice(0, 8), 0)
            except TypeError as error:
                raise InputError(
                    f"optimizer.update(grads, state, rows) failed: {str(error).splitlines()[0]}. "
                    "Give an optimizer that needs nothing else."
                ) from error
            for others in (1e12, math.nan):
                for one, other in zip(alone, self._probe(slice(100, 108), others), strict=True):
                    if not np.allclose(one, other, rtol=1e-4, atol=0, equal_nan=True):
                        raise _refusal("a row's update depends on other rows or on its place among them")
