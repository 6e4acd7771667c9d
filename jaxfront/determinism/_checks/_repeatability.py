"""Checks that a function gives the same bits each time that it is run or compiled."""

import hashlib
import uuid
from collections.abc import Sequence
from typing import Literal

import jax
import numpy as np

from jaxfront._core._errors import InputError, whole_number
from jaxfront._core._types import PyTree
from jaxfront.determinism._checks._outputs import describe_gap, named_outputs, refuse_all_nan, same_bits
from jaxfront.determinism._checks._verdict import Operation, Verdict, blame, operation_at
from jaxfront.determinism._hash._leaves import host_copy
from jaxfront.determinism._trace._graph import Graph, Node
from jaxfront.determinism._trace._jaxpr import Address, Execution, Jaxpr
from jaxfront.determinism._trace._probe import Probe
from jaxfront.determinism._trace._tracing import flatten_call, separate_traces
from jaxfront.determinism._types import Array, Function


def check_repeatability(
    fn: Function, *args: PyTree, runs: int = 5, compilations: int = 2, find_operation: bool = True
) -> Verdict:
    """Checks that `jax.jit(fn)` gives the same bits each time, also when it is traced and compiled anew.

    It catches races, impure callbacks, and tracing that draws random numbers. It stays in one process, so it
    misses what a process fixes once, such as Python's hash seed or XLA's kernel timings. For those, record
    two runs and diff them.

    Args:
        fn: any function that `jax.jit` takes.
        *args: its arguments, which are never donated. Leaves that are not arrays are passed as they are.
        runs: how often each compiled program is run.
        compilations: how often `fn` is traced and compiled, past JAX's caches.
        find_operation: False saves the compilations that finding the operation takes.

    Returns:
        A verdict that is true if all bits agreed. If not, it names the first operation that differs, provided
        that it does so again when watched.

    Raises:
        InputError: if a pass would prove nothing: for one run in all, no output, or one that is all NaN.

    Example:
        >>> from jaxfront import determinism
        >>> determinism.check_repeatability(abs, -1.5)
        <Passed: 5 runs of each of 2 compilations gave the same bits.>
    """
    runs = whole_number("runs", runs, minimum=1)
    compilations = whole_number("compilations", compilations, minimum=1)
    if runs * compilations == 1:
        raise InputError("One run of one compilation compares nothing; raise runs or compilations.")
    arrays, call = flatten_call(fn, args)
    first_jaxpr = None
    expected = None
    for _ in range(compilations):
        traced = _trace_anew(call, arrays)
        jaxpr = traced.jaxpr
        first_jaxpr = first_jaxpr or jaxpr
        program = traced.lower().compile()
        for run in range(runs):
            outputs = {name: host_copy(x) for name, x in named_outputs(program(*arrays))}
            if expected is None:
                expected = outputs
            elif difference := _difference(expected, outputs):
                operation = (
                    _locate(jaxpr if run else first_jaxpr, jaxpr, arrays, runs) if find_operation else None
                )
                return _failed("run" if run else "compilation", *difference, operation)
    assert expected is not None
    if not any(x.size for x in expected.values()):
        raise InputError("fn returns no elements, so there is nothing to compare; return its results.")
    for name, x in expected.items():
        refuse_all_nan(name, [x])
    return Verdict(
        passed=True, reason=f"{runs} runs of each of {compilations} compilations gave the same bits."
    )


def _trace_anew(call: Function, arrays: Sequence[Array]) -> jax.stages.Traced:
    def program(*arrays: Array) -> PyTree:
        return call(*arrays)

    # The name is part of the key in the persistent compilation cache.
    program.__name__ = f"repeat_{uuid.uuid4().hex}"
    with separate_traces(program.__name__):
        return jax.jit(program).trace(*arrays)


def _difference(expected: dict[str, np.ndarray], outputs: dict[str, np.ndarray]) -> tuple[str, str] | None:
    """The name of the first output that differs, and how."""
    for name in expected | outputs:
        if name not in expected or name not in outputs:
            return name, "whether it is returned at all"
        if not same_bits(expected[name], outputs[name]):
            return name, describe_gap(expected[name], outputs[name])
    return None


def _failed(
    cause: Literal["run", "compilation"], name: str, gap: str, operation: Operation | None
) -> Verdict:
    reason = f"{blame(operation)} from one {cause} to the next. {name!r} differs in {gap}."
    return Verdict(passed=False, reason=reason, depends_on=cause, operation=operation, output=name)


def _locate(earlier: Jaxpr, later: Jaxpr, arrays: Sequence[Array], runs: int) -> Operation | None:
    """The first operation that differs between runs of two jaxprs, which may be one and the same."""
    nodes = _live_nodes(later)
    probe = Probe(later, nodes.values())
    first_probe = probe if earlier is later else Probe(earlier, _live_nodes(earlier).values())
    expected, expected_outputs = _watch(first_probe, arrays)
    differing = set()
    confirmed = False
    # A race need not show in every run, so the earliest operation of several runs is taken.
    for _ in range(runs):
        hashes, outputs = _watch(probe, arrays)
        differing |= {execution for execution, found in hashes.items() if expected.get(execution) != found}
        confirmed = confirmed or not all(map(same_bits, expected_outputs, outputs))
    if not differing:
        return None
    first = min(differing, key=Execution.order)
    return operation_at(nodes[first.address], first, fused=False, confirmed=confirmed)


def _live_nodes(jaxpr: Jaxpr) -> dict[Address, Node]:
    graph = Graph(jaxpr)
    return {node.address: node for node in graph.upstream(range(len(graph.outputs)))}


def _watch(probe: Probe, arrays: Sequence[Array]) -> tuple[dict[Execution, list[bytes]], list[np.ndarray]]:
    """A hash of each result of each execution, and the program's outputs."""
    hashes = {}

    def listen(execution: Execution, results: list[np.ndarray]) -> None:
        hashes[execution] = [hashlib.sha256(x.tobytes()).digest() for x in results]

    return hashes, probe(arrays, listen)
