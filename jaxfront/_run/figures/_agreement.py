"""Which runs to compare, and where in their fingerprint logs they agree."""

import array
import collections
import enum
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._jobs.cluster._options import ClusterOptions
from jaxfront._jobs.generate._options import GenerateOptions
from jaxfront._jobs.train._options import TrainOptions
from jaxfront._run.figures._kind import Omissions
from jaxfront._run.figures._labels import differing, grouped
from jaxfront._run.figures._run import Run, counted
from jaxfront._run.options._flags import Role, with_role
from jaxfront.determinism._diff._matching import decrypted_record, has_argmax, same_argmax, same_digest
from jaxfront.determinism._diff._rows import TENSOR, Row, value_of
from jaxfront.determinism._diff._source import Source
from jaxfront.determinism._log._secret import Key, existing_key

# The flags that a user hopes change no bit. Those of the input change none where its values are the same.
_INCIDENTAL = {
    "generate": (
        "batch_size",
        "prefill_chunk",
        "order",
        "checkpoint_every",
        *with_role(GenerateOptions, Role.INPUT),
    ),
    "train": ("devices", *with_role(TrainOptions, Role.TUNING, Role.INPUT)),
    "cluster": tuple(with_role(ClusterOptions, Role.TUNING, Role.INPUT)),
}


class State(enum.IntEnum):
    """Where records share a place, the highest stands for them.

    Tokens that are keyed with two secrets cannot be compared. A place is then NOT_COMPARED if its other bits
    agree, and TOKENS_UNKNOWN if they differ.
    """

    SAME = 0
    NOT_COMPARED = 1
    ONE_RUN = 2
    BITS_DIFFER = 3
    TOKENS_UNKNOWN = 4
    TOKENS_DIFFER = 5


class Span(NamedTuple):
    """Consecutive positions of a request, or steps of a tensor, from `first` to `last`."""

    name: str | int
    first: int
    last: int
    state: State


def pairs(runs: Sequence[Run], omissions: Omissions) -> Iterator[tuple[Run, Run]]:
    """Runs on one input that differ only in incidental flags are held against the first of them.

    A run that has no such partner is held against the earlier run whose other flags are the nearest. That is
    not done in a sweep of `train` or `cluster`, whose runs part at their first step, as they are meant to.
    """
    for group in grouped(runs, lambda run: (run.command, run.input["sha256"])):
        incidental = _INCIDENTAL[group[0].command]
        distances = {pair: len(differing(pair, incidental)) for pair in itertools.permutations(group, 2)}
        lone = [run for run in group if all(distances[run, other] for other in group if other is not run)]
        is_sweep = len(group) > 2 and group[0].command != "generate"
        if lone and is_sweep:
            omissions.add(
                f"Did not compare {counted(len(lone), 'run')} of {group[0].command} with no partner of the "
                f"same --{', --'.join(differing(group, incidental))}. To compare two, give only those."
            )
        for index, run in enumerate(group[1:], 1):
            nearest = min(group[:index], key=lambda other: distances[other, run])
            if not distances[nearest, run] or (run in lone and not is_sweep):
                yield nearest, run


def spans(first: Run, second: Run) -> list[Span]:
    """By request and position for `generate`, and else by tensor and step."""
    by_request = first.command == "generate"
    cells: dict[str, array.array[int]] = collections.defaultdict(lambda: array.array("q"))
    tokens: list[dict[tuple[str, int], Row]] = [{}, {}]
    apart: set[tuple[str, int]] = set()
    key = existing_key()
    for rows in _partners(first, second):
        step, _, tensor, _, request, position, *_ = next(filter(None, rows))
        name, place = (request, position) if by_request else (tensor, step)
        if not name or not place:
            continue
        state = _state(rows[0], rows[1], key)
        cells[name].append(len(State) * int(place) + state)
        if by_request and state is State.BITS_DIFFER:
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
            state = State.TOKENS_UNKNOWN if (name, at) in apart else State.NOT_COMPARED
            cells[name].append(len(State) * at + state)
    return [Span(value_of(name), *span) for name in cells for span in _merged(cells[name], forks.get(name))]


def _state(a: Row | None, b: Row | None, key: Key | None) -> State:
    if a is None or b is None:
        return State.ONE_RUN
    same = same_digest(a, b, key)
    return State.NOT_COMPARED if same is None else State.SAME if same else State.BITS_DIFFER


def _same_token(a: Row, b: Row, key: Key | None) -> bool | None:
    """Each is the record of a sampled token, or that of a greedy one's logits."""
    if a[TENSOR] != b[TENSOR]:
        sampled, greedy = (a, b) if value_of(a[TENSOR]) == "token" else (b, a)
        token = decrypted_record(sampled, key).max
        return has_argmax(greedy, int(token), key) if isinstance(token, float) else None
    same = same_digest(a, b, key)
    return same if value_of(a[TENSOR]) == "token" else same or same_argmax(a, b, key)


def _partners(*runs: Run) -> Iterator[tuple[Row | None, Row | None]]:
    """Each record as the two logs have it. Only those whose partners are yet to come are held."""
    waiting: tuple[dict[str, Row], ...] = ({}, {})
    with Source(runs[0].workdir.path) as a, Source(runs[1].workdir.path) as b:
        for both in itertools.zip_longest(a.records("digest", b.files), b.records("digest", a.files)):
            for held, keyed in zip(waiting, both, strict=True):
                if keyed:
                    key, _, row = keyed
                    held[key] = row
                    if all(key in each for each in waiting):
                        yield waiting[0].pop(key), waiting[1].pop(key)
        for run, source in zip(runs, (a, b), strict=True):
            flaw = source.flaw()
            if flaw and (run.results is not None or not flaw.startswith("is unfinished")):
                raise InputError(f"the log of {run.workdir.path} {flaw}. Use an intact, finished run.")
    yield from ((row, None) for row in waiting[0].values())
    yield from ((None, row) for row in waiting[1].values())


def _merged(cells: "array.array[int]", fork: int | None) -> Iterator[tuple[int, int, State]]:
    places, states = np.divmod(np.sort(np.asarray(cells)), len(State))
    highest = np.r_[np.diff(places) > 0, True]
    places, states = places[highest], states[highest]
    if fork is not None:
        states[places >= fork] = State.TOKENS_DIFFER
    edges = np.flatnonzero(np.r_[True, (np.diff(places) > 1) | (np.diff(states) != 0), True])
    for start, stop in itertools.pairwise(edges):
        yield int(places[start]), int(places[stop - 1]), State(states[start])
