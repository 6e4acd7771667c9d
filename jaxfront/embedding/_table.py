"""The table's public face: it checks arguments, and orders the work of the tiers and the optimizer."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxfront._cache_layout import FEATURE, POLICIES, WAYS
from jaxfront._dispatch import choose
from jaxfront._errors import InputError, whole_number
from jaxfront.embedding import _checkpoint, _gradients
from jaxfront.embedding._batch import Batch, Tickets
from jaxfront.embedding._initializer import Initializer, InitialRows
from jaxfront.embedding._interrupts import uninterrupted
from jaxfront.embedding._keys import (
    DEFAULT_FEATURE,
    Distinct,
    Features,
    Request,
    by_feature,
    deduplicate,
    host_array,
    ids_of,
    label,
)
from jaxfront.embedding._optimizer import RowOptimizer
from jaxfront.embedding._staging import staged
from jaxfront.embedding._tiers import Stats, Tiers

# `read` and `write` take this many ids at a time, so that they work on more rows than the device holds.
_ROWS_AT_ONCE = 1 << 14


class Table:
    """Embedding rows for any int64 ids, in a cache of fixed size over host memory that grows.

    The cache's size and policy change speed only: every row and all its optimizer state has the same bits
    for any of them.

        table = Table(dim=64, cache_rows=262_144, optimizer=optax.adagrad(0.1))
        batch = table.lookup({"user": user_ids, "item": item_ids})
        grads = jax.grad(lambda rows: loss(batch.gather(rows)))(batch.rows)
        table.update(batch, grads)

    Args:
        dim: The length of a row. Rows are float32.
        cache_rows: How many rows the cache holds, rounded up to whole buckets of 128.
        optimizer: An optax optimizer in which a row's update depends on that row alone.
        seed: With the feature and the id, it decides each initial row.
        policy: Which row leaves a full bucket: the least recently used ("lru"), the least often used
            ("lfu"), or the least often used lately ("decay").
        initializer: The standard deviation of the initial values, or a function `(key, shape, dtype)` that
            makes one row. Only the first gives the same rows under every version of JAX.
        implementation: "cpu" keeps the cache in host memory, and "xla" on JAX's default device. None picks
            "cpu" when that device is a CPU.

    Attributes:
        extra: What `save` was given as `extra`, if this table was restored, or else None.
    """

    def __init__(
        self,
        dim: int,
        *,
        cache_rows: int,
        optimizer: Any,
        seed: int = 0,
        policy: str = "decay",
        initializer: Initializer = 0.1,
        implementation: str | None = None,
    ) -> None:
        self._dim = whole_number("dim", dim, minimum=1)
        cache_rows = whole_number("cache_rows", cache_rows, minimum=1, maximum=2**31 - WAYS)
        seed = whole_number("seed", seed, minimum=0, maximum=2**64 - 1)
        if not isinstance(policy, str) or policy not in POLICIES:
            raise InputError(f"policy is {policy!r}. Give one of {', '.join(map(repr, POLICIES))}.")
        self._implementation = choose("The embedding cache", implementation)
        self._initial_rows = InitialRows(initializer, self._dim, seed)
        self._optimizer = RowOptimizer(optimizer, self._dim)
        self._tiers = Tiers(
            buckets=-(-cache_rows // WAYS),
            width=self._optimizer.record_width,
            policy=POLICIES[policy],
            implementation=self._implementation,
            initial_rows=self._initial_rows,
        )
        self._shared = self._optimizer.initial_shared
        self._step = 0
        self._features, self._tickets, self._lock = Features(), Tickets(), threading.RLock()
        self.extra: Any = None

    @property
    def dim(self) -> int:
        return self._dim

    @property
    def cache_rows(self) -> int:
        """The cache's size after rounding."""
        return self._tiers.cache_rows

    @property
    def implementation(self) -> str:
        """The implementation that runs the cache."""
        return self._implementation

    @property
    def step(self) -> int:
        """How many updates the table has had, before a restore too."""
        return self._step

    @property
    def stats(self) -> Stats:
        """`hits`, `misses`, `evictions` and `hit_rate`, since the table was created or restored."""
        return self._tiers.stats

    def __len__(self) -> int:
        return len(self._tiers.host)

    def __repr__(self) -> str:
        return (
            f"<Table of {len(self):,} x {self.dim}, {self.cache_rows:,} cache rows on {self.implementation}>"
        )

    def lookup(self, ids: Any, *, mask: Any = None, insert: bool = True) -> Batch:
        """Returns the current rows of `ids`.

        Args:
            ids: Integers of any shape, or a dictionary of them by feature name.
            mask: Booleans with the structure of `ids`. An id is ignored, and gathers zeros, where false.
                A feature may be left out.
            insert: If false, the table stays exactly as it was and the batch cannot be updated.
        """
        request = Request.of(ids, mask, self._features)
        return self._serve(request, deduplicate(request.keys), insert)

    def _serve(self, request: Request, distinct: Distinct, insert: bool) -> Batch:
        with self._lock, uninterrupted():
            if insert:
                slots, ticket = self._tiers.use(distinct.keys, distinct.counts), self._tickets.issue()
            else:
                slots, ticket = self._tiers.cache.find(distinct.keys), Tickets.READ_ONLY
            (rows,) = self._tiers.read(distinct.keys, slots, [self._optimizer.row_field])
        return Batch(jax.device_put(rows), request.mirror(distinct.positions), distinct.keys, ticket)

    def prefetch(
        self,
        examples: Iterable[Any],
        *,
        ids: Callable[[Any], Any] | None = None,
        mask: Callable[[Any], Any] | None = None,
        depth: int = 2,
    ) -> Iterator[Any]:
        """Yields what `lookup` would return for each example, finding later ones' distinct keys meanwhile.

        The table changes only as each batch is yielded, so rows are never stale, and a `save` or a `break`
        in the loop leaves no trace of the examples read ahead.

        Args:
            examples: Each step's ids or, with `ids`, anything.
            ids: Picks an example's ids. With it, `(batch, example)` pairs are yielded.
            mask: Picks an example's mask.
            depth: How many examples to read ahead.
        """

        def request_of(example: Any) -> Request:
            return Request.of(
                ids(example) if ids else example, mask(example) if mask else None, self._features
            )

        def batches(depth: int) -> Iterator[Any]:
            for example, request, distinct in staged(examples, request_of, depth):
                batch = self._serve(request, distinct, insert=True)
                yield (batch, example) if ids else batch

        return batches(whole_number("depth", depth, minimum=0))

    def update(self, batch: Batch | Sequence[Batch], grads: Any) -> None:
        """Takes one optimizer step on the batch's current rows, wherever they live by now.

        Other rows and their state do not move. Lists of batches and gradients make one step, in which a
        key's gradients are added up. Each batch may be updated once.

        Args:
            batch: What `lookup` returned, or a list of that.
            grads: The gradient with respect to `batch.rows`, or a list of them.
        """
        batches, grads = _gradients.paired(batch, grads, self._dim)
        keys, total = _gradients.summed(batches, grads)
        fields = self._optimizer.fields
        with self._lock, uninterrupted():
            serials = self._tickets.check(batches)
            slots = self._tiers.cache.find(keys)
            version = np.array([self._step + 1], np.uint64).view(np.uint32)
            before = self._tiers.read(keys, slots, fields)
            after, shared = self._optimizer.step(before, self._shared, total, version)
            self._tiers.write(keys, slots, fields, after)
            self._shared, self._step = shared, self._step + 1
            self._tickets.spend(serials)

    def read(self, ids: Any) -> Any:
        """Returns NumPy rows with the structure of `ids`, and changes nothing.

        An id that the table has not seen gives its initial row.
        """
        request = Request.of(ids, None, self._features)
        rows = np.empty((len(request.keys), self._dim), np.float32)
        with self._lock:
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                keys, _, positions = deduplicate(request.keys[start : start + _ROWS_AT_ONCE])
                (block,) = self._tiers.read(keys, self._tiers.cache.find(keys), [self._optimizer.row_field])
                rows[start : start + _ROWS_AT_ONCE] = np.asarray(block)[positions]
        return request.mirror(rows)

    def write(self, ids: Any, rows: Any) -> None:
        """Sets rows, given with the structure that `read` returns. A repeated id gets its last row.

        Unseen ids are added. Optimizer state, frequencies and versions stay as they are.
        """
        request = Request.of(ids, None, self._features)
        flat = self._flat_rows(request, by_feature(rows))
        with self._lock, uninterrupted():
            self._tiers.host.reserve(len(flat))
            for start in range(0, len(flat), _ROWS_AT_ONCE):
                keys, _, positions = deduplicate(request.keys[start : start + _ROWS_AT_ONCE])
                last = np.full(len(keys), start)
                np.maximum.at(last, positions, start + np.arange(len(positions)))
                block = flat[last].astype(np.float32)
                self._tiers.write(keys, self._tiers.cache.find(keys), [self._optimizer.row_field], [block])

    def _flat_rows(self, request: Request, rows: dict[str, Any]) -> np.ndarray:
        if rows.keys() != request.shapes.keys():
            raise InputError(
                f"rows has the features {list(rows)} and ids {list(request.shapes)}. Give both one structure."
            )
        parts = []
        for name, shape in request.shapes.items():
            array, wanted = host_array(rows[name], label("rows", name)), (*shape, self._dim)
            is_real = jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.kind in "iu"
            if array.shape != wanted or not is_real:
                raise InputError(
                    f"{label('rows', name)} is {array.dtype}{list(array.shape)}. Give float32{list(wanted)}."
                )
            parts.append(array.reshape(-1, self._dim))
        if len(parts) == 1:
            return parts[0]
        return np.concatenate([np.empty((0, self._dim)), *parts], dtype=np.float32, casting="unsafe")

    def ids(self, feature: str | None = None) -> Any:
        """Returns the sorted int64 ids of `feature`.

        With no feature it returns all ids as `read` takes them: one array if the table has only bare ids,
        or else a dictionary, in which the bare ids' feature is "".
        """
        with self._lock:
            keys = self._tiers.host.keys
            if feature is not None:
                return np.sort(ids_of(keys)[keys[:, FEATURE] == self._features.tag(feature)])
            names = sorted(self._features.names[tag] for tag in np.unique(keys[:, FEATURE]).tolist())
            if names in ([], [DEFAULT_FEATURE]):
                return self.ids(DEFAULT_FEATURE)
            return {name: self.ids(name) for name in names}

    def _entries(self) -> Iterator[np.ndarray]:
        """Every key with its frequency, version, row and state, in blocks as a checkpoint stores them."""
        self._tiers.flush()
        return _checkpoint.entries(self._tiers.host, self._optimizer)

    def save(self, path: str | os.PathLike[str], *, extra: Any = None) -> None:
        """Writes a checkpoint into the folder `path`. An earlier one there stays whole until this one is.

        Args:
            path: A folder, which is created if need be.
            extra: A pytree of arrays, numbers and strings that commits with the table, such as the dense
                model and the data cursor.
        """
        with self._lock:
            self._tiers.flush()
            _checkpoint.write_table(
                Path(path),
                self._tiers.host,
                self._optimizer,
                shared=self._shared,
                extra=extra,
                names=self._features.names,
                settings={
                    "dim": self._dim,
                    "seed": self._initial_rows.seed,
                    "initializer": self._initial_rows.deviation,
                    "step": self._step,
                },
            )

    @classmethod
    def restore(
        cls,
        path: str | os.PathLike[str],
        *,
        cache_rows: int,
        optimizer: Any,
        extra: Any = None,
        policy: str = "decay",
        initializer: Initializer | None = None,
        implementation: str | None = None,
    ) -> Self:
        """Loads a checkpoint of any size, and warms the cache with the most frequent keys that fit.

        Args:
            path: The folder that `save` wrote.
            cache_rows: As for a new table. It need not be what it was.
            optimizer: One with the saved structure of state. Its hyperparameters may differ.
            extra: A pytree with the structure of the saved `extra`, whose containers `table.extra` then has.
                Without it, named tuples and dataclasses come back as dictionaries. Arrays are NumPy's.
            policy: As for a new table.
            initializer: Needed only if the table had a function, which a checkpoint cannot hold.
            implementation: As for a new table.
        """
        stored = _checkpoint.StoredTable(Path(path))
        initializer = stored.content["initializer"] if initializer is None else initializer
        if initializer is None:
            raise InputError(
                f"The table in {path} had a function as its initializer. Pass it as initializer=."
            )
        table = cls(
            stored.content["dim"],
            cache_rows=cache_rows,
            optimizer=optimizer,
            seed=stored.content["seed"],
            policy=policy,
            initializer=initializer,
            implementation=implementation,
        )
        stored.check_optimizer(table._optimizer)
        table.extra = stored.tree("extra", extra)
        table._shared = table._optimizer.as_shared(stored.tree("shared"))
        table._step = stored.content["step"]
        for name in stored.content["features"]:
            table._features.tag(name)
        stored.load(table._tiers.host, table._optimizer)
        table._tiers.warm()
        return table
