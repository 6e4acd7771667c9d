"""Compares the tokens that two runs were fed, whatever the chunks in which they came.

The digest of a range of positions is a sum over its tokens. So each log's ranges give a running sum at
every boundary between them, and the two runs can be compared between any boundaries that both have.
"""

import array
import dataclasses
import itertools
import json
import operator
from typing import NamedTuple, TypeAlias

from jaxfront.determinism._diff._rows import RangeRow
from jaxfront.determinism._log._redaction import keyed_range
from jaxfront.determinism._log._secret import Key

# Start, stop and digest.
_Range: TypeAlias = tuple[int, int, int]


@dataclasses.dataclass(slots=True)
class _Fed:
    """What one request was fed, in little memory.

    Attributes:
        key_id: that of the digests' key: "" for none, and None if they have several.
        packed: the start, stop and digest of each range, in the order of feeding.
        tokens: those of each clear range, as JSON.
    """

    key_id: str | None
    packed: "array.array[int]" = dataclasses.field(default_factory=lambda: array.array("Q"))
    tokens: list[str] | None = None

    def ranges(self) -> list[_Range]:
        return list(zip(self.packed[::3], self.packed[1::3], self.packed[2::3], strict=True))

    def stop(self) -> int:
        return max(self.packed[1::3], default=0)

    def under(self, key: Key | None, request: str) -> "_Fed | None":
        """The same with digests under `key`, if they are so already or if all tokens are clear."""
        if key and self.key_id == key.id:
            return self
        if key is None or self.tokens is None or 3 * len(self.tokens) != len(self.packed):
            return None
        keyed = _Fed(key.id)
        for (start, stop, _), tokens in zip(self.ranges(), self.tokens, strict=True):
            try:
                digest = keyed_range(key, request, start, json.loads(tokens))
            except ValueError:  # The checksum reports such damage.
                return None
            keyed.packed.fromlist([start, stop, int(digest, 16)])
        return keyed


class Inputs(dict[str, _Fed]):
    """What a log's batch lines say of each request, by its JSON."""

    def add(self, ranges: list[RangeRow]) -> None:
        for request, start, stop, digest, key_id, tokens in ranges:
            fed = self.get(request)
            if fed is None:
                fed = self[request] = _Fed(key_id)
            elif fed.key_id != key_id:
                fed.key_id = None
            fed.packed.fromlist([int(start), int(stop), int(digest, 16)])
            if tokens:
                fed.tokens = fed.tokens or []
                fed.tokens.append(tokens)


class TokenComparison(NamedTuple):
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


def compare_tokens(first: Inputs, second: Inputs, request: str, key: Key | None) -> TokenComparison | None:
    """None unless both logs have batch lines, and either names `request`. `key` is the user's own."""
    if not (first and second) or (request not in first and request not in second):
        return None
    a = first.get(request) or _Fed("")
    b = second.get(request) or _Fed("")
    stops = a.stop(), b.stop()
    if a.packed and b.packed and (a.key_id is None or a.key_id != b.key_id):
        keyed_a, keyed_b = a.under(key, request), b.under(key, request)
        if keyed_a is None or keyed_b is None:
            return TokenComparison(0, None, stops, is_compared=False)
        a, b = keyed_a, keyed_b
    if a.packed == b.packed:
        return TokenComparison(stops[0], None, stops)
    ranges_a, ranges_b = a.ranges(), b.ranges()
    same_until, differing = _compare(ranges_a, ranges_b)
    differing = differing or _first_difference_when_fed_again(ranges_a, ranges_b)
    return TokenComparison(min(same_until, differing.start) if differing else same_until, differing, stops)


def _first_difference_when_fed_again(a: list[_Range], b: list[_Range]) -> range | None:
    """Drafts and reused ids feed a position again. That compares if both runs go back as often."""
    starts_a, starts_b = _pass_boundaries(a), _pass_boundaries(b)
    if len(starts_a) != len(starts_b) or len(starts_a) <= 2:
        return None
    passes = zip(itertools.pairwise(starts_a), itertools.pairwise(starts_b), strict=True)
    found = (_compare(a[slice(*in_a)], b[slice(*in_b)])[1] for in_a, in_b in passes)
    return min(filter(None, found), key=operator.attrgetter("start"), default=None)


def _pass_boundaries(ranges: list[_Range]) -> list[int]:
    """0, the index of each range that goes back to an earlier position, and the number of ranges."""
    going_back = [i for i, (before, fed) in enumerate(itertools.pairwise(ranges), 1) if fed[0] < before[1]]
    return [0, *going_back, len(ranges)]


def _compare(a: list[_Range], b: list[_Range]) -> tuple[int, range | None]:
    """`same_until` and `differing`, with each position counted as it was first fed."""
    # The sort is stable, so a range that was fed again, as after a preemption, comes later.
    a, b = (sorted(ranges, key=operator.itemgetter(0)) for ranges in (a, b))
    if not (a and b):
        return 0, None
    if a == b:
        return max(stop for _, stop, _ in a), None
    sums_a, sums_b = _running_sums(a), _running_sums(b)
    boundaries = sorted(sums_a.keys() & sums_b.keys())
    same_until = 0
    # Tokens that both were fed before their first common boundary cannot be compared.
    has_gap = boundaries[:1] != [max(a[0][0], b[0][0])]
    for start, stop in itertools.pairwise(boundaries):
        digest_a = _digest_between(sums_a[start], sums_a[stop])
        digest_b = _digest_between(sums_b[start], sums_b[stop])
        if digest_a is None or digest_b is None:
            has_gap = True
        elif digest_a != digest_b:
            return same_until, range(start, stop)
        elif not has_gap:
            same_until = stop
    return same_until, None


# The position at which an unbroken chain of ranges starts, and the sum of each lane of their digests.
_RunningSum: TypeAlias = tuple[int, int, int]


def _running_sums(ranges: list[_Range]) -> dict[int, _RunningSum]:
    """For each boundary, the sum of the first chain that leads to it."""
    sums: dict[int, _RunningSum] = {}
    for start, stop, digest in ranges:
        origin, first, second = sums.setdefault(start, (start, 0, 0))
        sums.setdefault(stop, (origin, first + (digest >> 32), second + (digest & 0xFFFFFFFF)))
    return sums


def _digest_between(start: _RunningSum, stop: _RunningSum) -> tuple[int, int] | None:
    """That of the tokens between two boundaries, if one chain joins them."""
    if start[0] != stop[0]:
        return None
    return (stop[1] - start[1]) % 2**32, (stop[2] - start[2]) % 2**32
