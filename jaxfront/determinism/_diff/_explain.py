"""Puts what `diff` found into a `Difference`, and says whether the inputs are to blame."""

import dataclasses
import itertools
import math
import sys

from jaxfront.determinism._diff._findings import Finding, Findings
from jaxfront.determinism._diff._inputs import TokenComparison, compare_tokens
from jaxfront.determinism._diff._matching import printable_record, same_argmax
from jaxfront.determinism._diff._results import Difference
from jaxfront.determinism._diff._size import as_float32, size_of
from jaxfront.determinism._diff._source import Source
from jaxfront.determinism._log._format import Record, RequestId, Statistic, statistic

LOG_NAMES = ("the first log", "the second log")


def compare_inputs(findings: Findings, a: Source, b: Source) -> Difference | None:
    """Completes each request's comparison, and returns the first difference in the tokens themselves."""
    if a.inputs and b.inputs:
        for name in itertools.chain(a.inputs, b.inputs):
            findings.request(name)
    first = None
    for name, request in findings.requests.items():
        tokens = compare_tokens(a.inputs, b.inputs, name, findings.key)
        position = request.first_position
        request.inputs_differ = _inputs_differ(findings, tokens, name, position)
        if tokens is None:
            continue
        if not tokens.is_compared:
            findings.leave_out("input tokens", name)
        if not tokens.differing and tokens.stops[0] == tokens.stops[1]:
            continue
        request.identical = False
        if tokens.differing and position is None:
            request.inputs_differ = True
        # Other tokens explain more than another length does.
        if first is None or (tokens.differing and not first.inputs_differ):
            first = _explain_tokens(request.request, tokens)
    return first


def explain(finding: Finding, findings: Findings, sources: tuple[Source, Source]) -> Difference:
    """Shows nothing that a log hides."""
    record = printable_record(finding.row, findings.key)
    subject = _subject(record, finding, sources)
    if finding.partner is None:
        other = 1 - finding.log
        shorter = ", which is shorter" if sources[other].count < sources[finding.log].count else ""
        return _at(record, f"{subject} at step {record.step} is missing from {LOG_NAMES[other]}{shorter}")
    partner = printable_record(finding.partner, findings.key)
    size = size_of(record, partner, same_argmax(finding.row, finding.partner, findings.key))
    tokens = compare_tokens(sources[0].inputs, sources[1].inputs, finding.row.request, findings.key)
    inputs_differ = _inputs_differ(findings, tokens, finding.row.request, record.position, record.step)
    reason = f"{subject} differs at step {record.step}: {size.words}"
    if inputs_differ:
        reason += "; the inputs already differed"
        if tokens and tokens.differing and tokens.differ_by(record.position):
            reason += f" {_where(tokens.differing)}"
    elif inputs_differ is not None:
        reason += "; the inputs were the same"
    argmax = None
    if type(record.argmax) is int and type(partner.argmax) is int:
        argmax = record.argmax, partner.argmax
    return dataclasses.replace(
        _at(record, reason),
        size=size.name,
        relative=size.relative,
        inputs_differ=inputs_differ,
        argmax=argmax,
        max=_both(record.max, partner.max),
        sum=_both(record.sum, partner.sum),
    )


def _at(record: Record, reason: str) -> Difference:
    return Difference(
        step=record.step,
        stage=record.stage,
        tensor=record.tensor,
        request=record.request,
        position=record.position,
        reason=reason,
    )


def _subject(record: Record, finding: Finding, sources: tuple[Source, Source]) -> str:
    subject = repr(record.tensor)
    if record.request is not None:
        subject += f" of request {record.request!r}"
    elif any(source.file_count > 1 for source in sources):
        subject += f" of process {sources[finding.log].process_of(finding.rank.number)}"
    return subject if record.position is None else f"{subject} at position {record.position}"


def _both(a: Statistic | None, b: Statistic | None) -> tuple[Statistic, Statistic] | None:
    x, y = as_float32(a), as_float32(b)
    return None if x is None or y is None else (statistic(x), statistic(y))


def _inputs_differ(
    findings: Findings,
    tokens: TokenComparison | None,
    request: str,
    position: int | None,
    step: float = sys.float_info.max,
) -> bool | None:
    """Joins what the batch lines and the tensors named `inputs` say, up to `position` or else to `step`."""
    by_tokens = None if tokens is None else tokens.differ_by(position)
    last = step if position is None else position
    if by_tokens or findings.first_differing_input.get(request, math.inf) <= last:
        return True
    if findings.first_unknown_input.get(request, math.inf) <= last or (tokens and not tokens.is_compared):
        return None
    return False if request in findings.first_differing_input else by_tokens


def _explain_tokens(request: RequestId, tokens: TokenComparison) -> Difference:
    subject = f"the input tokens of request {request!r}"
    if tokens.differing:
        reason = f"{subject} differ {_where(tokens.differing)}"
        return Difference(request=request, position=tokens.differing.start, reason=reason, inputs_differ=True)
    stop_a, stop_b = tokens.stops
    reason = f"{subject} end before position {stop_a} in {LOG_NAMES[0]} and {stop_b} in the other"
    return Difference(request=request, position=min(tokens.stops), reason=reason)


def _where(positions: range) -> str:
    first, last = positions[0], positions[-1]
    return f"at position {first}" if first == last else f"within positions {first} to {last}"
