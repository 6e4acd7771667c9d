"""Has each key's shard do some work on it, on whichever process that shard is."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxfront._core._mesh import Barrier, Processes, packed, unpacked
from jaxfront._io.store._table_file import shard_of
from jaxfront.embedding._mesh._placement import grouped
from jaxfront.embedding._store._state import Store

Work = Callable[..., Sequence[np.ndarray] | None]
"""Takes a shard, some of its keys and their columns by name, and returns arrays by key."""


def on_owners(store: Store, work: Work, keys: np.ndarray, **columns: np.ndarray) -> Sequence[np.ndarray]:
    """Returns the results of `work` in the keys' order. With several processes it is a collective."""
    placement = store.placement
    processes = store.processes
    if placement is None:
        return work(store.shards[0], keys, **columns) or ()
    if processes.count == 1:
        return _on_local_owners(store, work, keys, columns)

    with store.together("the sending of ids") as sending:
        groups = grouped(placement.holders[shard_of(keys, store.shard_count)], processes.count)
        arrays = [keys, *columns.values()]
        messages = [packed(list(columns), *(array[group] for array in arrays)) for group in groups]
        announce_messages(processes, sending, messages)
    messages = send_messages(processes, sending, messages)

    with store.together("the answering of ids") as answering:
        for process in placement.in_mesh_order(range(processes.count)):  # So that the last write wins.
            names, theirs, *arrays = unpacked(messages[process])
            answers = _on_local_owners(store, work, theirs, dict(zip(names.tolist(), arrays, strict=True)))
            messages[process] = packed(*answers)
        announce_messages(processes, answering, messages)
    messages = send_messages(processes, answering, messages)
    return _merged(groups, (list(unpacked(message)) for message in messages))


def announce_messages(processes: Processes, barrier: Barrier, messages: Sequence[bytes]) -> None:
    """Tells the others how long this process's messages to them are."""
    lengths = (len(message) for to, message in enumerate(messages) if to != processes.index)
    barrier.note["longest"] = max(lengths, default=0)


def send_messages(processes: Processes, barrier: Barrier, messages: Sequence[bytes]) -> list[bytes]:
    """Sends the messages that were announced at `barrier`, and returns each process's to this one."""
    return processes.all_to_all(messages, max(note["longest"] for note in barrier.notes))


def _on_local_owners(
    store: Store, work: Work, keys: np.ndarray, columns: dict[str, np.ndarray]
) -> list[np.ndarray]:
    by_shard = grouped(shard_of(keys, store.shard_count), store.shard_count)
    groups = [by_shard[number] for number in store.shard_numbers]
    answers = (
        work(shard, keys[group], **{name: array[group] for name, array in columns.items()}) or ()
        for shard, group in zip(store.shards, groups, strict=True)
    )
    return _merged(groups, answers)


def _merged(groups: Sequence[np.ndarray], answers: Iterator[Sequence[np.ndarray]]) -> list[np.ndarray]:
    """Puts each group's answers where its keys were."""
    total = sum(map(len, groups))
    merged: list[np.ndarray] = []
    for group, arrays in zip(groups, answers, strict=True):
        merged = merged or [np.empty((total, *array.shape[1:]), array.dtype) for array in arrays]
        for whole, array in zip(merged, arrays, strict=True):
            whole[group] = array
    return merged
