"""What a lookup returns."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jaxfront._core._errors import InputError
from jaxfront._core._types import PyTree
from jaxfront.embedding._batch._arguments import by_feature, for_features, label
from jaxfront.embedding._batch._bags import Bags, add_by_bag, pooled
from jaxfront.embedding._batch._keys import DEFAULT_FEATURE
from jaxfront.embedding._batch._segments import spread_over
from jaxfront.embedding._mesh._exchange import Exchange
from jaxfront.embedding._types import Array, PerFeature


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Batch:
    """The rows of one lookup. Only a `Table` makes one. It is a pytree, so pass it to a jitted step.

    Its padded size is a power of two. Up to 8,192 ids, that size follows from the ids' shapes alone, so a
    step compiles once. Above that, it follows from the number of distinct keys, which in steady training
    means one or two sizes. On a mesh the fullest shard decides it, so no batch is too skewed.

    With the cache on a device, `gather` and `pool` have reverse-mode derivatives only. Those add in a fixed
    order, with no floating-point atomics, so they repeat.

    Attributes:
        rows: float32 `[padded, dim]`: the row of each distinct key at the time of the lookup, then zeros.
            Take gradients with respect to it. On a mesh it is a global array, `[shards * padded, dim]`, in
            which each shard has such a block for its own keys.
    """

    rows: jax.Array
    _positions: PyTree  # Where each id's row is, with the structure of the ids
    _bags: dict[str, Bags]
    _keys: Array
    _serial: Array
    # The same for all of a table's batches. A CPU's scatter-add keeps its order, and is faster than sorting.
    _sorts_to_add: bool = dataclasses.field(metadata={"static": True})
    _exchange: Exchange | None = None

    __signature__ = inspect.Signature()  # Keeps the private fields out of `help` and the reference.

    def gather(self, rows: jax.Array) -> PyTree:
        """Spreads `rows` over the ids.

        On a mesh, call it outside any `shard_map` of your own. Its results are sharded along their first
        axis. If the shards do not divide that axis, a result is replicated, which costs an all-reduce.

        Args:
            rows: `batch.rows`, or an array made from it.

        Returns:
            For each array of ids, one of shape `ids.shape + (dim,)`, with zeros where masked. Ragged ids are
            padded to a power of two, so that a step meets few shapes. For exactly one shape, pad them
            yourself and mask the tail.
        """
        if jnp.shape(rows)[:1] != (len(self._keys),):
            raise InputError(
                f"rows has shape {jnp.shape(rows)}, but this batch has {len(self._keys)} padded rows. "
                "Pass batch.rows, or an array made from it."
            )
        parts, structure = jax.tree.flatten(self._positions)
        spread = spread_over if self._exchange is None else self._exchange.spread_over
        return jax.tree.unflatten(structure, spread(rows, parts, self._sorts_to_add))

    def pool(
        self, rows: jax.Array, combiner: str | Mapping[str, str] = "sum", *, weights: PerFeature | None = None
    ) -> PyTree:
        """Returns one vector for each bag, with the structure of the ids. An empty bag gives zeros.

        A feature's bags are those of its `lengths` or else its ids' last axis. Ids with one axis and no
        lengths are bags of one. On a mesh, ragged bags cost a reduce-scatter.

        Args:
            rows: As for `gather`.
            combiner: "sum" of weight times row; that over the sum of the weights ("mean"); or over the root
                of the sum of their squares ("sqrtn"). Or one of those for each feature, where "sum" may be
                left out.
            weights: In place of the lookup's weights, as when they are learnt: one for each vector that
                `gather` returns. With neither, every id weighs 1.

        Example:
            >>> import optax
            >>> from jaxfront import embedding
            >>> table = embedding.Table(4, cache_rows=128, optimizer=optax.sgd(0.1))
            >>> batch = table.lookup([7, 8, 9], lengths=[2, 0, 1])
            >>> batch.pool(batch.rows, "mean").shape
            (3, 4)
        """
        vectors = by_feature(self.gather(rows))
        learnt = for_features("weights", weights, vectors)
        if isinstance(combiner, Mapping):
            combiners = for_features("combiner", combiner, vectors)
        else:
            combiners = dict.fromkeys(vectors, combiner)
        masked = len(self._keys) if self._exchange is None else self._exchange.slots  # A masked id's position
        add = functools.partial(
            add_by_bag if self._exchange is None else self._exchange.add_by_bag,
            sorts_to_add=self._sorts_to_add,
        )

        result = {}
        for name, positions in by_feature(self._positions).items():
            bags = self._bags.get(name, Bags())
            bags = bags._replace(weights=learnt.get(name, bags.weights))
            is_id = jnp.asarray(positions) < masked
            result[name] = pooled(
                vectors[name], is_id, bags, combiners.get(name, "sum"), label("weights", name), add
            )
        return result if isinstance(self._positions, Mapping) else result[DEFAULT_FEATURE]
