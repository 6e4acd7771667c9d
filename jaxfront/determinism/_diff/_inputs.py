"""Compares the tokens that two runs were fed, whatever the chunks in which they came.

The digest of a range of positions is a sum over its tokens. So each log's ranges give a running sum at
every boundary between them, and the two runs can be compared between any boundaries that both have.
"""

import array
import itertools
import operator
import re
from typing import NamedTuple, TypeAlias

from jaxfront.determinism._diff._rows import Fed
from jaxfront.determinism._log._hiding import keyed_range
from jaxfront.determinism._log._secret import Key

# Start, stop and digest.
_Range: TypeAlias = tuple[int, int, int]
# A running sum is one integer: a lane in each of its two low 64-bit words, where carries have room, and above
# them the position at which its chain of ranges starts.
_LANES = 0xFFFFFFFF << 64 | 0xFFFFFFFF
_CHAIN_SHIFT = 128


class Inputs:
    """For each request, as JSON, the start, stop and digest of each range that it was fed, in order.

    Attributes:
        keys: for each request, the id of the key of its digests: "" for none, and None if they have several.
    """

    def __init__(self) -> None:
        self.ranges: dict[str, array.array[int]] = {}
        self.keys: dict[str, str | None] = {}
        self._tokens: dict[str, list[str]] = {}

    def add(self, inputs: list[Fed]) -> None:
        for request, start, stop, digest, key, tokens in inputs:
            ranges = self.ranges.get(request)
            if ranges is None:
                ranges = self.ranges[request] = array.array("Q")
                self.keys[request] = key
            elif self.keys[request] != key:
                self.keys[request] = None
            ranges.fromlist([int(start), int(stop), int(digest, 16)])
            if tokens:
                self._tokens.setdefault(request, []).append(tokens)

    def keyed(self, request: str, key: Key | None) -> "array.array[int] | None":
        """A request's ranges under `key`, if they are so or if their tokens are clear."""
        ranges, clear = self.ranges[request], self._tokens.get(request, [])
        if key and self.keys[request] == key.id:
            return ranges
        if key is None or 3 * len(clear) != len(ranges):
            return None
        keyed = ranges[:]
        for number, tokens in enumerate(clear):
            ids = map(int, re.findall(r"-?[0-9]{1,20}", tokens))
            keyed[3 * number + 2] = int(keyed_range(key, request, ranges[3 * number], ids), 16)
        return keyed


class Agreement(NamedTuple):
    """How far one request's tokens agree.

    Attributes:
        same_until: no token before this position differs, of those that both runs were fed.
        differing: the first range of positions that is known to hold a difference.
        stops: the position at which each run's tokens end.
        is_compared: false if their keys differ, so that only `stops` says anything.
    """

    same_until: int
    differing: range | None
    stops: tuple[int, int]
    is_compared: bool = True

    def differ_by(self, position: int | None) -> bool | None:
        """Whether the tokens that led to an output at `position` differ; None if the logs do not say."""
        if position is None:
            return False if self.same_until == max(self.stops) else None
        if self.differing is not None and self.differing.start <= position:
            return True
        return False if position < self.same_until else None


def agreement(first: Inputs, second: Inputs, request: str, key: Key | None) -> Agreement | None:
    """None unless both logs have batch lines, and either names `request`. `key` is the user's own."""
    a, b = (inputs.ranges.get(request, array.array("Q")) for inputs in (first, second))
    if not (first.ranges and second.ranges and (a or b)):
        return None
    stops = max(a[1::3], default=0), max(b[1::3], default=0)
    if a and b and (first.keys[request] is None or first.keys[request] != second.keys[request]):
        keyed_a, keyed_b = first.keyed(request, key), second.keyed(request, key)
        if keyed_a is None or keyed_b is None:
            return Agreement(0, None, stops, is_compared=False)
        a, b = keyed_a, keyed_b
    if a == b:
        return Agreement(stops[0], None, stops)
    ranges = [list(zip(fed[::3], fed[1::3], fed[2::3], strict=True)) for fed in (a, b)]
    same_until, differing = _compare(*ranges)
    passes = [_passes(fed) for fed in ranges]
    # So far, each position counted as it was first fed. Drafts and reused ids feed it again, differently.
    if differing is None and len(passes[0]) == len(passes[1]) > 1:
        found = (_compare(*pair)[1] for pair in zip(*passes, strict=True))
        differing = min(filter(None, found), key=operator.attrgetter("start"), default=None)
    return Agreement(min(same_until, differing.start) if differing else same_until, differing, stops)


def _passes(ranges: list[_Range]) -> list[list[_Range]]:
    """Cuts `ranges` wherever one goes back to an earlier position."""
    passes: list[list[_Range]] = []
    for fed in ranges:
        if not passes or fed[0] < passes[-1][-1][1]:
            passes.append([])
        passes[-1].append(fed)
    return passes


def _compare(a: list[_Range], b: list[_Range]) -> tuple[int, range | None]:
    """`same_until` and `differing`."""
    # The sort is stable, so a range that was fed again, as after a preemption, comes later.
    a, b = (sorted(ranges, key=operator.itemgetter(0)) for ranges in (a, b))
    if not (a and b):
        return 0, None
    if a == b:
        return max(stop for _, stop, _ in a), None
    sums_a, sums_b = _running_sums(a), _running_sums(b)
    boundaries = [boundary for boundary in sorted(sums_a) if boundary in sums_b]
    # Tokens that both were fed before their first common boundary cannot be compared.
    same_until, has_gap = 0, boundaries[:1] != [max(a[0][0], b[0][0])]
    for start, stop in itertools.pairwise(boundaries):
        span_a, span_b = sums_a[stop] - sums_a[start], sums_b[stop] - sums_b[start]
        if span_a >> _CHAIN_SHIFT or span_b >> _CHAIN_SHIFT:
            has_gap = True
        elif (span_a ^ span_b) & _LANES:
            return same_until, range(start, stop)
        elif not has_gap:
            same_until = stop
    return same_until, None


def _running_sums(ranges: list[_Range]) -> dict[int, int]:
    """For each boundary, the sum of the first unbroken chain of ranges that leads to it, and which chain."""
    sums: dict[int, int] = {}
    for start, stop, digest in ranges:
        before = sums.get(start)
        if before is None:
            before = sums[start] = start << (_CHAIN_SHIFT + 1)
        if stop not in sums:
            sums[stop] = before + (digest >> 32 << 64) + (digest & 0xFFFFFFFF)
    return sums
