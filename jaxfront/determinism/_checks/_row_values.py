"""The values that one row of a batch has in a program's intermediates, and where two batches part.

No rule says where an operation puts the batch. Instead a batch is run twice, the second time with other
values in the row's place. The elements that change are the row's, on whatever axis, tile or iteration of a
loop they lie. Each gives a pair: its value, and its perturbed value. An operation that ignores the batch
gives the same set of pairs in any batch.
"""

import collections
import dataclasses
import functools
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jaxfront.determinism._checks._outputs import same_bits
from jaxfront.determinism._trace._graph import Graph, Node
from jaxfront.determinism._trace._jaxpr import Address, Execution, Jaxpr
from jaxfront.determinism._trace._probe import ARGUMENTS, Probe
from jaxfront.determinism._types import Array

# The intermediates of one run that are held on the host. Later ones go unwatched.
_MAX_NBYTES = 2**30
_NO_PAIRS = np.zeros(0, np.uint64)
# As many as booleans can give, so that agreeing in so few proves nothing.
_TRIVIAL_PAIR_COUNT = 2


class Batch(NamedTuple):
    """A batch that holds the row.

    Attributes:
        jaxpr: the function at this batch size.
        args: its arguments.
        perturbed_args: the same with other values in the row's place, in the order in which to try them.
        outputs: what the real program gave for `args`.
        size: the number of rows.
        place: the row's index among them.
    """

    jaxpr: Jaxpr
    args: Sequence[Array]
    perturbed_args: Sequence[Sequence[Array]]
    outputs: Sequence[np.ndarray]
    size: int
    place: int


class Program:
    """The function as traced for a batch.

    Attributes:
        batched: the indices of the arguments that have a batch axis.
        output: the index of the output that differs.
        nodes: those that lie between the two.
        keys: for each of the nodes, what it shares with its counterparts in the other batch's program.
    """

    def __init__(self, batch: Batch, batched: Sequence[int], output: int) -> None:
        self.batch = batch
        self.batched = batched
        self.output = output
        self.graph = Graph(batch.jaxpr)
        between = self.graph.downstream(batched) & self.graph.upstream([output])
        self.nodes = {node.address: node for node in self.graph.nodes if node in between}
        self.keys: dict[Address, Hashable] = {}


def match_nodes(first: Program, second: Program) -> None:
    """Sets the `keys`: a node's call stack and primitive, and its number if both programs have as many."""

    def grouped(program: Program) -> dict[Hashable, list[Address]]:
        groups: dict[Hashable, list[Address]] = collections.defaultdict(list)
        for address, node in program.nodes.items():
            groups[node.frames, node.primitive].append(address)
        return groups

    for program, other in (first, second), (second, first):
        other_groups = grouped(other)
        for origin, addresses in grouped(program).items():
            is_aligned = len(addresses) == len(other_groups[origin])
            for number, address in enumerate(addresses):
                program.keys[address] = origin, number if is_aligned else None


@dataclasses.dataclass
class Observation:
    """What a probe saw of the row in one program.

    Attributes:
        pairs: the row's sorted pairs at each execution, a pair being one uint64.
        argument_pairs: those of the arguments.
        misplaced: the executions at which the row lay in another row's place.
        dropped: the nodes of which some results exceeded the memory limit.
        is_faithful: whether the watched program gave the real one's output bits.
    """

    program: Program
    pairs: dict[Execution, np.ndarray] = dataclasses.field(default_factory=dict)
    argument_pairs: np.ndarray = dataclasses.field(default_factory=_NO_PAIRS.copy)
    misplaced: set[Execution] = dataclasses.field(default_factory=set)
    dropped: set[Address] = dataclasses.field(default_factory=set)
    is_faithful: bool = False


def observe(probe: Probe, program: Program, perturbation: int) -> Observation:
    """Runs the batch, and then the batch with the row's `perturbation` of that number."""
    batch = program.batch
    seen = Observation(program)
    held: dict[Execution, list[np.ndarray]] = {}
    nbytes = 0

    def hold(execution: Execution, results: list[np.ndarray]) -> None:
        nonlocal nbytes
        nbytes += sum(x.nbytes for x in results)
        if nbytes > _MAX_NBYTES and execution != ARGUMENTS:
            seen.dropped.add(execution.address)
        else:
            held[execution] = [x.copy() for x in results]

    def compare(execution: Execution, results: list[np.ndarray]) -> None:
        if (originals := held.pop(execution, None)) is None:
            return
        pairs = []
        for original, perturbed in zip(originals, results, strict=True):
            changed = original != perturbed
            pairs.append(original[changed].astype(np.uint64) << np.uint64(32) | perturbed[changed])
            if _is_misplaced(changed, batch):
                seen.misplaced.add(execution)
        seen.pairs[execution] = _union(pairs)

    outputs = probe(batch.args, hold)
    seen.is_faithful = same_bits(outputs[program.output], batch.outputs[program.output])
    probe(batch.perturbed_args[perturbation], compare)
    seen.argument_pairs = seen.pairs.pop(ARGUMENTS, _NO_PAIRS)
    seen.misplaced.discard(ARGUMENTS)
    return seen


