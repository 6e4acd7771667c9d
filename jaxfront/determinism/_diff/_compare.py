"""Compares two fingerprint logs, and finds their first difference."""

import dataclasses
import os

from jaxfront._core._errors import InputError
from jaxfront._core._types import Json
from jaxfront.determinism._diff._explain import LOG_NAMES, compare_inputs, explain
from jaxfront.determinism._diff._findings import Findings
from jaxfront.determinism._diff._pairing import pair_records
from jaxfront.determinism._diff._results import Basis, Comparison, Difference
from jaxfront.determinism._diff._source import Source, open_both
from jaxfront.determinism._log._format import Environment
from jaxfront.determinism._log._secret import VARIABLE, existing_key


def diff(path_a: str | os.PathLike[str], path_b: str | os.PathLike[str]) -> Comparison:
    """Compares two logs by their digests, and says where they first differ.

    Records of whole tensors are paired by step, stage and name. Those of requests are paired by request,
    position and name, so that runs that were batched differently compare. Repeats are paired in order.

    "First" follows the first log: by step, then by call, then by JAX's order of leaves, which sorts a
    dictionary's keys. A request's missing records come after all other differences, since a request that
    diverges often ends elsewhere. A difference in the input tokens counts even if all records agree.

    Args:
        path_a: a `Recorder`'s file or folder, or a file of FastDeploy's deterministic logger. Compare the
            last with another of its kind, or with a log of
            `record(step, {"logits": logits, "probs": probs}, md5=True)`. Record `probs` only if the other log
            has them.
        path_b: likewise.

    Raises:
        InputError: if a file is missing, is not a log, or has a newer format, or if the two hold nothing
            that can be compared. A log that is empty, shorter, unfinished, torn or edited is a difference.

    Example:
        >>> from jaxfront import determinism
        >>> for path, loss in ("a.jsonl", 0.5), ("b.jsonl", 0.75):
        ...     with determinism.Recorder(path) as log:
        ...         log.record(0, {"loss": loss})
        >>> first = determinism.diff("a.jsonl", "b.jsonl").first
        >>> first.step, first.tensor, first.size
        (0, 'loss', 'large')
    """
    with open_both(path_a, path_b) as (a, b):
        basis = _common_basis(a, b)
        key = existing_key()
        if basis == "digest":
            pairs = pair_records(a.records(b.file_count), b.records(a.file_count))
        else:
            pairs = pair_records(a.batches(basis, key), b.batches(basis, key))
        findings = Findings(pairs, basis, key)
    first = _with_flaws(_first_difference(findings, a, b), a, b)
    if first is None and not findings.compared:
        raise InputError(
            f"{a.path} and {b.path} hold only keyed records, and not under one secret, so nothing can be "
            f"compared; record both with the same {VARIABLE}, or with clear_tokens=True."
        )
    return Comparison(
        identical=first is None,
        first=first,
        records=findings.compared,
        environment=_environment_changes(a.environments, b.environments),
        basis=basis,
        requests=tuple(findings.requests.values()),
        uncompared=tuple(findings.uncompared),
    )


def _common_basis(a: Source, b: Source) -> Basis:
    if {a.basis, b.basis} == {"md5", "figures"}:
        raise InputError(
            f"Of {a.path} and {b.path}, one has FastDeploy's MD5s and one its sums; give two of a kind."
        )
    return b.basis if a.basis == "digest" else a.basis


def _first_difference(findings: Findings, a: Source, b: Source) -> Difference | None:
    """That of the records, unless it is only an effect of other input tokens."""
    in_tokens = compare_inputs(findings, a, b)
    if findings.first is None or (findings.first.rank.is_effect and in_tokens and in_tokens.inputs_differ):
        return in_tokens
    return explain(findings.first, findings, (a, b))


def _with_flaws(first: Difference | None, *sources: Source) -> Difference | None:
    flaws = [
        f"{name} {flaw}" for name, source in zip(LOG_NAMES, sources, strict=True) if (flaw := source.flaw())
    ]
    if not flaws:
        return first
    if first is None:
        return Difference(reason="; ".join(flaws))
    return dataclasses.replace(first, reason="; ".join([first.reason, *flaws]))


def _environment_changes(first: list[Environment], second: list[Environment]) -> dict[str, tuple[Json, Json]]:
    """What differs at the start of the two runs, or after either was resumed elsewhere."""
    changes: dict[str, tuple[Json, Json]] = {}
    if not (first and second):
        return changes
    for index in range(max(len(first), len(second))):
        a, b = (environments[min(index, len(environments) - 1)] for environments in (first, second))
        for name in a | b:
            if a.get(name) != b.get(name):
                changes.setdefault(name, (a.get(name), b.get(name)))
    return changes
