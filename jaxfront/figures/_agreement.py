"""Which runs to compare, and where in their fingerprint logs they agree."""

import array
import collections
import enum
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxfront._errors import InputError
from jaxfront.determinism._rows import Row, value_of
from jaxfront.determinism._source import Source, role
from jaxfront.figures._labels import differing, grouped
from jaxfront.figures._run import Run
from jaxfront.runs._cluster_options import ClusterOptions
from jaxfront.runs._flags import Role, with_role
from jaxfront.runs._train_options import TrainOptions

# The flags that a user hopes change no bit.
_INCIDENTAL = {
    "generate": ("batch_size", "prefill_chunk", "order", "checkpoint_every"),
    "train": ("devices", *with_role(TrainOptions, Role.TUNING)),
    "cluster": tuple(with_role(ClusterOptions, Role.TUNING)),
}


class State(enum.IntEnum):
    """Where records share a place, the highest stands for them."""

    SAME = 0
    ONE_RUN = 1
    BITS_DIFFER = 2
    TOKENS_DIFFER = 3


class Span(NamedTuple):
    """Consecutive positions of a request, or steps of a tensor, from `first` to `last`."""

    name: str | int
    first: int
    last: int
    state: State


def pairs(runs: Sequence[Run]) -> Iterator[tuple[Run, Run]]:
    """Runs on one input that differ only in incidental flags are held against the first of them.

    A run that has no such partner is held against the earlier run whose other flags are the nearest.
    """
    for group in grouped(runs, lambda run: (run.command, run.input["sha256"])):
        incidental = _INCIDENTAL[group[0].command]
        distances = {pair: len(differing(pair, incidental)) for pair in itertools.permutations(group, 2)}
        for index, run in enumerate(group[1:], 1):
            nearest = min(group[:index], key=lambda other: distances[other, run])
            if not distances[nearest, run] or all(distances[run, later] for later in group[index + 1 :]):
                yield nearest, run


def spans(first: Run, second: Run) -> list[Span]:
    """By request and position for `generate`, and else by tensor and step."""
    by_request = first.command == "generate"
    cells: dict[str, array.array[int]] = collections.defaultdict(lambda: array.array("q"))
    parted: dict[str, dict[str, int]] = {"token": {}, "logits": {}}
    is_sampled = False
    for row, partner in _partners(first, second):
        step, _, tensor, _, request, position, digest, _, argmax = row
        name, place = (request, position) if by_request else (tensor, step)
        if not name or not place:
            continue
        state = (
            State.ONE_RUN if partner is None else State.BITS_DIFFER if digest != partner[6] else State.SAME
        )
        cells[name].append(len(State) * int(place) + state)
        if by_request and (kind := role(value_of(tensor))) in parted:
            is_sampled |= kind == "token" and partner is not None
            if partner and state and (kind == "token" or argmax != partner[8]):
                parted[kind][name] = min(int(place), parted[kind].get(name, int(place)))
    # A greedy token is the argmax of its logits, and a sampled one has a record of its own.
    forks = parted["token" if is_sampled else "logits"]
    return [Span(value_of(name), *span) for name in cells for span in _merged(cells[name], forks.get(name))]


def _partners(*runs: Run) -> Iterator[tuple[Row, Row | None]]:
    """Each record with its partner in the other log. Only those whose partners are yet to come are held."""
    waiting: tuple[dict[str, Row], ...] = ({}, {})
    with Source(runs[0].workdir.path) as a, Source(runs[1].workdir.path) as b:
        for both in itertools.zip_longest(a.records("digest", b.files), b.records("digest", a.files)):
            for side, keyed in enumerate(both):
                if keyed and (partner := waiting[1 - side].pop(keyed[0], None)):
                    yield keyed[2], partner
                elif keyed:
                    waiting[side][keyed[0]] = keyed[2]
        for run, source in zip(runs, (a, b), strict=True):
            flaw = source.flaw()
            if flaw and (run.results is not None or not flaw.startswith("is unfinished")):
                raise InputError(f"the log of {run.workdir.path} {flaw}. Use an intact, finished run.")
    yield from ((row, None) for held in waiting for row in held.values())


def _merged(cells: "array.array[int]", fork: int | None) -> Iterator[tuple[int, int, State]]:
    places, states = np.divmod(np.sort(np.asarray(cells)), len(State))
    highest = np.r_[np.diff(places) > 0, True]
    places, states = places[highest], states[highest]
    if fork is not None:
        states[places >= fork] = State.TOKENS_DIFFER
    edges = np.flatnonzero(np.r_[True, (np.diff(places) > 1) | (np.diff(states) != 0), True])
    for start, stop in itertools.pairwise(edges):
        yield int(places[start]), int(places[stop - 1]), State(states[start])
