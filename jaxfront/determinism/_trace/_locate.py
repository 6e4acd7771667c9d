"""Finds the operation at which a row's bits first differ between two batches.

No rule says where an operation puts the batch. Instead each batch is run twice, the second time with a
stand-in for the row: the elements that change are the row's, on whatever axis, tile or turn of a loop they
lie. If the operation ignores the batch, both batches give it the same set of (value, stand-in's value) pairs.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxfront.determinism._checks._verdict import Operation
from jaxfront.determinism._trace._interpreter import Jaxpr, Moment, Place
from jaxfront.determinism._trace._outputs import same_bits
from jaxfront.determinism._trace._probe import START, Probe
from jaxfront.determinism._trace._sites import Graph, Site

# The intermediates of one run that are held on the host. Later ones go unwatched.
_MAX_NBYTES = 2**30
_NO_PAIRS = np.zeros(0, np.uint64)
# XLA writes out the operands and the results of these, so watching them undoes no fusion.
_UNFUSED = {"dot_general", "conv_general_dilated", "sort", "scan", "while", "cond", "pure_callback"}


class Case(NamedTuple):
    """A batch that holds the row.

    Attributes:
        jaxpr: the function at this batch size.
        args: its arguments.
        stand_ins: the same with other values in the row's place, in the order in which to try them.
        outputs: what the real program gave for `args`.
        size, place: the batch size, and the row's index in the batch.
    """

    jaxpr: Jaxpr
    args: Sequence[Any]
    stand_ins: Sequence[Sequence[Any]]
    outputs: Sequence[np.ndarray]
    size: int
    place: int


@dataclasses.dataclass
class _Survey:
    """The row's pairs at each moment of a case."""

    pairs: dict[Moment, np.ndarray] = dataclasses.field(default_factory=dict)
    misplaced: set[Moment] = dataclasses.field(default_factory=set)
    arguments: np.ndarray = dataclasses.field(default_factory=_NO_PAIRS.copy)
    cut_short: set[Place] = dataclasses.field(default_factory=set)
    faithful: bool = False


class _Side:
    """A case, and the sites between its batched arguments and the output that differs."""

    def __init__(self, case: Case, batched: Sequence[int], output: int) -> None:
        self.case, self.batched, self.output, self.graph = case, batched, output, Graph(case.jaxpr)
        between = self.graph.downstream(batched) & self.graph.upstream([output])
        self.sites = {site.place: site for site in self.graph.sites if site in between}
        self.keys: dict[Place, Hashable] = {}


class _Suspect(NamedTuple):
    """An operation, and the keys of the sites up to and including its own."""

    operation: Operation
    so_far: set[Hashable]


def locate(reference: Case, changed: Case, batched: Sequence[int], output: int) -> Operation | None:
    """The first operation that gives the row other bits in `changed`, and so changes output number `output`.

    Watching an operation can change how XLA fuses it, so fewer and fewer are watched until the outputs have
    the bits of the real programs.
    """
    sides = _Side(changed, batched, output), _Side(reference, batched, output)
    _match(sides)
    likely, tried = None, []
    for choose in _all, _ends_of_fusions, _unfused:
        keys = _keys(sides, choose)
        if keys in tried:
            continue
        tried.append(keys)
        suspect = _search(sides, keys)
        if suspect is not None and suspect.operation.confirmed:
            return suspect.operation
        likely = likely or suspect
    if likely is None:
        return _last(sides[0])
    # In a large model, watching what follows the suspect may be all that changes the output. In a loop's
    # later turn, though, the whole body has come before.
    keys = (_keys(sides, _ends_of_fusions) & likely.so_far) | _keys(sides, _outputs)
    if keys not in tried and not any(likely.operation.turns):
        suspect = _search(sides, keys)
        if suspect is not None and suspect.operation.confirmed and suspect.so_far == likely.so_far:
            return suspect.operation
    return likely.operation


def _keys(sides: Sequence[_Side], choose: Callable[[_Side], set[Site]]) -> set[Hashable]:
    return {side.keys[site.place] for side in sides for site in choose(side) if site.place in side.keys}


