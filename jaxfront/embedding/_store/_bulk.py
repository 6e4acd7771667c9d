"""The calls that read, write and delete keys by hand."""

import functools

import numpy as np

from jaxfront._core._errors import InputError, finite_number, whole_number
from jaxfront._core._mesh import Barrier
from jaxfront._core._types import PyTree
from jaxfront.embedding._batch._keys import DEFAULT_FEATURE, ids_of
from jaxfront.embedding._batch._query import Query
from jaxfront.embedding._shard import _blocks
from jaxfront.embedding._store._arrays import Counters, ExportedArrays, exported
from jaxfront.embedding._store._owners import on_owners
from jaxfront.embedding._store._state import Store
from jaxfront.embedding._types import PerFeature


def _query_of_known(store: Store, ids: PerFeature) -> Query:
    """That of a call that inserts nothing, where a misspelt feature would look like unseen ids."""
    query = Query.of(store.features, ids)
    store.features.require(query.features)
    return query


def read(store: Store, ids: PerFeature) -> PyTree:
    with store.together("read"):
        query = _query_of_known(store, ids)
    with store.reading():
        (rows,) = on_owners(store, lambda shard, keys: [_blocks.read(shard, keys)], query.keys)
    return query.mirror(rows)


def held_ids(store: Store, feature: str | None) -> PyTree:
    with store.lock:
        if feature is not None:
            store.features.tag(feature)
            store.features.require([feature])
        by_tag = _blocks.held_ids(store.shards)
        names = sorted(store.features.known)

    def ids(name: str) -> np.ndarray:
        return by_tag.get(store.features.tag(name), np.empty(0, np.int64))

    if feature is None and names not in ([], [DEFAULT_FEATURE]):
        return {name: ids(name) for name in names}
    return ids(DEFAULT_FEATURE if feature is None else feature)


def export_arrays(store: Store, ids: PerFeature | None) -> ExportedArrays:
    with store.reading():
        with store.together("export_arrays"):
            query = _query_of_known(store, held_ids(store, None) if ids is None else ids)
        columns = on_owners(store, functools.partial(_blocks.export, step=store.step), query.keys)
    return exported(*map(query.mirror, (ids_of(query.keys).copy(), *columns)))


def write(store: Store, ids: PerFeature, rows: PerFeature) -> None:
    with store.together("write") as barrier:
        query = Query.of(store.features, ids)
        flat = query.flatten("rows", rows, "float32", (store.options.dim,))
        barrier.note["features"] = list(query.shapes)
    with store.changing():
        _write(store, query, barrier, flat)


def import_arrays(
    store: Store, keys: PerFeature, values: PerFeature, counters: Counters, step: int | None
) -> None:
    with store.changing():
        with store.together("import_arrays") as barrier:
            query = Query.of(store.features, keys)
            rows = query.flatten("values", values, "float32", (store.options.dim,))
            step = whole_number(
                "step", store.step if step is None else step, minimum=store.step, maximum=2**62
            )
            columns = counters.columns(query, step)
            barrier.settings["step"] = step
            barrier.note["features"] = list(query.shapes)
        store.step = step
        _write(store, query, barrier, rows, **columns)


def _write(store: Store, query: Query, barrier: Barrier, rows: np.ndarray, **columns: np.ndarray) -> None:
    store.features.add(name for note in barrier.notes for name in note["features"])
    store.features.wide.update(query.wide)
    if store.processes.count > 1:  # Messages hold only NumPy's own types.
        rows = rows.astype(np.float32, copy=False)
    on_owners(store, functools.partial(_blocks.write, step=store.step), query.keys, rows=rows, **columns)


def delete(store: Store, ids: PerFeature) -> int:
    with store.together("delete"):
        query = _query_of_known(store, ids)
    with store.changing():
        before = len(store)
        on_owners(store, _blocks.delete, query.keys)
        return before - len(store)


def expire(store: Store, max_age: int | None, min_norm: float | None) -> int:
    with store.together("expire") as barrier:
        if max_age is None and min_norm is None:
            raise InputError("expire was given no test. Give max_age=, min_norm= or both.")
        # Every key passes a test that was left out.
        age = 2**62 if max_age is None else whole_number("max_age", max_age, minimum=0, maximum=2**62)
        norm = 0.0 if min_norm is None else float(finite_number("min_norm", min_norm))
        barrier.settings.update(max_age=age, min_norm=norm)
    with store.changing():
        before = len(store)
        with store.together("the ages in expire"):
            if max_age is not None:
                _blocks.refuse_unknown_ages(store.shards, store.step, age)
        with store.together("the end of expire"):
            for shard in store.shards:
                _blocks.expire(shard, store.step - age, norm)
        return before - len(store)
