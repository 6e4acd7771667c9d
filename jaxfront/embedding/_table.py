"""The table's interface. Each method hands its work down, and no layer calls back up.

A lookup goes to `_store._training`, which makes keys of the ids (`_batch`) and on a mesh routes them
(`_mesh`). Each `_shard` counts and admits its keys, and its tiers swap records between `_host` and `_cache`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NoReturn, Self

import jax
import numpy as np

from jaxfront._core._types import PyTree
from jaxfront.embedding._batch._batch import Batch
from jaxfront.embedding._checkpoint import _restore, _save
from jaxfront.embedding._checkpoint._history import History
from jaxfront.embedding._checkpoint._parts import scan_rows
from jaxfront.embedding._checkpoint._save import SaveResult
from jaxfront.embedding._shard._stats import Stats
from jaxfront.embedding._store import _bulk, _training
from jaxfront.embedding._store._arrays import Counters, ExportedArrays
from jaxfront.embedding._store._options import RowOptions, TierOptions, new_store
from jaxfront.embedding._types import Array, Folder, GradientTransformation, PerFeature


class Table:
    """Embedding rows for any int64 ids, in a cache of fixed size over host memory that grows.

    The tiers' sizes and the policy change speed only: every row and its optimizer state keep their bits.

    Args:
        dim: The length of a row. Rows are float32.
        cache_rows: How many rows the cache holds, rounded up to whole buckets of 128.
        optimizer: An optax optimizer in which a row's update depends on that row alone.
        seed: With the feature and the id, it decides each initial row.
        policy: Which row leaves a full bucket: the least recently used ("lru"), the least often used
            ("lfu"), or the least often used lately ("decay").
        initializer: The standard deviation of the initial values, or a function `(key, shape, dtype)` that
            makes one row. Only the first gives the same rows on every machine and version of JAX. Its values
            are nearly normal, and lie within 3.47 deviations.
        min_count: A key gets its row when its frequency reaches this. Until then it gathers zeros, in
            evaluation too, its gradient is dropped, and its version is that of its last lookup.
        host_rows: With `disk`, how many rows stay in host memory, apart from at most one batch's.
        disk: A folder for a scratch file of the rows that the policy ranks lowest, which vanishes with the
            table. The index of keys stays in memory. A full disk raises `OSError` and loses no row.
        implementation: "cpu" keeps the cache in host memory, and "pallas" or "xla" on JAX's default device.
            None picks the fastest that works. "pallas_interpreter" tests the GPU kernels slowly on a CPU.
            "cpu" compiles float32 optimizers such as SGD, Adagrad, RMSProp, Adam and Lion itself, which is
            faster than XLA and rounds differently; `repr(table)` says if it did.
        mesh: Shards the keys by hash over its devices, which share `cache_rows` and `host_rows` equally.
            Each process's devices must follow one another.
        axis_name: The one axis of `mesh` to shard over, in place of all. A batch is replicated along the
            others, which must not cross processes.

    Attributes:
        extra: What `save` was given as `extra`, if this table was restored, or else None.

    Example:
        >>> import jax, optax
        >>> from jaxfront import embedding
        >>> table = embedding.Table(4, cache_rows=128, optimizer=optax.sgd(0.5), initializer=0)
        >>> batch = table.lookup({"user": [7, 7, 8]})
        >>> table.update(batch, jax.grad(lambda rows: batch.gather(rows)["user"].sum())(batch.rows))
        >>> table.read({"user": [7, 8]})["user"][:, 0].tolist()
        [-1.0, -0.5]
    """

    def __init__(
        self,
        dim: int,
        *,
        cache_rows: int,
        optimizer: GradientTransformation,
        seed: int = 0,
        policy: str = "decay",
        initializer: float | Callable[..., jax.Array] = 0.1,
        min_count: int = 1,
        host_rows: int | None = None,
        disk: Folder | None = None,
        implementation: str | None = None,
        mesh: jax.sharding.Mesh | None = None,
        axis_name: str | None = None,
    ) -> None:
        self._store = new_store(
            RowOptions(dim, optimizer, seed, initializer, min_count),
            TierOptions(cache_rows, policy, host_rows, disk, implementation, mesh, axis_name),
        )
        self._history = History()
        self.extra: PyTree = None

    @property
    def dim(self) -> int:
        """The length of a row."""
        return self._store.options.dim

    @property
    def cache_rows(self) -> int:
        """The cache's size after rounding, over all shards."""
        return self._store.shards[0].tiers.cache_rows * self._store.shard_count

    @property
    def implementation(self) -> str:
        """The implementation that runs the cache."""
        return self._store.options.implementation

    @property
    def step(self) -> int:
        """How many updates the table has had, before a restore too."""
        return self._store.step

    @property
    def stats(self) -> Stats:
        """A snapshot of the hits, the bytes moved and the time stalled since creation or restore."""
        return self._store.stats()

    def __len__(self) -> int:
        """How many keys have a row."""
        return len(self._store)

    def __repr__(self) -> str:
        shards = f" in {self._store.shard_count} shards" if self._store.shard_count > 1 else ""
        return (
            f"<Table of {len(self):,} x {self.dim}{shards}, {self.cache_rows:,} cache rows on "
            f"{self.implementation}, optimizer on {'cpu' if self._store.options.optimizer.fused else 'xla'}>"
        )

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Table cannot be pickled or copied. Use save and restore, or export_arrays.")

    def lookup(
        self,
        ids: PerFeature,
        *,
        mask: PerFeature | None = None,
        lengths: PerFeature | None = None,
        weights: PerFeature | None = None,
        insert: bool = True,
    ) -> Batch:
        """Returns the current rows of `ids`. The next three arguments mirror it, and may leave features out.

        Keys that find no room in the cache are served from the host, so a batch may be of any size.

        Args:
            ids: Integers of any shape, or a dictionary of them by feature name.
            mask: Booleans. An id is ignored, and gathers zeros, where false.
            lengths: For ragged bags, whose ids follow one another in one row: each bag's number of ids.
                Masked ids may follow the last bag.
            weights: Each id's weight in `Batch.pool`.
            insert: If false, nothing changes, not even the statistics, and the batch cannot be updated.
        """
        return _training.lookup(self._store, ids, mask=mask, lengths=lengths, weights=weights, insert=insert)

    def prefetch(
        self,
        examples: Iterable[PyTree],
        *,
        ids: Callable[[PyTree], PerFeature] | None = None,
        mask: Callable[[PyTree], PerFeature] | None = None,
        lengths: Callable[[PyTree], PerFeature] | None = None,
        weights: Callable[[PyTree], PerFeature] | None = None,
        depth: int = 2,
    ) -> Iterator[PyTree]:
        """Yields what `lookup` would for each example, while a thread prepares the later ones.

        The thread starts their reads from the disk too. But the table changes only as each batch is yielded,
        so rows are never stale, and a `save` or a `break` leaves no trace of the examples read ahead.

        Args:
            examples: Each step's ids or, with `ids`, anything.
            ids: Picks an example's ids. With it, `(batch, example)` pairs are yielded.
            mask: Picks its mask.
            lengths: Picks its lengths.
            weights: Picks its weights.
            depth: How many examples to read ahead.
        """
        picks = {"ids": ids, "mask": mask, "lengths": lengths, "weights": weights}
        return _training.prefetch(self._store, examples, picks, depth)

    def update(self, batch: Batch | Sequence[Batch], grads: Array | Sequence[Array]) -> None:
        """Takes one optimizer step on the batch's current rows, wherever they live by now.

        Several batches may be open at once, and each may be updated once or never. An update brings back no
        key that was deleted since its lookup, but does apply to one that has come back.

        Args:
            batch: What `lookup` returned. A list makes one step, in which a key's gradients are added up.
            grads: The gradient with respect to `batch.rows`, or a list of them. For a mean, divide each by
                their number.
        """
        _training.update(self._store, batch, grads)

    def read(self, ids: PerFeature) -> PyTree:
        """Returns NumPy rows with the structure of `ids`, and changes nothing.

        An id that the table has not seen gives its initial row.
        """
        return _bulk.read(self._store, ids)

    def write(self, ids: PerFeature, rows: PerFeature) -> None:
        """Sets rows, given with the structure that `read` returns. A repeated id gets its last row.

        Unseen ids are admitted. Optimizer state and frequencies stay, and versions become `step`.
        """
        _bulk.write(self._store, ids, rows)

    def ids(self, feature: str | None = None) -> PyTree:
        """Returns the sorted int64 ids of `feature` that have a row, on this process's shards.

        With no feature it returns all ids as `read` takes them: one array if the table has only ever had
        bare ids, or else a dictionary, in which the bare ids' feature is "".
        """
        return _bulk.held_ids(self._store, feature)

    def scan(self) -> Iterator[np.ndarray]:
        """Yields this process's rows in bounded blocks and no fixed order.

        A block is a structured array, as a checkpoint stores it: `id`, `feature` (a hash of the name),
        `frequency`, `version`, `row`, and the optimizer's `state_0`, `state_1` and so on.

        Raises:
            InputError: The table changed before the scan ended.
        """
        return scan_rows(self._store)

    def delete(self, ids: PerFeature) -> int:
        """Forgets ids, with their state and frequencies, and returns how many rows that freed for reuse."""
        return _bulk.delete(self._store, ids)

    def expire(self, *, max_age: int | None = None, min_norm: float | None = None) -> int:
        """Deletes the keys that fail either test, and returns how many rows that freed.

        Args:
            max_age: The most that `step` may be ahead of a key's version.
            min_norm: The least Euclidean norm that a row may have.

        Raises:
            InputError: A key may be too old, but its version was imported without a step.
        """
        return _bulk.expire(self._store, max_age, min_norm)

    def export_arrays(self, ids: PerFeature | None = None) -> ExportedArrays:
        """Returns `(keys, values, frequencies, versions)` of `ids`, or of `self.ids()`, with their structure.

        An id that the table has not seen gives its initial row, a frequency of 0, and `step` as its version.
        Optimizer state, and the counts of keys that are not yet admitted, travel only in checkpoints.
        """
        return _bulk.export_arrays(self._store, ids)

    def import_arrays(
        self,
        keys: PerFeature,
        values: PerFeature,
        *exported: PerFeature | None,
        frequencies: PerFeature | None = None,
        versions: PerFeature | None = None,
        step: int | None = None,
    ) -> None:
        """Does what `write` does, and also sets the keys' frequencies and versions if they are given.

        Args:
            keys: The ids.
            values: Their rows.
            *exported: Only the very arrays that `export_arrays` returned, as in
                `import_arrays(*table.export_arrays())`. DeepRec's order is the other, so name any others.
            frequencies: How often each id was used.
            versions: The step of each row's last change. -1 becomes the table's step.
            step: The source's step, to which the table's moves up, so that the imported keys have their ages.
        """
        _bulk.import_arrays(self._store, keys, values, Counters(exported, frequencies, versions), step)

    def save(
        self, path: Folder, *, extra: PyTree = None, incremental: bool = False, overwrite: bool = False
    ) -> SaveResult:
        """Writes a checkpoint into the folder `path`. An earlier one there stays whole until this one is.

        It replaces the table's own checkpoints, and those of the table that it was restored from. So may a
        script that is run again, if its first save has the same rows as it had then.

        Args:
            path: A folder, which is created if need be.
            extra: A pytree of arrays, numbers and strings that commits with the table, such as the dense
                model and the data cursor. Its keys are strings, numbers or tuples of them.
            incremental: Write only the keys that were used, changed or deleted since the last save or
                restore, if that is possible and pays.
            overwrite: Replace a checkpoint even if it is another table's or another run's.

        Raises:
            InputError: `path` holds another's checkpoint, or `extra` holds what cannot be stored.
        """
        return _save.save(
            self._store, self._history, path, extra, incremental=incremental, overwrite=overwrite is True
        )

    @classmethod
    def restore(
        cls,
        path: Folder,
        *,
        cache_rows: int,
        optimizer: GradientTransformation,
        extra: PyTree = None,
        **options: PyTree,
    ) -> Self:
        """Loads a checkpoint of any size, and warms the cache with the most frequent keys that fit.

        Args:
            path: The folder that `save` wrote.
            cache_rows: As for a new table. It need not be what it was.
            optimizer: One with the saved structure of state. Its hyperparameters may differ, injected or not.
            extra: A template, whose classes and static fields `table.extra` then has. Its arrays must have
                the saved shapes and types, but an empty array or a Python number stands for any. Without it,
                named tuples come back in a class with their fields that can also be indexed by name, and
                other pytree classes as dictionaries of their children. Arrays come back as NumPy's.
            **options: A new table's other options. `seed`, `initializer` and `min_count` default to the saved
                ones, but an initializer that is a function must be given again. `mesh` may change.

        Raises:
            InputError: The checkpoint is missing or damaged, or does not fit `optimizer` or `extra`.
        """
        stored, options = _restore.open_checkpoint(path, options)
        table = cls(cache_rows=cache_rows, optimizer=optimizer, **options)
        table._history, table.extra = _restore.load(table._store, stored, extra)
        return table