def _last(side: _Side) -> Operation | None:
    """The operation that gives the output, for when values as coarse as booleans hide the first."""
    sources = list(_outputs(side))
    if len(sources) != 1:
        return None
    return sources[0].operation(Moment(sources[0].place), fused=True, confirmed=True)


def _match(sides: Sequence[_Side]) -> None:
    """Gives the sites of both traces keys: their call stack and primitive, and their number if that fits."""
    groups: list[dict[Hashable, list[Place]]] = [collections.defaultdict(list) for _ in sides]
    for side, group in zip(sides, groups, strict=True):
        for place, site in side.sites.items():
            group[site.frames, site.primitive].append(place)
    for side, group, other in zip(sides, groups, reversed(groups), strict=True):
        for key, places in group.items():
            aligned = len(places) == len(other.get(key, ()))
            side.keys |= {place: (key, number if aligned else None) for number, place in enumerate(places)}


def _all(side: _Side) -> set[Site]:
    return set(side.sites.values())


def _outputs(side: _Side) -> set[Site]:
    return {source for source in side.graph.outputs[side.output] if isinstance(source, Site)}


def _unfused(side: _Side) -> set[Site]:
    return _outputs(side) | {
        s for s in side.sites.values() if s.primitive in _UNFUSED or s.primitive.startswith("reduce")
    }


def _ends_of_fusions(side: _Side) -> set[Site]:
    readers = (site for site in side.sites.values() if site.primitive in _UNFUSED)
    return _unfused(side) | {
        source for site in readers for source in site.sources if isinstance(source, Site)
    }


def _search(sides: Sequence[_Side], keys: set[Hashable]) -> _Suspect | None:
    watched = [{site for place, site in side.sites.items() if side.keys[place] in keys} for side in sides]
    probes = [Probe(side.case.jaxpr, sites, side.batched) for side, sites in zip(sides, watched, strict=True)]
    suspect = None
    for attempt in range(len(sides[0].case.stand_ins)):
        surveys = [_survey(probe, side, attempt) for probe, side in zip(probes, sides, strict=True)]
        if (found := _culprit(sides, surveys)) is None:
            continue
        number, moment = found
        side = sides[number]
        site = side.sites[moment.place]
        unwatched = any(s not in watched[number] for s in site.sources & set(side.sites.values()))
        confirmed = all(survey.faithful for survey in surveys)
        operation = site.operation(moment, fused=unwatched, confirmed=confirmed)
        end = Moment(site.place).order()
        suspect = _Suspect(operation, {k for place, k in side.keys.items() if Moment(place).order() <= end})
        # A stand-in that takes another branch shows nothing inside the row's branch.
        if not site.is_control_flow:
            break
    return suspect


def _survey(probe: Probe, side: _Side, attempt: int) -> _Survey:
    case, survey = side.case, _Survey()
    held: dict[Moment, list[np.ndarray]] = {}
    nbytes = 0

    def hold(moment: Moment, results: list[np.ndarray]) -> None:
        nonlocal nbytes
        nbytes += sum(x.nbytes for x in results)
        if nbytes > _MAX_NBYTES and moment != START:
            survey.cut_short.add(moment.place)
        else:
            held[moment] = [x.copy() for x in results]

    def compare(moment: Moment, results: list[np.ndarray]) -> None:
        if (originals := held.pop(moment, None)) is None:
            return
        pairs = []
        for ours, theirs in zip(originals, results, strict=True):
            changed = ours != theirs
            pairs.append(ours[changed].astype(np.uint64) << np.uint64(32) | theirs[changed])
            if _is_misplaced(changed, case):
                survey.misplaced.add(moment)
        survey.pairs[moment] = _union(pairs)

    survey.faithful = same_bits(probe(case.args, hold)[side.output], case.outputs[side.output])
    probe(case.stand_ins[attempt], compare)
    survey.arguments = survey.pairs.pop(START, _NO_PAIRS)
    survey.misplaced.discard(START)
    return survey


