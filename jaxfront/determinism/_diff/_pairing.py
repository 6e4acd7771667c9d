"""Lines up the records of two logs, holding only those whose partners have not come yet."""

import collections
import itertools
from collections.abc import Iterator
from typing import TypeAlias

from jaxfront.determinism._diff._rows import Row

# What a record shares with its partner in the other log, its number in its own log, and its row.
Labelled: TypeAlias = tuple[str, int, Row]
# A row of each log, or of one alone, after the number of the first of them.
Pair: TypeAlias = tuple[int, Row | None, Row | None]

# From this many repeats of a label, a deque's constant-time removal is worth its size.
_MANY_REPEATS = 64
# No field of a row holds one.
_SEPARATOR = "\n"


def pair_records(first: Iterator[Labelled], second: Iterator[Labelled]) -> Iterator[Pair]:
    """Reads two logs in step, and pairs the repeats of a label in order.

    After all pairs come the records without a partner: the earliest of each label, the first log's first.
    """
    waiting_a = _Waiting()
    waiting_b = _Waiting()
    for a, b in itertools.zip_longest(first, second):
        if a and b and a[0] == b[0]:
            has_queue = (waiting_a or waiting_b) and (a[0] in waiting_a or a[0] in waiting_b)
            if not has_queue:
                yield a[1], a[2], b[2]
                continue
        if a:
            label, number, row = a
            if label in waiting_b:
                yield number, row, waiting_b.take(label)[1]
            else:
                waiting_a.add(label, number, row)
        if b:
            label, number, row = b
            if label in waiting_a:
                number, partner = waiting_a.take(label)
                yield number, partner, row
            else:
                waiting_b.add(label, number, row)
    yield from ((number, row, None) for number, row in waiting_a.drain())
    yield from ((number, None, row) for number, row in waiting_b.drain())


class _Waiting(dict[str, str | list[str] | collections.deque[str]]):
    """Numbered rows by label, with a queue for the repeats of one.

    A whole log may have to wait, so each row is joined into one string. That takes a quarter of the memory,
    and the garbage collector does not walk it.
    """

    def add(self, label: str, number: int, row: Row) -> None:
        packed = f"{_SEPARATOR.join(row)}{_SEPARATOR}{number}"
        held = self.setdefault(label, packed)
        if held is packed:
            return
        if isinstance(held, str):
            self[label] = [held, packed]
            return
        held.append(packed)
        if len(held) == _MANY_REPEATS:
            self[label] = collections.deque(held)

    def take(self, label: str) -> tuple[int, Row]:
        held = self.pop(label)
        if isinstance(held, str):
            packed = held
        else:
            packed = held[0]
            del held[0]
            if held:
                self[label] = held
        fields = packed.split(_SEPARATOR)
        return int(fields.pop()), tuple.__new__(Row, fields)

    def drain(self) -> Iterator[tuple[int, Row]]:
        """The first row of each label, in order. Each is freed as it goes."""
        for label in list(self):
            yield self.take(label)
            self.pop(label, None)
