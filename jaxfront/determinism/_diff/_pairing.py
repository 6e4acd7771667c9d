"""Lines the records of two logs up, and keeps what `diff` reports of them."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxfront.determinism._diff._matching import same_argmax, same_digest, shown_record
from jaxfront.determinism._diff._rows import DIGEST, REQUEST, STEP, TENSOR, Record, Row, value_of
from jaxfront.determinism._diff._source import Basis, Keyed
from jaxfront.determinism._log._format import role
from jaxfront.determinism._log._secret import Key

# From this many repeats of a key, a deque's constant-time removal is worth its size.
_MANY_REPEATS = 64


@dataclasses.dataclass(slots=True)
class RequestComparison:
    """What `diff` found for one request.

    Attributes:
        request: its id.
        identical: whether both logs hold the same records of it, and its inputs agree.
        records: how many pairs of its records were compared.
        last_position: the highest position that both logs hold.
        first_position: the lowest position at which a digest differs.
        first_argmax_position: the lowest at which the argmax of its logits differs, or of any tensor if the
            logs have none named `logits`.
        inputs_differ: whether its inputs differed by `first_position`, or anywhere if that is None. None if
            the logs do not say.
        fully_compared: false if the logs' secrets kept a record, an argmax or its inputs from being compared.
            The other fields then speak only of the rest.
    """

    request: str | int
    identical: bool = True
    records: int = 0
    last_position: int | None = None
    first_position: int | None = None
    first_argmax_position: int | None = None
    inputs_differ: bool | None = None
    fully_compared: bool = True


class Finding(NamedTuple):
    """A record that differs from its `partner` in the second log, or that only log `side` holds.

    A request that diverges often ends elsewhere, so its missing records are effects, not causes, and come
    last. So does the lack of FastDeploy's probabilities, which are optional. `number` is its place in a log.
    """

    record: Record
    partner: Record | None
    side: int
    is_effect: bool
    number: int
    same_argmax: bool | None


class Pairing:
    """Reads two logs in step, holding only the records whose partners have not come yet.

    Requests are keyed by their JSON text, and whole tensors by "".

    Attributes:
        compared: the number of pairs whose digests were compared.
        uncompared: as in `Comparison`, as the keys of a dictionary.
        requests: in the order in which they were met. Their `inputs_differ` is left for the caller.
        input_places: for each request whose tensors named `inputs` were compared, the lowest position, or
            else step, at which one differs. Infinite if none does.
        unknown_input_places: the same, for the lowest that could not be compared.
    """

    def __init__(
        self, first: Iterator[Keyed], second: Iterator[Keyed], basis: Basis, key: Key | None
    ) -> None:
        self.compared = 0
        self.uncompared: dict[str, None] = {}
        self.key, self._by_figures = key, basis == "figures"
        self._first: tuple[Row, Row | None, int] | None = None
        self.requests: dict[str, RequestComparison] = {}
        self.input_places: dict[str, float] = {}
        self.unknown_input_places: dict[str, float] = {}
        self._rank: tuple[bool, float, int] = (True, math.inf, 0)
        self._roles: dict[str, str] = {}
        self._has_logits = False
        waiting_a, waiting_b, compare = _Waiting(), _Waiting(), self._compare
        for a, b in itertools.zip_longest(first, second):
            if a and b and a[0] == b[0] and a[0] not in waiting_a and a[0] not in waiting_b:
                compare(a[1], a[2], b[2])
                continue
            if a and a[0] in waiting_b:
                compare(a[1], a[2], waiting_b.take(a[0])[1])
            elif a:
                waiting_a.add(*a)
            if b and b[0] in waiting_a:
                compare(*waiting_a.take(b[0]), b[2])
            elif b:
                waiting_b.add(*b)
        for side, waiting in enumerate((waiting_a, waiting_b)):
            for number, row in waiting.drain():
                is_effect = bool(row[REQUEST]) or (basis == "md5" and self._role(row[TENSOR]) == "probs")
                if (rank := (is_effect, int(row[STEP]), number)) < self._rank:
                    self._rank, self._first = rank, (row, None, side)
                if row[REQUEST]:
                    self.request(row[REQUEST]).identical = False

    def request(self, text: str) -> RequestComparison:
        found = self.requests.get(text)
        if found is None:
            found = self.requests[text] = RequestComparison(value_of(text))
        return found

    def leave_out(self, what: str, request: str) -> None:
        """Notes something that the logs' secrets keep from being compared."""
        self.uncompared[what] = None
        if request:
            self.request(request).fully_compared = False

    def finding(self) -> Finding | None:
        """The earliest finding."""
        if self._first is None:
            return None
        row, partner, side = self._first
        is_effect, _, number = self._rank
        record = shown_record(row, self.key)
        if partner is None:
            return Finding(record, None, side, is_effect, number, None)
        same = same_argmax(row, partner, self.key)
        return Finding(record, shown_record(partner, self.key), side, is_effect, number, same)

    def _role(self, tensor: str) -> str:
        """Works out "inputs", "logits", "probs" or "other" from a name, and remembers it."""
        name = value_of(tensor)
        kind = role(name) if role(name) in ("logits", "probs") else "other"
        kind = self._roles[tensor] = "inputs" if name.partition("/")[0] == "inputs" else kind
        return kind

    def _argmax_differs(self, a: Row, b: Row) -> bool:
        same = same_argmax(a, b, self.key)
        if same is None:
            self.leave_out("argmax", a[REQUEST])
        return same is False

    def _compare(self, number: int, a: Row, b: Row) -> None:
        step, _, tensor, _, owner, place, digest, _, _, _ = a
        kind = self._roles.get(tensor) or self._role(tensor)
        same = digest == b[DIGEST] or same_digest(a, b, self.key)
        if same is None:
            self.leave_out(value_of(tensor), owner)
            if kind == "inputs":
                lowest = self.unknown_input_places.get(owner, math.inf)
                self.unknown_input_places[owner] = min(lowest, int(place or step))
            return
        self.compared += 1
        differs = not same or (self._by_figures and self._argmax_differs(a, b))
        if differs and (rank := (False, int(step), number)) < self._rank:
            self._rank, self._first = rank, (a, b, 0)
        if kind == "inputs":
            lowest = self.input_places.get(owner, math.inf)
            self.input_places[owner] = min(lowest, int(place or step)) if differs else lowest
        if not owner:
            return
        request = self.requests.get(owner) or self.request(owner)
        request.records += 1
        if differs:
            request.identical = False
        if not place:
            return
        if kind == "logits" and not self._has_logits:
            self._has_logits = True
            for each in self.requests.values():
                each.first_argmax_position = None
        position = int(place)
        if request.last_position is None or position > request.last_position:
            request.last_position = position
        if not differs:
            return
        if request.first_position is None or position < request.first_position:
            request.first_position = position
        if (kind == "logits" or not self._has_logits) and self._argmax_differs(a, b):
            known = request.first_argmax_position
            request.first_argmax_position = position if known is None else min(known, position)


class _Waiting(dict[str, Any]):
    """Numbered rows by key, the repeats of one in a queue.

    A whole log may have to wait, so each row is joined into one string. That takes a quarter of the memory,
    and the garbage collector does not walk it.
    """

    def add(self, key: str, number: int, row: Row) -> None:
        packed = "\n".join(row) + f"\n{number}"
        held = self.setdefault(key, packed)
        if held is packed:
            return
        if type(held) is str:
            self[key] = [held, packed]
            return
        held.append(packed)
        if len(held) == _MANY_REPEATS:
            self[key] = collections.deque(held)

    def take(self, key: str) -> tuple[int, Row]:
        held = packed = self.pop(key)
        if type(held) is not str:
            packed = held[0]
            del held[0]
            if held:
                self[key] = held
        return _unpack(packed)

    def drain(self) -> Iterator[tuple[int, Row]]:
        """The first row of each key, in order. Each is freed as it goes."""
        for key, held in self.items():
            self[key] = None
            yield _unpack(held if type(held) is str else held[0])
        self.clear()


def _unpack(packed: str) -> tuple[int, Row]:
    fields = packed.split("\n")
    return int(fields.pop()), fields
