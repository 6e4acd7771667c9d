"""Finds the operation at which a row's bits first differ between two batches.

The search takes up to eight compilations.

1. The failing batch and the reference are compiled whole again, with a callback after each operation, also
   inside loops, branches, `shard_map` and custom derivatives.
2. `_row_values` finds the row's elements in each result, and compares them between the two programs.
3. The earliest operation whose elements differ is named, provided that a chain of differing operations leads
   from it to the output.

Watching an operation can change how XLA fuses it. So the answer is confirmed only if both watched programs
gave the output bits of the real ones, and until they do, fewer and fewer operations are watched.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeAlias

from jaxfront.determinism._checks._row_values import Batch, Program, first_difference, match_nodes, observe
from jaxfront.determinism._checks._verdict import Operation, operation_at
from jaxfront.determinism._trace._graph import Node, nodes_among
from jaxfront.determinism._trace._jaxpr import Execution
from jaxfront.determinism._trace._probe import Probe

# XLA writes out the operands and the results of these, so watching them undoes no fusion.
_UNFUSED = {"dot_general", "conv_general_dilated", "sort", "scan", "while", "cond", "pure_callback"}

# The failing batch's program, and the reference's.
_Programs: TypeAlias = tuple[Program, Program]


class _Candidate(NamedTuple):
    """An operation, and the keys of the nodes up to and including its own."""

    operation: Operation
    keys_so_far: set[Hashable]


def locate(failing: Batch, reference: Batch, batched: Sequence[int], output: int) -> Operation | None:
    """The first operation that gives the row other bits in `failing`, and so changes output number `output`.

    `batched` has the indices of the arguments with a batch axis.
    """
    programs = Program(failing, batched, output), Program(reference, batched, output)
    match_nodes(*programs)
    likely = None
    tried = []
    for select in _all_nodes, _ends_of_fusions, _unfused_nodes:
        keys = _keys(programs, select)
        if keys in tried:
            continue
        tried.append(keys)
        candidate = _search(programs, keys)
        if candidate and candidate.operation.confirmed:
            return candidate.operation
        likely = likely or candidate
    if likely is None:
        return _last_operation(programs[0])
    # In a large model, watching what follows the candidate may be all that changes the output. In a loop's
    # later iteration, though, the whole body has come before.
    keys = (_keys(programs, _ends_of_fusions) & likely.keys_so_far) | _keys(programs, _output_nodes)
    if keys not in tried and not any(likely.operation.turns):
        candidate = _search(programs, keys)
        if candidate and candidate.operation.confirmed and candidate.keys_so_far == likely.keys_so_far:
            return candidate.operation
    return likely.operation


def _search(programs: _Programs, keys: set[Hashable]) -> _Candidate | None:
    """Compiles both programs with a watch on the nodes that have one of `keys`."""
    probes = {}
    for program in programs:
        watched = [node for address, node in program.nodes.items() if program.keys[address] in keys]
        probes[program] = Probe(program.batch.jaxpr, watched, program.batched)
    candidate = None
    for perturbation in range(len(programs[0].batch.perturbed_args)):
        failing, reference = (observe(probes[program], program, perturbation) for program in programs)
        if (found := first_difference(failing, reference)) is None:
            continue
        program, execution = found
        node = program.nodes[execution.address]
        feeding = {source.address for source in nodes_among(node.sources)} & program.nodes.keys()
        operation = operation_at(
            node,
            execution,
            fused=not feeding <= probes[program].watched,
            confirmed=failing.is_faithful and reference.is_faithful,
        )
        candidate = _Candidate(operation, _keys_up_to(program, node))
        # A perturbed row that takes another branch shows nothing inside the row's own, so try the next.
        if not node.is_control_flow:
            break
    return candidate


def _keys_up_to(program: Program, node: Node) -> set[Hashable]:
    end = Execution(node.address).order()
    return {key for address, key in program.keys.items() if Execution(address).order() <= end}


def _last_operation(program: Program) -> Operation | None:
    """The operation that gives the output, for when values as coarse as booleans hide the first."""
    nodes = list(_output_nodes(program))
    if len(nodes) != 1:
        return None
    return operation_at(nodes[0], Execution(nodes[0].address), fused=True, confirmed=True)


def _keys(programs: _Programs, select: Callable[[Program], set[Node]]) -> set[Hashable]:
    """The keys of what `select` picks in either program, so that a node's counterpart is watched with it."""
    return {
        program.keys[node.address]
        for program in programs
        for node in select(program)
        if node.address in program.keys
    }


def _all_nodes(program: Program) -> set[Node]:
    return set(program.nodes.values())


def _output_nodes(program: Program) -> set[Node]:
    return nodes_among(program.graph.outputs[program.output])


def _unfused_nodes(program: Program) -> set[Node]:
    nodes = program.nodes.values()
    unfused = {node for node in nodes if node.primitive in _UNFUSED or node.primitive.startswith("reduce")}
    return unfused | _output_nodes(program)


def _ends_of_fusions(program: Program) -> set[Node]:
    readers = (node for node in program.nodes.values() if node.primitive in _UNFUSED)
    return _unfused_nodes(program) | nodes_among(source for node in readers for source in node.sources)
