"""What a lookup returns, and the record of which batches have been updated."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfront._core._errors import InputError
from jaxfront.embedding._batch._bags import Bags, add_by_bag, pooled
from jaxfront.embedding._batch._keys import DEFAULT_FEATURE
from jaxfront.embedding._batch._request import by_feature, for_features, label
from jaxfront.embedding._batch._segments import spread_over
from jaxfront.embedding._mesh._exchange import Route


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Batch:
    """The rows of one lookup. It is a pytree, so pass it to a jitted step.

    Attributes:
        rows: float32 `[padded, dim]`: the row of each distinct key at the time of the lookup, then zeros.
            Take gradients with respect to it. On a mesh it is a global array, in which each shard has such a
            block for its own keys.
    """

    rows: jax.Array
    _positions: Any
    _bags: dict[str, Bags]
    _keys: Any
    _ticket: Any
    # The same for all of a table's batches. A CPU's scatter-add keeps its order, and is faster than sorting.
    _sorts_to_add: bool = dataclasses.field(metadata={"static": True})
    _route: Route | None = None

    def gather(self, rows: jax.Array) -> Any:
        """Spreads `rows` over the ids: `ids.shape + (dim,)` for each array of ids, and zeros where masked."""
        if jnp.shape(rows)[:1] != (len(self._keys),):
            raise InputError(
                f"rows has shape {jnp.shape(rows)}, but this batch has {len(self._keys)} padded rows. "
                "Pass batch.rows, or an array made from it."
            )
        parts, structure = jax.tree.flatten(self._positions)
        spread = spread_over if self._route is None else self._route.spread_over
        return jax.tree.unflatten(structure, spread(rows, parts, self._sorts_to_add))

    def pool(self, rows: jax.Array, combiner: str | Mapping[str, str] = "sum", *, weights: Any = None) -> Any:
        """Returns one vector for each bag, with the structure of the ids. An empty bag gives zeros.

        A feature's bags are those of its `lengths` or else its ids' last axis. Ids with one axis and no
        lengths are bags of one.

        Args:
            rows: As for `gather`.
            combiner: "sum" of weight times row; that over the sum of the weights ("mean"); or over the root
                of the sum of their squares ("sqrtn"). Or one of those for each feature, where "sum" may be
                left out.
            weights: In place of the lookup's weights, as when they are learnt: one for each vector that
                `gather` returns. With neither, every id weighs 1.
        """
        vectors, positions = by_feature(self.gather(rows)), by_feature(self._positions)
        weights = for_features("weights", weights, vectors)
        is_one = not isinstance(combiner, Mapping)
        combiners = (
            dict.fromkeys(vectors, combiner) if is_one else for_features("combiner", combiner, vectors)
        )
        route, result = self._route, {}
        end, add = (len(self._keys), add_by_bag) if route is None else (route.slots, route.add_by_bag)
        add = functools.partial(add, sorts_to_add=self._sorts_to_add)
        for name in vectors:
            bags, is_id = self._bags.get(name, Bags()), jnp.asarray(positions[name]) < end
            bags = bags._replace(weights=weights.get(name, bags.weights))
            result[name] = pooled(
                vectors[name], is_id, bags, combiners.get(name, "sum"), label("weights", name), add
            )
        return result if isinstance(self._positions, Mapping) else result[DEFAULT_FEATURE]


class Tickets:
    """Numbers one table's training batches, and keeps a bit for each that says whether it was updated."""

    READ_ONLY = np.zeros(3, np.uint32)
    _tables = itertools.count(1)

    def __init__(self) -> None:
        self.table = next(self._tables)
        self._issued = 0
        self._spent = bytearray()

    def issue(self) -> np.ndarray:
        serial, self._issued = self._issued, self._issued + 1
        if serial % 8 == 0:
            self._spent.append(0)
        return np.array([self.table, *divmod(serial, 2**32)], np.uint32)

    def check(self, batches: Sequence[Batch]) -> list[int]:
        """Returns the batches' serial numbers, if each may be updated."""
        serials = []
        for batch in batches:
            table, high, low = np.asarray(batch._ticket).tolist()
            serial = high << 32 | low
            if table == 0:
                raise InputError("This batch was looked up with insert=False, so it cannot be updated.")
            if table != self.table:
                raise InputError("This batch came from another table. Look its ids up in this one.")
            if serial in serials or self._spent[serial // 8] >> serial % 8 & 1:
                raise InputError(
                    "This batch would be updated twice. Add up its gradients, or look its ids up again."
                )
            serials.append(serial)
        return serials

    def spend(self, serials: Sequence[int]) -> None:
        for serial in serials:
            self._spent[serial // 8] |= 1 << serial % 8
