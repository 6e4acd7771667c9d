"""Checks that a function gives the same bits each time that it is run or compiled."""

import hashlib
import uuid
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import numpy as np

from jaxfront._core._errors import InputError, whole_number
from jaxfront.determinism._checks._verdict import Operation, Verdict, blame
from jaxfront.determinism._trace._interpreter import Jaxpr, Moment
from jaxfront.determinism._trace._outputs import (
    describe_gap,
    host_copy,
    named_outputs,
    refuse_all_nan,
    same_bits,
)
from jaxfront.determinism._trace._probe import Probe
from jaxfront.determinism._trace._sites import Graph
from jaxfront.determinism._trace._tracing import separate_traces, take_call


def check_repeatability(
    fn: Callable[..., Any], *args: Any, runs: int = 5, compilations: int = 2, find_operation: bool = True
) -> Verdict:
    """Checks that `jax.jit(fn)` gives the same bits each time, also when it is traced and compiled anew.

    If not, the verdict names the first operation that differs, provided that it does so again when watched.

    >>> assert check_repeatability(train_step, state, batch)

    Args:
        fn: any function that `jax.jit` takes.
        args: its arguments, which are never donated. Leaves that are not arrays are passed as they are.
        runs: how often each compiled program is run.
        compilations: how often `fn` is traced and compiled, past JAX's caches.
        find_operation: False saves the compilations that finding the operation takes.

    Raises:
        InputError: if a pass would prove nothing: for one run in all, no output, or one that is all NaN.
    """
    runs = whole_number("runs", runs, minimum=1)
    compilations = whole_number("compilations", compilations, minimum=1)
    if runs * compilations == 1:
        raise InputError("One run of one compilation compares nothing; raise runs or compilations.")
    arrays, call = take_call(fn, args)
    first_jaxpr, expected = None, None
    for _ in range(compilations):
        traced = _trace_anew(call, arrays)
        program = traced.lower().compile()
        for run in range(runs):
            outputs = {name: host_copy(x) for name, x in named_outputs(program(*arrays))}
            if expected is None:
                first_jaxpr, expected = traced.jaxpr, outputs
            elif difference := _difference(expected, outputs):
                jaxprs = [traced.jaxpr] if run else [first_jaxpr, traced.jaxpr]
                operation = _locate(jaxprs, arrays, runs) if find_operation else None
                return _failed("run" if run else "compilation", *difference, operation)
    assert expected is not None
    if not any(x.size for x in expected.values()):
        raise InputError("fn returns no elements, so there is nothing to compare; return its results.")
    for name, x in expected.items():
        refuse_all_nan(name, [x])
    return Verdict(
        passed=True, reason=f"{runs} runs of each of {compilations} compilations gave the same bits."
    )


def _trace_anew(call: Callable[..., Any], arrays: Sequence[Any]) -> Any:
    def program(*arrays: Any) -> Any:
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


def _locate(jaxprs: Sequence[Jaxpr], arrays: Sequence[Any], runs: int) -> Operation | None:
    """The first operation that differs between runs of one jaxpr, or between two."""
    graphs = [Graph(jaxpr) for jaxpr in jaxprs]
    sites = [{site.place: site for site in g.upstream(range(len(g.outputs)))} for g in graphs]
    probes = [Probe(jaxpr, live.values()) for jaxpr, live in zip(jaxprs, sites, strict=True)]

    def watch(probe: Probe) -> tuple[dict[Moment, list[bytes]], list[np.ndarray]]:
        digests: dict[Moment, list[bytes]] = {}

        def listen(moment: Moment, results: list[np.ndarray]) -> None:
            digests[moment] = [hashlib.sha256(x.tobytes()).digest() for x in results]

        return digests, probe(arrays, listen)

    expected, expected_outputs = watch(probes[0])
    differing, confirmed = set(), False
    # A race need not show in every run, so the earliest operation of several runs is taken.
    for _ in range(runs):
        digests, outputs = watch(probes[-1])
        differing |= {moment for moment, found in digests.items() if expected.get(moment) != found}
        confirmed = confirmed or not all(map(same_bits, expected_outputs, outputs))
    if not differing:
        return None
    moment = min(differing, key=Moment.order)
    return sites[-1][moment.place].operation(moment, fused=False, confirmed=confirmed)
