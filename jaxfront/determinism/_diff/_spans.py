"""Where two logs agree and where they do not, at every step or position and not only at the first."""

import array
import collections
import enum
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront.determinism._diff._matching import decrypted_record, has_argmax, same_argmax, same_digest
from jaxfront.determinism._diff._pairing import Pair, pair_records
from jaxfront.determinism._diff._rows import Row, value_of
from jaxfront.determinism._diff._source import open_both
from jaxfront.determinism._log._secret import Key, existing_key

_TOKEN = '"token"'
_LOGITS = '"logits"'


class Agreement(enum.IntEnum):
    """How two logs compare at one step or position. Of several records there, the highest value counts.

    Attributes:
        SAME: every digest agrees.
        NOT_COMPARED: all agree that can be compared, but the logs key the rest with two secrets.
        ONE_RUN: only one of the logs holds a record.
        BITS_DIFFER: a digest differs.
        TOKENS_UNKNOWN: a digest differs, and the tokens are keyed with two secrets.
        TOKENS_DIFFER: the runs picked different tokens, here or at an earlier position of the request.
    """

    SAME = 0
    NOT_COMPARED = 1
    ONE_RUN = 2
    BITS_DIFFER = 3
    TOKENS_UNKNOWN = 4
    TOKENS_DIFFER = 5


class Span(NamedTuple):
    """Consecutive steps of a tensor, or positions of a request, at which two logs compare alike.

    Attributes:
        name: the tensor's name, or the request's id.
        first: the first step or position.
        last: the last one.
        state: how the logs compare there.
    """

    name: str | int
    first: int
    last: int
    state: Agreement


def diff_spans(
    path_a: str | os.PathLike[str],
    path_b: str | os.PathLike[str],
    *,
    by: Literal["tensor", "request"] = "tensor",
    allow_unfinished: tuple[bool, bool] = (False, False),
) -> list[Span]:
    """Says how two logs compare at every step or position, as for a figure.

    Args:
        path_a: a `Recorder`'s file or folder.
        path_b: likewise.
        by: "tensor" gives spans of steps for each tensor, and "request" spans of positions for each request.
            The token that a request picked is its tensor named `token`, or else the argmax of that named
            `logits`.
        allow_unfinished: for each log, whether it may lack its end, as that of a running job does.

    Returns:
        The spans, in rising order for each name.

    Raises:
        InputError: if a log is missing, empty, damaged or edited, or is unfinished where that is not allowed.

    Example:
        >>> from jaxfront import determinism
        >>> for path, losses in ("first.jsonl", [3, 2, 1]), ("second.jsonl", [3, 2, 2]):
        ...     with determinism.Recorder(path) as log:
        ...         for step, loss in enumerate(losses):
        ...             log.record(step, {"loss": float(loss)})
        >>> [(s.first, s.last, s.state.name) for s in determinism.diff_spans("first.jsonl", "second.jsonl")]
        [(0, 1, 'SAME'), (2, 2, 'BITS_DIFFER')]
    """
    if by not in ("tensor", "request"):
        raise InputError(f"by is {by!r}; give 'tensor' or 'request'.")
    with open_both(path_a, path_b) as (a, b):
        for source in a, b:
            if source.basis != "digest":
                raise InputError(
                    f"{source.path} is FastDeploy's, and names no steps or requests; give it to diff."
                )
        pairs = pair_records(a.records(b.file_count), b.records(a.file_count))
        spans = (_by_request if by == "request" else _by_tensor)(pairs, existing_key())
    for source, may_be_unfinished in zip((a, b), allow_unfinished, strict=True):
        flaw = source.flaw()
        if flaw and not (may_be_unfinished and flaw.startswith("is unfinished")):
            raise InputError(f"the log of {source.path} {flaw}. Use an intact, finished run.")
    return spans


class _Timeline:
    """The states of one tensor or request, in 8 bytes each. An index is a step or a position."""

    def __init__(self) -> None:
        self._cells = array.array("q")

    def add(self, index: int, state: Agreement) -> None:
        if not 0 <= index < 2**60:
            raise InputError(f"A log has the step or position {index}; spans take those from 0 to 2**60.")
        self._cells.append(len(Agreement) * index + state)

    def spans(self, name: str, tokens_differ_from: int | None = None) -> Iterator[Span]:
        """`name` is JSON."""
        indices, states = np.divmod(np.sort(np.asarray(self._cells)), len(Agreement))
        is_highest = np.r_[np.diff(indices) > 0, True]
        indices, states = indices[is_highest], states[is_highest]
        if tokens_differ_from is not None:
            states[indices >= tokens_differ_from] = Agreement.TOKENS_DIFFER
        edges = np.flatnonzero(np.r_[True, (np.diff(indices) > 1) | (np.diff(states) != 0), True])
        for start, stop in itertools.pairwise(edges):
            yield Span(value_of(name), int(indices[start]), int(indices[stop - 1]), Agreement(states[start]))


def _by_tensor(pairs: Iterable[Pair], key: Key | None) -> list[Span]:
    timelines: dict[str, _Timeline] = collections.defaultdict(_Timeline)
    for _, a, b in pairs:
        if row := a or b:
            timelines[row.tensor].add(int(row.step), _state(a, b, key))
    return [span for name, timeline in timelines.items() for span in timeline.spans(name)]


def _by_request(pairs: Iterable[Pair], key: Key | None) -> list[Span]:
    timelines: dict[str, _Timeline] = collections.defaultdict(_Timeline)
    # In each log, the record that says which token a request picked at a position.
    picks: tuple[dict[tuple[str, int], Row], ...] = ({}, {})
    differing = set()
    for _, a, b in pairs:
        row = a or b
        if not (row and row.request and row.position):
            continue
        place = row.request, int(row.position)
        state = _state(a, b, key)
        timelines[row.request].add(int(row.position), state)
        if state is Agreement.BITS_DIFFER:
            differing.add(place)
        for own, picked in zip((a, b), picks, strict=True):
            # A greedy token is the argmax of its logits, and a sampled one has a record of its own.
            if own and (own.tensor == _TOKEN or (own.tensor == _LOGITS and place not in picked)):
                picked[place] = own
    forks: dict[str, int] = {}
    for place in picks[0].keys() & picks[1].keys():
        request, position = place
        same = _same_token(picks[0][place], picks[1][place], key)
        if same is False:
            forks[request] = min(position, forks.get(request, position))
        elif same is None:
            timelines[request].add(
                position, Agreement.TOKENS_UNKNOWN if place in differing else Agreement.NOT_COMPARED
            )
    return [span for name, timeline in timelines.items() for span in timeline.spans(name, forks.get(name))]


def _state(a: Row | None, b: Row | None, key: Key | None) -> Agreement:
    if a is None or b is None:
        return Agreement.ONE_RUN
    same = same_digest(a, b, key)
    return Agreement.NOT_COMPARED if same is None else Agreement.SAME if same else Agreement.BITS_DIFFER


def _same_token(a: Row, b: Row, key: Key | None) -> bool | None:
    """Each is the record of a sampled token, or that of a greedy one's logits."""
    if a.tensor != b.tensor:
        sampled, greedy = (a, b) if a.tensor == _TOKEN else (b, a)
        token = decrypted_record(sampled, key).max
        return has_argmax(greedy, int(token), key) if isinstance(token, float) else None
    same = same_digest(a, b, key)
    return same if a.tensor == _TOKEN else same or same_argmax(a, b, key)