def first_difference(failing: Observation, reference: Observation) -> tuple[Program, Execution] | None:
    """The earliest execution at which the row differs, and the program that it belongs to."""
    in_failing = _first_unmatched_value(failing, reference)
    in_reference = _first_unmatched_value(reference, failing)
    if in_failing is None and in_reference is None:
        moved = _first_move(failing)
        return None if moved is None else (failing.program, moved)
    if in_failing and not (
        in_reference and _precedes(reference.program, in_reference, failing.program, in_failing)
    ):
        return failing.program, in_failing
    assert in_reference is not None
    return reference.program, in_reference


def _precedes(reference: Program, in_reference: Execution, failing: Program, in_failing: Execution) -> bool:
    """Whether the reference parts ways sooner: at an operation of its own, or one that drops the row."""
    key = failing.keys[in_failing.address]
    counterpart = next((address for address, other in reference.keys.items() if other == key), None)
    if counterpart is None:
        return False
    if reference.keys[in_reference.address] not in failing.keys.values():
        return True
    is_in_a_loop = in_reference.iterations or in_failing.iterations
    return not is_in_a_loop and in_reference.order() < Execution(counterpart).order()


def _first_unmatched_value(ours: Observation, theirs: Observation) -> Execution | None:
    """The first execution with a pair that the other batch lacks, unless the difference fades later."""
    their_pairs = collections.defaultdict(list)
    for execution, pairs in theirs.pairs.items():
        their_pairs[theirs.program.keys[execution.address]].append(pairs)
    their_keys = set(theirs.program.keys.values())
    incomplete = {theirs.program.keys[address] for address in theirs.dropped}

    @functools.cache
    def expected(key: Hashable | None) -> np.ndarray:
        # An operation that only our program has is harmless if its values turn up anywhere in theirs.
        return _union([theirs.argument_pairs, *theirs.pairs.values()] if key is None else their_pairs[key])

    differing = []
    agreeing = set()
    for execution, pairs in ours.pairs.items():
        key = ours.program.keys[execution.address]
        if not len(pairs) or key in incomplete or (incomplete and key not in their_keys):
            continue
        if not _contains(expected(key if key in their_keys else None), pairs):
            differing.append(execution)
        elif len(pairs) > _TRIVIAL_PAIR_COUNT:
            agreeing.add(execution.address)
    return _first_to_reach_the_output(ours.program, differing, agreeing - ours.dropped)


def _first_move(seen: Observation) -> Execution | None:
    """For a row whose values all agree: the execution since which it has lain in another row's place."""
    holding_the_row = {execution.address for execution, pairs in seen.pairs.items() if len(pairs)}
    return _first_to_reach_the_output(seen.program, seen.misplaced, holding_the_row)


def _first_to_reach_the_output(
    program: Program, differing: Collection[Execution], compared: set[Address]
) -> Execution | None:
    """The first of `differing` that leads to the output past no `compared` node that never differed."""
    sound = compared - {execution.address for execution in differing}
    chain: set[Node] = program.graph.upstream([program.output], lambda node: node.address not in sound)
    reaching = (execution for execution in differing if program.nodes[execution.address] in chain)
    return min(reaching, key=Execution.order, default=None)


def _is_misplaced(changed: np.ndarray, batch: Batch) -> bool:
    """Whether the row's elements lie at one index of an axis as long as the batch, but not at its own."""
    indices = []
    for axis, length in enumerate(changed.shape):
        if length == batch.size > 1:
            holding = np.flatnonzero(np.moveaxis(changed, axis, 0).reshape(length, -1).any(axis=1))
            if len(holding) == 1:
                indices.append(holding[0])
    return bool(indices) and batch.place not in indices


def _union(sets: Iterable[np.ndarray]) -> np.ndarray:
    """By sorting, which is many times faster than NumPy's own set functions."""
    pairs = np.sort(np.concatenate([_NO_PAIRS, *sets]))
    return pairs[np.append(True, pairs[1:] != pairs[:-1])] if len(pairs) else pairs


def _contains(pool: np.ndarray, pairs: np.ndarray) -> bool:
    return len(pool) > 0 and np.array_equal(pool.take(np.searchsorted(pool, pairs), mode="clip"), pairs)
