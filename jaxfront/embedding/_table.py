"""The table's public face: it checks arguments, and orders the work of the tiers and the optimizer."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import jax
import numpy as np

from jaxfront._core._dispatch import choose, default_device
from jaxfront._core._errors import InputError, whole_number
from jaxfront._core._mesh import Meeting
from jaxfront._io.store._document import checksum
from jaxfront._io.store._table_file import ROWS, TableFile
from jaxfront.embedding import _bulk
from jaxfront.embedding._batch import _gradients
from jaxfront.embedding._batch._batch import Batch, Tickets
from jaxfront.embedding._batch._keys import DEFAULT_FEATURE, Features, ids_of
from jaxfront.embedding._batch._request import Request
from jaxfront.embedding._batch._staging import staged
from jaxfront.embedding._cache._op import CACHE
from jaxfront.embedding._checkpoint import _arrays, _checkpoint
from jaxfront.embedding._host._entries import DISK
from jaxfront.embedding._host._host import Overflow
from jaxfront.embedding._interrupts import uninterrupted
from jaxfront.embedding._mesh._placement import Placement, on_first_device, processes_of
from jaxfront.embedding._mesh._store import MeshStore
from jaxfront.embedding._rows._initializer import Initializer, InitialRows
from jaxfront.embedding._rows._optimizer import RowOptimizer
from jaxfront.embedding._stats import Stats
from jaxfront.embedding._store import Store, Use
from jaxfront.embedding._tiers import Tiers
from jaxfront.pallas.cache._layout import POLICIES, WAYS

_Folder = str | os.PathLike[str]


class Table:
    """Embedding rows for any int64 ids, in a cache of fixed size over host memory that grows.

    The tiers' sizes and the policy change speed only: every row and all its optimizer state has the same bits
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
        min_count: A key gets its row at the lookup in which its frequency reaches this. Until then it is
            only counted, and gathers zeros.
        host_rows: With `disk`, how many rows stay in host memory.
        disk: A folder for a scratch file that holds the other rows.
        implementation: "cpu" keeps the cache in host memory, and "pallas" or "xla" on JAX's default device.
            None picks the fastest that works. "pallas_interpreter" tests the GPU kernels slowly on a CPU.
        mesh: Shards the keys by hash over its devices, which share `cache_rows` and `host_rows` equally. With
            several processes, all make the same calls in the same order, each with its own ids.
        axis_name: The one axis of `mesh` to shard over, in place of all.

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
        min_count: int = 1,
        host_rows: int | None = None,
        disk: _Folder | None = None,
        implementation: str | None = None,
        mesh: jax.sharding.Mesh | None = None,
        axis_name: str | None = None,
    ) -> None:
        placement = Placement.of(mesh, axis_name)
        shards = placement.count if placement else 1
        self._features, self._tickets, self._lock = Features(), Tickets(), threading.RLock()
        with processes_of(placement).together("Table") as meeting, on_first_device(placement):
            self._dim = whole_number("dim", dim, minimum=1)
            cache_rows = whole_number("cache_rows", cache_rows, minimum=1, maximum=(2**31 - WAYS) * shards)
            seed = whole_number("seed", seed, minimum=0, maximum=2**64 - 1)
            if not isinstance(policy, str) or policy not in POLICIES:
                raise InputError(f"policy is {policy!r}. Give one of {', '.join(map(repr, POLICIES))}.")
            self._implementation = choose(CACHE, implementation)
            self._initial_rows = InitialRows(initializer, self._dim, seed)
            self._optimizer = RowOptimizer(optimizer, self._dim, fuse=self._implementation == "cpu")
            self._min_count = whole_number("min_count", min_count, minimum=1, maximum=2**62)
            make_tiers = functools.partial(
                Tiers,
                buckets=-(-cache_rows // (WAYS * shards)),
                policy=POLICIES[policy],
                implementation=self._implementation,
                optimizer=self._optimizer,
                initial_rows=self._initial_rows,
                min_count=self._min_count,
                overflow=Overflow.of(host_rows, disk, shards),
            )
            sorts_to_add = self._implementation != "cpu" or default_device().platform != "cpu"
            self._store = (
                MeshStore(make_tiers, placement, sorts_to_add=sorts_to_add)
                if placement
                else Store(make_tiers, sorts_to_add=sorts_to_add)
            )
            meeting.settings = self._options() | {
                "cache_rows": cache_rows,
                "implementation": self._implementation,
                "The optimizer's state": self._optimizer.leaves,
            }
            meeting.note["table"] = self._tickets.table
        self._store.table = meeting.notes[0]["table"]
        self._checkpoints = _checkpoint.Checkpoints(self._store)
        self._step = 0
        self.extra: Any = None

    def _options(self) -> dict[str, Any]:
        """Those that a checkpoint holds."""
        seed, deviation = self._initial_rows.seed, self._initial_rows.deviation
        return {"dim": self._dim, "seed": seed, "initializer": deviation, "min_count": self._min_count}

    @property
    def dim(self) -> int:
        return self._dim

    @property
    def cache_rows(self) -> int:
        """The cache's size after rounding, over all shards."""
        return self._store.tiers[0].cache_rows * self._store.count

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
        """A snapshot of the hits, the bytes moved and the time stalled since creation or restore."""
        with self._lock:
            return self._store.stats()

    def __len__(self) -> int:
        return len(self._store)

    def __repr__(self) -> str:
        shards = f" in {self._store.count} shards" if self._store.count > 1 else ""
        return (
            f"<Table of {len(self):,} x {self.dim}{shards}, {self.cache_rows:,} cache rows on "
            f"{self.implementation}, optimizer on {'cpu' if self._optimizer.fused else 'xla'}>"
        )

    def __reduce__(self) -> Any:
        raise TypeError("A Table cannot be pickled or copied. Use save and restore, or export_arrays.")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        with self._lock, self._store.by_device():
            yield

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock, uninterrupted(), self._store.by_device():
            yield

    def lookup(
        self, ids: Any, *, mask: Any = None, lengths: Any = None, weights: Any = None, insert: bool = True
    ) -> Batch:
        """Returns the current rows of `ids`. The next three arguments mirror it, and may leave features out.

        Args:
            ids: Integers of any shape, or a dictionary of them by feature name.
            mask: Booleans. An id is ignored, and gathers zeros, where false.
            lengths: For ragged bags, whose ids follow one another in one row: each bag's number of ids.
            weights: Each id's weight in `Batch.pool`.
            insert: If false, the table stays exactly as it was and the batch cannot be updated. A feature
                that the table has never had is then refused, as by every method that inserts nothing.
        """
        start = time.perf_counter()
        with self._store.together("lookup") as meeting:
            request = Request.of(self._features, ids, mask, lengths, weights)
            if not insert:
                self._features.require(request.features)
            prepared = self._store.prepare(request)
            self._announce(request, prepared, meeting, insert)
        if insert:
            return self._serve(request, prepared, meeting, start)
        with self._reading():
            return self._store.lookup(request, prepared, meeting, None)

    def _announce(self, request: Request, prepared: Any, meeting: Meeting, insert: bool) -> None:
        meeting.settings["insert"] = bool(insert)
        self._store.announce(request, prepared, meeting)

    def _serve(self, request: Request, prepared: Any, meeting: Meeting, start: float) -> Batch:
        with self._changing():
            self._features.own.update(request.shapes)
            self._features.wide.update(request.wide)
            batch = self._store.lookup(request, prepared, meeting, Use(self._step, self._tickets))
            self._store.tiers[0].stats.stalled_seconds += time.perf_counter() - start
        return batch

    def _prepare(self, request: Request) -> Any:
        """Runs on the prefetch thread. What it learns of the table is a hint, which may go out of date."""
        prepared = self._store.prepare(request)
        for tiers, keys in zip(self._store.tiers, self._store.foreseen(prepared), strict=False):
            # The thread that holds the lock may be waiting for this one to end.
            if tiers.host.disk and self._lock.acquire(timeout=0.1):
                try:
                    lines = tiers.index.locate(tiers.index.find(keys))[DISK]
                finally:
                    self._lock.release()
                tiers.host.disk.expect(lines[lines >= 0])
        return prepared

    def prefetch(
        self,
        examples: Iterable[Any],
        *,
        ids: Callable[[Any], Any] | None = None,
        mask: Callable[[Any], Any] | None = None,
        lengths: Callable[[Any], Any] | None = None,
        weights: Callable[[Any], Any] | None = None,
        depth: int = 2,
    ) -> Iterator[Any]:
        """Yields what `lookup` would return for each example, while a thread prepares the later ones.

        The table changes only as each batch is yielded, so rows are never stale, and a `save` or a `break`
        in the loop leaves no trace of the examples read ahead.

        Args:
            examples: Each step's ids or, with `ids`, anything.
            ids: Picks an example's ids. With it, `(batch, example)` pairs are yielded.
            mask: Picks its mask.
            lengths: Picks its lengths.
            weights: Picks its weights.
            depth: How many examples to read ahead.
        """
        with self._store.together("prefetch"):
            for name, pick in {"ids": ids, "mask": mask, "lengths": lengths, "weights": weights}.items():
                if pick is not None and not callable(pick):
                    raise InputError(f"{name} is a {type(pick).__name__}. Give a function of an example.")
            depth = whole_number("depth", depth, minimum=0)

        def request_of(example: Any) -> Request:
            others = (pick(example) if pick else None for pick in (mask, lengths, weights))
            return Request.of(self._features, ids(example) if ids else example, *others)

        def batches() -> Iterator[Any]:
            with contextlib.closing(staged(examples, request_of, self._prepare, depth)) as coming:
                while True:
                    with self._store.together("lookup") as meeting:
                        if (each := next(coming, None)) is None:
                            meeting.purpose = "the end of its examples"
                            return
                        (example, request, future), start = each, time.perf_counter()
                        self._announce(request, future.result(), meeting, True)
                    batch = self._serve(request, future.result(), meeting, start)
                    yield (batch, example) if ids else batch

        return batches()

    def update(self, batch: Batch | Sequence[Batch], grads: Any) -> None:
        """Takes one optimizer step on the batch's current rows, wherever they live by now.

        Other rows and their state do not move. Lists of batches and gradients make one step, in which a
        key's gradients are added up. Each batch may be updated once. It brings back no key that was
        deleted since its lookup.

        Args:
            batch: What `lookup` returned, or a list of that.
            grads: The gradient with respect to `batch.rows`, or a list of them.
        """
        with contextlib.ExitStack() as stack:
            with self._store.together("update") as meeting:
                batches, grads = _gradients.paired(batch, grads, self._dim)
                # The prefetch thread may want the lock while the step runs.
                if self._implementation == "cpu":
                    jax.block_until_ready(grads)
                stack.enter_context(self._changing())
                meeting.settings["The list of batches, by number,"] = serials = self._tickets.check(batches)
                fetched = self._store.fetch(batches)
            self._store.update(fetched, grads, self._step + 1)
            self._step += 1
            self._tickets.spend(serials)

    def _known(self, ids: Any) -> Request:
        """The request of a call that inserts nothing, where a misspelt feature would look like unseen ids."""
        request = Request.of(self._features, ids)
        self._features.require(request.features)
        return request

    def read(self, ids: Any) -> Any:
        """Returns NumPy rows with the structure of `ids`, and changes nothing.

        An id that the table has not seen gives its initial row.
        """
        with self._store.together("read"):
            request = self._known(ids)
        with self._reading():
            (rows,) = self._store.visit(lambda tiers, keys: [_bulk.read(tiers, keys)], request.keys)
        return request.mirror(rows)

    def write(self, ids: Any, rows: Any) -> None:
        """Sets rows, given with the structure that `read` returns. A repeated id gets its last row.

        Unseen ids are admitted. Optimizer state and frequencies stay, and versions become `step`.
        """
        with self._store.together("write") as meeting:
            request = Request.of(self._features, ids)
            flat = request.flatten("rows", rows, "float32", (self._dim,))
            meeting.note["features"] = list(request.shapes)
        with self._changing():
            self._write(request, meeting, rows=flat)

    def _write(self, request: Request, meeting: Meeting, rows: np.ndarray, **columns: np.ndarray) -> None:
        self._features.adopt(name for note in meeting.notes for name in note["features"])
        self._features.wide.update(request.wide)
        if self._store.processes.count > 1:  # Messages hold only NumPy's own types.
            rows = rows.astype(np.float32, copy=False)
        self._store.visit(functools.partial(_bulk.write, step=self._step), request.keys, rows=rows, **columns)

    def ids(self, feature: str | None = None) -> Any:
        """Returns the sorted int64 ids of `feature` that have a row, on this process's shards.

        With no feature it returns all ids as `read` takes them: one array if the table has only ever had
        bare ids, or else a dictionary, in which the bare ids' feature is "".
        """
        with self._lock:
            if feature is not None:
                self._features.tag(feature)
                self._features.require([feature])
            held, names = _bulk.held_ids(self._store.tiers), sorted(self._features.own)

        def ids(name: str) -> np.ndarray:
            return held.get(self._features.tag(name), np.empty(0, np.int64))

        if feature is None and names not in ([], [DEFAULT_FEATURE]):
            return {name: ids(name) for name in names}
        return ids(DEFAULT_FEATURE if feature is None else feature)

    def delete(self, ids: Any) -> int:
        """Forgets ids, with their state and frequencies, and returns how many rows that freed for reuse."""
        with self._store.together("delete"):
            request = self._known(ids)
        with self._changing():
            before = len(self)
            self._store.visit(_bulk.delete, request.keys)
            return before - len(self)

    def expire(self, *, max_age: int | None = None, min_norm: float | None = None) -> int:
        """Deletes the keys that fail either test, and returns how many rows that freed.

        Args:
            max_age: The most that `step` may be ahead of a key's version.
            min_norm: The least Euclidean norm that a row may have.
        """
        with self._store.together("expire") as meeting:
            age, norm = _bulk.expiry_limits(max_age, min_norm)
            meeting.settings.update(max_age=age, min_norm=norm)
        with self._changing():
            before = len(self)
            with self._store.together("the ages in expire"):
                if max_age is not None:
                    _bulk.refuse_unknown_ages(self._store.tiers, self._step, age)
            with self._store.together("the end of expire"):
                for tiers in self._store.tiers:
                    _bulk.expire(tiers, self._step - age, norm)
            return before - len(self)

    def export_arrays(self, ids: Any = None) -> _arrays.ExportedArrays:
        """Returns `(keys, values, frequencies, versions)` of `ids`, or of `self.ids()`, with their structure.

        An id that the table has not seen gives its initial row, a frequency of 0, and `step` as its version.
        """
        with self._reading():
            with self._store.together("export_arrays"):
                request = self._known(self.ids() if ids is None else ids)
            columns = self._store.visit(functools.partial(_bulk.export, step=self._step), request.keys)
        return _arrays.exported(*map(request.mirror, (ids_of(request.keys).copy(), *columns)))

    def import_arrays(
        self,
        keys: Any,
        values: Any,
        *exported: Any,
        frequencies: Any = None,
        versions: Any = None,
        step: int | None = None,
    ) -> None:
        """Does what `write` does, and also sets the keys' frequencies and versions if they are given.

        Give those two by name, since DeepRec exports them in the other order and their values cannot tell
        them apart. Only the very arrays that `export_arrays` returned may follow in their places, as in
        `import_arrays(*table.export_arrays())`.

        Pass the source's `step` to move this table's up to it, so that the imported keys have their ages.
        """
        with self._changing():
            with self._store.together("import_arrays") as meeting:
                request = Request.of(self._features, keys)
                rows = request.flatten("values", values, "float32", (self._dim,))
                step = self._step if step is None else step
                meeting.settings["step"] = step = whole_number(
                    "step", step, minimum=self._step, maximum=2**62
                )
                named = _arrays.by_name(exported, frequencies, versions)
                columns = _arrays.imported_columns(request, *named, step)
                meeting.note["features"] = list(request.shapes)
            self._step = step
            self._write(request, meeting, rows, **columns)

    def scan(self) -> Iterator[np.ndarray]:
        """Every local row with its key, frequency, version and state, in a checkpoint's blocks."""
        for tiers in self._store.tiers:
            blocks = _checkpoint.elements(tiers, ROWS)
            while True:
                with self._store.by_device():
                    block = next(blocks, None)
                if block is None:
                    break
                yield block

    _entries = scan

    def save(
        self, path: _Folder, *, extra: Any = None, incremental: bool = False, overwrite: bool = False
    ) -> _checkpoint.SaveResult:
        """Writes a checkpoint into the folder `path`. An earlier one there stays whole until this one is.

        Args:
            path: A folder, which is created if need be.
            extra: A pytree of arrays, numbers and strings that commits with the table, such as the dense
                model and the data cursor. Several processes give the same one, or all but the first None.
            incremental: Write only the keys that changed, if `path` holds this table's last save or the
                checkpoint that it was restored from, and would not grow past twice the table's size.
            overwrite: Replace a checkpoint even if it is another table's or another run's.

        Returns:
            Whether the save was `incremental`, and how many `rows` and `nbytes` it wrote.
        """
        with self._reading(), uninterrupted(allow_ctrl_c=True):
            features = {name: self._features.tag(name) for name in sorted(self._features.own)}
            content = self._options() | {"step": self._step, "features": features}
            return self._checkpoints.save(path, content, extra, incremental, overwrite is True)

    @classmethod
    def restore(
        cls, path: _Folder, *, cache_rows: int, optimizer: Any, extra: Any = None, **options: Any
    ) -> Self:
        """Loads a checkpoint of any size, and warms the cache with the most frequent keys that fit.

        Args:
            path: The folder that `save` wrote.
            cache_rows: As for a new table. It need not be what it was.
            optimizer: One with the saved structure of state. Its hyperparameters may differ.
            extra: A pytree with the structure of the saved `extra`, whose containers `table.extra` then has.
                Its arrays must have the saved shapes and types, unless they are empty. Without it, named
                tuples come back in a class that stands in for theirs, and dataclasses as dictionaries.
                Arrays come back as NumPy's.
            **options: A new table's other options. `seed`, `initializer` and `min_count` default to the saved
                ones, but a checkpoint cannot hold an initializer that is a function. `mesh` need not be
                what it was.
        """
        placement = Placement.of(options.get("mesh"), options.get("axis_name"))
        with processes_of(placement).together("restore") as meeting:
            stored = TableFile(_checkpoint.checked_folder(path))
            options = _checkpoint.restored_options(stored, options)
            meeting.settings["The checkpoint's checksum"] = checksum(stored.content)[:16]
        table = cls(cache_rows=cache_rows, optimizer=optimizer, **options)
        with table._store.together("the end of restore"), table._store.by_device():
            table.extra = _checkpoint.stored_tree(stored, "extra", extra)
            table._features.adopt(stored.content["features"])
            table._checkpoints.load(stored, table._features)
            table._step = stored.content["step"]
        return table
