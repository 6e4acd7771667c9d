"""Where two logs agree and where they do not, at every step or position and not only at the first."""

import array
import collections
import enum
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront.determinism._diff._matching import decrypted_record, has_argmax, same_argmax, same_digest
from jaxfront.determinism._diff._rows import TENSOR, Row, value_of
from jaxfront.determinism._diff._source import Source
from jaxfront.determinism._log._secret import Key, existing_key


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
    """Says how two logs compare at every step or position, as for a figure. `diff` finds only the first."""
    by_request = by == "request"
    cells: dict[str, array.array[int]] = collections.defaultdict(lambda: array.array("q"))
    tokens: list[dict[tuple[str, int], Row]] = [{}, {}]
    apart: set[tuple[str, int]] = set()
    key = existing_key()
    for rows in _partners(Path(path_a), Path(path_b), allow_unfinished):
        step, _, tensor, _, request, position, *_ = next(filter(None, rows))
        name, place = (request, position) if by_request else (tensor, step)
        if not name or not place:
            continue
        state = _state(rows[0], rows[1], key)
        cells[name].append(len(Agreement) * int(place) + state)
        if by_request and state is Agreement.BITS_DIFFER:
            apart.add((name, int(place)))
        for row, picked in zip(rows, tokens, strict=True):
            # A greedy token is the argmax of its logits, and a sampled one has a record of its own.
            if by_request and row and value_of(tensor) == "token":
                picked[name, int(place)] = row
            elif by_request and row and value_of(tensor) == "logits":
                picked.setdefault((name, int(place)), row)
    forks: dict[str, int] = {}
    for name, at in sorted(tokens[0].keys() & tokens[1].keys()):
        same = _same_token(tokens[0][name, at], tokens[1][name, at], key)
        if same is False:
            forks.setdefault(name, at)
        elif same is None:
            state = Agreement.TOKENS_UNKNOWN if (name, at) in apart else Agreement.NOT_COMPARED
            cells[name].append(len(Agreement) * at + state)
    return [Span(value_of(name), *span) for name in cells for span in _merged(cells[name], forks.get(name))]


def _state(a: Row | None, b: Row | None, key: Key | None) -> Agreement:
    if a is None or b is None:
        return Agreement.ONE_RUN
    same = same_digest(a, b, key)
    return Agreement.NOT_COMPARED if same is None else Agreement.SAME if same else Agreement.BITS_DIFFER


def _same_token(a: Row, b: Row, key: Key | None) -> bool | None:
    """Each is the record of a sampled token, or that of a greedy one's logits."""
    if a[TENSOR] != b[TENSOR]:
        sampled, greedy = (a, b) if value_of(a[TENSOR]) == "token" else (b, a)
        token = decrypted_record(sampled, key).max
        return has_argmax(greedy, int(token), key) if isinstance(token, float) else None
    same = same_digest(a, b, key)
    return same if value_of(a[TENSOR]) == "token" else same or same_argmax(a, b, key)


def _partners(
    path_a: Path, path_b: Path, allow_unfinished: tuple[bool, bool]
) -> Iterator[tuple[Row | None, Row | None]]:
    """Each record as the two logs have it. Only those whose partners are yet to come are held."""
    waiting: tuple[dict[str, Row], ...] = ({}, {})
    with Source(path_a) as a, Source(path_b) as b:
        for both in itertools.zip_longest(a.records("digest", b.files), b.records("digest", a.files)):
            for held, keyed in zip(waiting, both, strict=True):
                if keyed:
                    key, _, row = keyed
                    held[key] = row
                    if all(key in each for each in waiting):
                        yield waiting[0].pop(key), waiting[1].pop(key)
        for may_be_unfinished, source in zip(allow_unfinished, (a, b), strict=True):
            flaw = source.flaw()
            if flaw and not (may_be_unfinished and flaw.startswith("is unfinished")):
                raise InputError(f"the log of {source.path} {flaw}. Use an intact, finished run.")
    yield from ((row, None) for row in waiting[0].values())
    yield from ((None, row) for row in waiting[1].values())


def _merged(cells: "array.array[int]", fork: int | None) -> Iterator[tuple[int, int, Agreement]]:
    places, states = np.divmod(np.sort(np.asarray(cells)), len(Agreement))
    highest = np.r_[np.diff(places) > 0, True]
    places, states = places[highest], states[highest]
    if fork is not None:
        states[places >= fork] = Agreement.TOKENS_DIFFER
    edges = np.flatnonzero(np.r_[True, (np.diff(places) > 1) | (np.diff(states) != 0), True])
    for start, stop in itertools.pairwise(edges):
        yield int(places[start]), int(places[stop - 1]), Agreement(states[start])