def _is_misplaced(changed: np.ndarray, case: Case) -> bool:
    """Whether the row's elements lie at one index of an axis as long as the batch, but not at its own."""
    axes = [axis for axis, length in enumerate(changed.shape) if length == case.size > 1]
    spans = [np.flatnonzero(np.moveaxis(changed, a, 0).reshape(case.size, -1).any(axis=1)) for a in axes]
    indices = [span[0] for span in spans if len(span) == 1]
    return bool(indices) and case.place not in indices


def _union(sets: Iterable[np.ndarray]) -> np.ndarray:
    """Sorted, which NumPy's own set functions are many times slower at."""
    pairs = np.sort(np.concatenate([_NO_PAIRS, *sets]))
    return pairs[np.append(True, pairs[1:] != pairs[:-1])] if len(pairs) else pairs


def _contains(pool: np.ndarray, pairs: np.ndarray) -> bool:
    return len(pool) > 0 and np.array_equal(pool.take(np.searchsorted(pool, pairs), mode="clip"), pairs)


def _culprit(sides: Sequence[_Side], surveys: Sequence[_Survey]) -> tuple[int, Moment] | None:
    """The number of a side, and the moment in it."""
    changed, reference = (
        _first_novelty(sides[n], surveys[n], sides[1 - n], surveys[1 - n]) for n in range(2)
    )

    def is_unmatched(number: int, moment: Moment) -> bool:
        return sides[number].keys[moment.place] not in sides[1 - number].keys.values()

    if changed is not None and reference is not None and not is_unmatched(0, changed):
        # The reference may part ways sooner: at an operation of its own, or one that drops the row.
        places = {key: place for place, key in reversed(sides[1].keys.items())}
        counterpart = Moment(places[sides[0].keys[changed.place]])
        sooner = not (reference.turns or changed.turns) and reference.order() < counterpart.order()
        if sooner or is_unmatched(1, reference):
            return 1, reference
    if changed is not None:
        return 0, changed
    if reference is not None:
        return 1, reference
    moved = _first_move(sides[0], surveys[0])
    return None if moved is None else (0, moved)


def _first_move(side: _Side, survey: _Survey) -> Moment | None:
    """For a row whose values all agree: the moment since which it has lain in another row's place."""
    in_place = {m.place for m, pairs in survey.pairs.items() if len(pairs) and m not in survey.misplaced}
    return _first(side, survey.misplaced, in_place - {moment.place for moment in survey.misplaced})


def _first(side: _Side, moments: Iterable[Moment], sound: set[Place]) -> Moment | None:
    """The first of `moments` that reaches the output without passing through a `sound` site."""
    chain = side.graph.upstream([side.output], lambda site: site.place not in sound)
    return min((m for m in moments if side.sites[m.place] in chain), key=Moment.order, default=None)


def _first_novelty(side: _Side, survey: _Survey, other: _Side, others: _Survey) -> Moment | None:
    """The first moment with a pair that the other side lacks, unless the difference fades on its way out."""
    by_key = collections.defaultdict(list)
    for moment, pairs in others.pairs.items():
        by_key[other.keys[moment.place]].append(pairs)
    matched, incomplete = set(other.keys.values()), {other.keys[place] for place in others.cut_short}
    # An operation that only this trace has is harmless if its values turn up anywhere in the other.
    pool: Callable[[Hashable], np.ndarray] = functools.cache(
        lambda key: _union([others.arguments, *others.pairs.values()] if key is None else by_key[key])
    )
    novel, agreeing = [], set()
    for moment, pairs in survey.pairs.items():
        key = side.keys[moment.place]
        if not len(pairs) or key in incomplete or (incomplete and key not in matched):
            continue
        if not _contains(pool(key if key in matched else None), pairs):
            novel.append(moment)
        elif len(pairs) > 2:  # Two pairs are all that booleans can give, so they prove nothing.
            agreeing.add(moment.place)
    return _first(side, novel, agreeing - {moment.place for moment in novel} - survey.cut_short)
