"""A table's rows on a mesh: each device has tiers of its own, for the keys that hash to it."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxfront._core._mesh import Meeting, packed, unpacked
from jaxfront._io.store._table_file import shard_of
from jaxfront.embedding._batch._bags import Bags
from jaxfront.embedding._batch._batch import Batch
from jaxfront.embedding._batch._keys import padded_size
from jaxfront.embedding._batch._request import Request, label
from jaxfront.embedding._cache._interface import Array
from jaxfront.embedding._mesh import _routing as routing
from jaxfront.embedding._mesh._exchange import Route
from jaxfront.embedding._mesh._placement import Placement, grouped
from jaxfront.embedding._stats import Stats
from jaxfront.embedding._store import Store, Use, Work, served, ticket_for
from jaxfront.embedding._tiers import Fetched, Tiers


class _Prepared(NamedTuple):
    """With the whole batch at hand, a process knows what its shards owe. With a part, it has `messages`."""

    asked: routing.Asked
    owed: Sequence[routing.Owed] = ()
    messages: Sequence[bytes] = ()


class MeshStore(Store):
    """Every meeting carries a census, so that `len` and `stats` are global without being collectives."""

    def __init__(self, make_tiers: Callable[..., Tiers], placement: Placement, *, sorts_to_add: bool) -> None:
        self._placement, self.processes = placement, placement.shards.processes
        self.numbers, self.count = placement.local, placement.count
        self.devices = [placement.shards.devices[number] for number in self.numbers]
        super().__init__(make_tiers, sorts_to_add=sorts_to_add)
        self._censuses = [self._census()] * self.processes.count
        # The last batch's keys, on the devices and as the tiers know them.
        self._last_keys: tuple[jax.Array | None, Sequence[np.ndarray]] = None, ()

    def _census(self) -> list[Any]:
        """The local shards' number of rows, and then their statistics."""
        each = ([len(tiers), *vars(tiers.stats).values()] for tiers in self.tiers)
        return [sum(column) for column in zip(*each, strict=True)]

    def _totals(self) -> list[Any]:
        if self.processes.count == 1:
            return self._census()
        return [sum(column) for column in zip(*self._censuses, strict=True)]

    def __len__(self) -> int:
        return self._totals()[0]

    def stats(self) -> Stats:
        for tiers in self.tiers:
            tiers.settle()
        stalled = sum(tiers.stats.stalled_seconds for tiers in self.tiers)
        return dataclasses.replace(Stats(*self._totals()[1:]), stalled_seconds=stalled)

    @contextlib.contextmanager
    def together(self, purpose: str) -> Iterator[Meeting]:
        meeting, census = Meeting(purpose), f"census {self.table}"  # One out of turn may bring another's.
        try:
            with self.processes.together(purpose) as meeting:
                meeting.settings["The table in use, by number,"] = self.table
                try:
                    yield meeting
                finally:
                    meeting.note[census] = self._census()
        finally:
            for process, note in enumerate(meeting.notes):
                self._censuses[process] = note.get(census, self._censuses[process])

    def by_device(self) -> AbstractContextManager[Any]:
        return jax.set_mesh(None)  # Under the user's mesh, a call on one device would be refused.

    def _prepare_whole(self, request: Request) -> _Prepared:
        asked = routing.ask(request, range(self.count), self.count)
        return _Prepared(asked, owed=routing.owe(asked.wishes, self.numbers, self.count))

    def prepare(self, request: Request) -> _Prepared:
        if self.processes.count == 1:
            return self._prepare_whole(request)
        asked = routing.ask(request, self.numbers, self.count)
        groups = grouped(self._placement.holders[asked.wishes[:, routing.OWNER]], self.processes.count)
        return _Prepared(asked, messages=[asked.wishes.take(group, axis=0).tobytes() for group in groups])

    def foreseen(self, prepared: _Prepared) -> Sequence[np.ndarray]:
        return [owed.keys for owed in prepared.owed]

    def _longest(self, messages: Sequence[bytes]) -> int:
        return max((len(each) for to, each in enumerate(messages) if to != self.processes.index), default=0)

    def announce(self, request: Request, prepared: _Prepared, meeting: Meeting) -> None:
        lengths = _lengths(request)
        meeting.settings["The features of ids"] = "no dictionary" if request.is_bare else list(request.shapes)
        for argument, shapes in {"ids": request.shapes, "lengths": lengths}.items():
            for name, shape in shapes.items():
                meeting.settings[f"The shape of {label(argument, name)} after its first axis"] = shape[1:]
        weighted = [name for name, bags in request.bags.items() if bags.weights is not None]
        meeting.settings["The features with weights"] = sorted(weighted)
        # Each shard's number of lines, or None where the local shards cannot have equal numbers.
        meeting.note["lines"] = [
            shape[0] // len(self.numbers)
            if shape and all(shape) and shape[0] % len(self.numbers) == 0
            else None
            for shape in request.shapes.values()
        ]
        meeting.note["bags"] = [math.prod(shape[:1]) for shape in lengths.values()]
        meeting.note["longest"] = self._longest(prepared.messages)

    def _in_mesh_order(self, by_process: Sequence[Any]) -> list[Any]:
        return [by_process[process] for process in dict.fromkeys(self._placement.holders.tolist())]

    def _whole(self, request: Request) -> Request:
        """The request of all processes together."""
        names = sorted(request.bags)
        given = [array for name in names for array in request.bags[name] if array is not None]
        firsts = np.array([math.prod(shape[:1]) for shape in request.shapes.values()], np.int64)
        requests = []
        for keys, lines, *arrays in self._in_mesh_order(self.processes.gather(request.keys, firsts, *given)):
            shapes = {
                name: (count, *shape[1:])
                for (name, shape), count in zip(request.shapes.items(), lines.tolist(), strict=True)
            }
            theirs = iter(arrays)
            bags = {
                name: Bags(*(None if own is None else next(theirs) for own in request.bags[name]))
                for name in names
            }
            requests.append(Request(keys, shapes, bags, request.is_bare))
        return routing.concatenated(requests)

    def lookup(self, request: Request, prepared: _Prepared, meeting: Meeting, use: Use | None) -> Batch:
        placement, notes, is_whole = self._placement, meeting.notes, self.processes.count == 1
        if not is_whole and any(
            None in note["lines"] or note["lines"] != notes[0]["lines"] for note in notes
        ):
            # Some of a process's ids are then another's devices' to hold.
            request, is_whole = self._whole(request), True
            prepared = self._prepare_whole(request)
        asked, owed, total = prepared.asked, prepared.owed, len(request.keys)
        if not is_whole:
            messages = self.processes.all_to_all(prepared.messages, max(note["longest"] for note in notes))
            wishes = np.frombuffer(b"".join(messages), np.uint32).reshape(-1, routing.WISH_WORDS)
            owed, total = routing.owe(wishes, self.numbers, self.count), asked.ids_each * self.count

        # Room comes first on every shard, so that a full disk on one leaves all as they were.
        with self.together("the middle of lookup") as middle:
            for tiers, each in zip(self.tiers, owed, strict=True):
                if use is not None:
                    tiers.make_room(padded_size(total, len(each.keys)))
            middle.note["needs"] = [
                max(len(each.keys) for each in owed),
                max(each.slots_needed for each in owed),
            ]
        most_keys, most_slots = map(max, zip(*(note["needs"] for note in middle.notes), strict=True))
        size = padded_size(total, most_keys)
        slots = routing.slots_for(total, asked.ids_each, most_slots, self.count)

        with self.together("the end of lookup"):
            keys, counts = zip(*(each.padded(size) for each in owed), strict=True)
            rows = placement.joined(
                [served(*each, use) for each in zip(self.tiers, keys, counts, strict=True)]
            )
            place = functools.partial(placement.placed, is_whole=is_whole)
            positions = jax.tree.map(place, request.mirror(asked.positions(slots, self.count)))
            bags = jax.tree.map(place, request.bags) if is_whole else self._joined_bags(request, notes)
            route = Route(
                placement.joined([each.wanted(size, slots, self.count) for each in owed]), placement
            )
            self._last_keys = placement.joined(keys), keys
            if self.processes.count > 1:  # For the census. The meeting waits for the devices anyway.
                for tiers in self.tiers:
                    tiers.settle()
        return Batch(rows, positions, bags, self._last_keys[0], ticket_for(use), self._sorts_to_add, route)

    def _joined_bags(self, request: Request, notes: Sequence[dict[str, Any]]) -> dict[str, Bags]:
        """The bags of all processes, each of which has ids for its own shards."""
        bags, lengths = dict(request.bags), {}
        turn = self._in_mesh_order(range(self.processes.count)).index(self.processes.index)
        for number, (name, shape) in enumerate(_lengths(request).items()):
            lines, width = [note["bags"][number] for note in self._in_mesh_order(notes)], math.prod(shape[1:])
            bags[name] = routing.renumbered(bags[name], sum(lines[:turn]) * width, sum(lines) * width)
            bags[name] = bags[name]._replace(lengths=None)
            lengths[name] = np.zeros((sum(lines), *shape[1:]), np.int32)  # Pooling reads only their shape.
        bags = jax.tree.map(functools.partial(self._placement.placed, is_whole=False), bags)
        for name, array in lengths.items():
            bags[name] = bags[name]._replace(lengths=self._placement.placed(array, is_whole=True))
        return bags

    def _keys_of(self, batch: Batch) -> Sequence[np.ndarray]:
        if batch._keys is self._last_keys[0]:
            return self._last_keys[1]
        return [np.asarray(part) for part in self._placement.parts(batch._keys)]

    def _parts(self, grads: Array) -> Sequence[Array]:
        return self._placement.parts(grads)

    def _step(self, by_shard: Sequence[tuple[Fetched, Array]], step: int) -> None:
        try:
            super()._step(by_shard, step)
        except BaseException:  # Other shards may have taken the step.
            for tiers in self.tiers:
                tiers.abandon()
            raise

    def visit(self, work: Work, keys: np.ndarray, **columns: np.ndarray) -> Sequence[np.ndarray]:
        if self.processes.count == 1:
            return self._visit_here(work, keys, columns)
        with self.together("the sending of ids") as sending:
            groups = grouped(self._placement.holders[shard_of(keys, self.count)], self.processes.count)
            arrays = [keys, *columns.values()]
            messages = [packed(list(columns), *(array[group] for array in arrays)) for group in groups]
            sending.note["longest"] = self._longest(messages)
        messages = self.processes.all_to_all(messages, max(note["longest"] for note in sending.notes))
        with self.together("the answering of ids") as answering:
            for process in self._in_mesh_order(range(self.processes.count)):
                names, theirs, *arrays = unpacked(messages[process])
                answers = self._visit_here(work, theirs, dict(zip(names.tolist(), arrays, strict=True)))
                messages[process] = packed(*answers)
            answering.note["longest"] = self._longest(messages)
        messages = self.processes.all_to_all(messages, max(note["longest"] for note in answering.notes))
        return _merged(groups, (list(unpacked(message)) for message in messages))

    def _visit_here(self, work: Work, keys: np.ndarray, columns: dict[str, np.ndarray]) -> list[np.ndarray]:
        groups = grouped(shard_of(keys, self.count), self.count)[self.numbers.start : self.numbers.stop]
        answers = (
            work(tiers, keys[group], **{name: array[group] for name, array in columns.items()}) or ()
            for tiers, group in zip(self.tiers, groups, strict=True)
        )
        return _merged(groups, answers)


def _lengths(request: Request) -> dict[str, tuple[int, ...]]:
    """The shapes of the ragged features' lengths."""
    return {
        name: bags.lengths.shape for name, bags in sorted(request.bags.items()) if bags.lengths is not None
    }


def _merged(groups: Sequence[np.ndarray], answers: Iterator[Sequence[np.ndarray]]) -> list[np.ndarray]:
    """Puts each group's answers where its keys were."""
    total, merged = sum(map(len, groups)), list[np.ndarray]()
    for group, arrays in zip(groups, answers, strict=True):
        merged = merged or [np.empty((total, *array.shape[1:]), array.dtype) for array in arrays]
        for whole, array in zip(merged, arrays, strict=True):
            whole[group] = array
    return merged
