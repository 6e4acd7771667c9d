"""Compares two fingerprint logs."""

import dataclasses
import itertools
import math
import os
import sys
from pathlib import Path
from typing import Any

from jaxfront._core._errors import InputError
from jaxfront.determinism._diff._inputs import Agreement, agreement
from jaxfront.determinism._diff._pairing import Finding, Pairing, RequestComparison
from jaxfront.determinism._diff._size import Kind, as_float32, size_of
from jaxfront.determinism._diff._source import Basis, Source
from jaxfront.determinism._log._format import Line, figure, to_json
from jaxfront.determinism._log._secret import VARIABLE, existing_key

_LOGS = ("the first log", "the second log")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Difference:
    """Where two logs part, and a one-line `reason`. The rest is None where no one record is at fault.

    Attributes:
        size: "rounding", "large", "argmax" (a changed one), "nonfinite" or "layout" (shape or type). None
            for a missing record, and where the logs hold no figures.
        relative: the larger relative change of the maximum and of the sum.
        inputs_differ: whether the inputs differed by then; None if the logs do not say.
        argmax: its value in each log, if both have it in the clear. So too `max` and `sum`, as text where
            they are not finite.
    """

    step: int | None = None
    stage: str | None = None
    tensor: str | None = None
    request: str | int | None = None
    position: int | None = None
    reason: str
    size: Kind | None = None
    relative: float | None = None
    inputs_differ: bool | None = None
    argmax: tuple[int, int] | None = None
    max: tuple[float | str, float | str] | None = None
    sum: tuple[float | str, float | str] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Comparison:
    """The result of `diff`.

    Attributes:
        identical: whether both logs are finished and sound, hold records, and agree in every digest that
            can be compared.
        first: the first difference; None exactly if they are identical.
        records: how many pairs of records were compared.
        environment: the two values of each fact that differs between the runs' environments.
        basis: what was compared: "digest", or with a file of FastDeploy's "md5" or "figures". Equal figures
            do not prove equal bits.
        requests: what was found for each request of either log.
        uncompared: what is keyed with a secret in one log and not with the same in the other, so that
            nothing is known of it: "input tokens", "argmax" and the names of tensors.
    """

    identical: bool
    first: Difference | None
    records: int
    environment: dict[str, tuple[Any, Any]]
    basis: Basis = "digest"
    requests: tuple[RequestComparison, ...] = dataclasses.field(default=(), repr=False)
    uncompared: tuple[str, ...] = ()


def diff(path_a: str | os.PathLike[str], path_b: str | os.PathLike[str]) -> Comparison:
    """Compares two logs by their digests alone. Each is a `Recorder`'s file or folder, or FastDeploy's file.

    Records of whole tensors are paired by step, stage and name. Those of requests are paired by request,
    position and name, so that runs that were batched differently compare. Repeats are paired in order.

    Raises:
        InputError: if a file is missing, is not a log, or has a newer format, or if the two hold nothing
            that can be compared. A log that is empty, shorter, unfinished, torn or edited is a difference.
    """
    with Source(Path(path_a)) as a, Source(Path(path_b)) as b:
        basis, key = _basis(a, b), existing_key()
        pairing = Pairing(a.records(basis, b.files, key), b.records(basis, a.files, key), basis, key)
    tokens = _compare_inputs(pairing, a, b)
    finding = pairing.finding()
    first = None if finding is None else _explain(finding, pairing, a, b)
    if tokens and (finding is None or (finding.is_effect and tokens.inputs_differ)):
        first = tokens
    if flaws := [
        f"{log} {flaw}" for log, source in zip(_LOGS, (a, b), strict=True) if (flaw := source.flaw())
    ]:
        reason = "; ".join([first.reason, *flaws] if first else flaws)
        first = dataclasses.replace(first, reason=reason) if first else Difference(reason=reason)
    if first is None and not pairing.compared:
        raise InputError(
            f"{a.path} and {b.path} hold only keyed records, and not under one secret, so nothing can be "
            f"compared; record both with the same {VARIABLE}, or with clear_tokens=True."
        )
    return Comparison(
        identical=first is None,
        first=first,
        records=pairing.compared,
        environment=_changes(a.environments, b.environments),
        basis=basis,
        requests=tuple(pairing.requests.values()),
        uncompared=tuple(pairing.uncompared),
    )


def _basis(a: Source, b: Source) -> Basis:
    if {a.basis, b.basis} == {"md5", "figures"}:
        raise InputError(
            f"Of {a.path} and {b.path}, one has FastDeploy's MD5s and one its sums; give two of a kind."
        )
    return b.basis if a.basis == "digest" else a.basis


def _compare_inputs(pairing: Pairing, a: Source, b: Source) -> Difference | None:
    """Completes each request's comparison, and returns the first difference in the tokens themselves."""
    if a.inputs.ranges and b.inputs.ranges:
        for name in itertools.chain(a.inputs.ranges, b.inputs.ranges):
            pairing.request(name)
    first = None
    for name, request in pairing.requests.items():
        tokens, position = agreement(a.inputs, b.inputs, name, pairing.key), request.first_position
        request.inputs_differ = _inputs_differ(tokens, pairing, name, position, position)
        if tokens and not tokens.is_compared:
            pairing.leave_out("input tokens", name)
        if tokens is None or not (tokens.differing or tokens.stops[0] != tokens.stops[1]):
            continue
        request.identical = False
        if tokens.differing and position is None:
            request.inputs_differ = True
        if first is None or (tokens.differing and not first.inputs_differ):
            first = _explain_tokens(request.request, tokens)
    return first


def _inputs_differ(
    tokens: Agreement | None, pairing: Pairing, request: str, position: int | None, place: int | None
) -> bool | None:
    """Joins what the batch lines say of `position` with what the tensors named `inputs` say of `place`."""
    verdict = None if tokens is None else tokens.differ_by(position)
    differing = pairing.input_places.get(request)
    last = sys.float_info.max if place is None else place
    if verdict or (differing is not None and differing <= last):
        return True
    if pairing.unknown_input_places.get(request, math.inf) <= last or (tokens and not tokens.is_compared):
        return None
    return verdict if differing is None else False


def _explain_tokens(request: str | int, tokens: Agreement) -> Difference:
    subject = f"the input tokens of request {request!r}"
    if tokens.differing:
        reason = f"{subject} differ {_where(tokens.differing)}"
        return Difference(request=request, position=tokens.differing.start, reason=reason, inputs_differ=True)
    reason = (
        f"{subject} end before position {tokens.stops[0]} in {_LOGS[0]} and {tokens.stops[1]} in the other"
    )
    return Difference(request=request, position=min(tokens.stops), reason=reason)


def _where(positions: range) -> str:
    first, last = positions[0], positions[-1]
    return f"at position {first}" if first == last else f"within positions {first} to {last}"


def _explain(finding: Finding, pairing: Pairing, *sources: Source) -> Difference:
    record, partner, side, _, number, same_argmax = finding
    request, position = record.request, record.position
    subject = repr(record.tensor)
    if request is not None:
        subject += f" of request {request!r}"
    elif max(source.files for source in sources) > 1:
        subject += f" of process {sources[side].process_of(number)}"
    if position is not None:
        subject += f" at position {position}"
    fields = {name: getattr(record, name) for name in ("step", "stage", "tensor", "request", "position")}
    if partner is None:
        shorter = ", which is shorter" if sources[1 - side].count < sources[side].count else ""
        reason = f"{subject} at step {record.step} is missing from {_LOGS[1 - side]}{shorter}"
        return Difference(**fields, reason=reason)

    size = size_of(record, partner, same_argmax)
    owner = "" if request is None else to_json(request)
    tokens = agreement(sources[0].inputs, sources[1].inputs, owner, pairing.key)
    place = record.step if position is None else position
    inputs_differ = _inputs_differ(tokens, pairing, owner, position, place)
    reason = f"{subject} differs at step {record.step}: {size.words}"
    if inputs_differ:
        where = tokens and tokens.differing and tokens.differ_by(position) and _where(tokens.differing)
        reason += f"; the inputs already differed {where or ''}".rstrip()
    elif inputs_differ is not None:
        reason += "; the inputs were the same"
    if type(record.argmax) is int and type(partner.argmax) is int:
        fields["argmax"] = record.argmax, partner.argmax
    for name in ("max", "sum"):
        x, y = as_float32(getattr(record, name)), as_float32(getattr(partner, name))
        fields[name] = None if x is None or y is None else (figure(x), figure(y))
    return Difference(
        **fields, reason=reason, size=size.kind, relative=size.relative, inputs_differ=inputs_differ
    )


def _changes(first: list[Line], second: list[Line]) -> dict[str, tuple[Any, Any]]:
    """What differs at the start of the two runs, or after either was resumed elsewhere."""
    changes: dict[str, tuple[Any, Any]] = {}
    if first and second:
        for turn in range(max(len(first), len(second))):
            a, b = first[: turn + 1][-1], second[: turn + 1][-1]
            for name in a | b:
                if a.get(name) != b.get(name):
                    changes.setdefault(name, (a.get(name), b.get(name)))
    return changes
