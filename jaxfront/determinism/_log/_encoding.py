"""Spells a record as JSON, clear or redacted. A JSON encoder would take far longer."""

import functools
import math
from typing import NamedTuple, TypeAlias

from jaxfront.determinism._log import _redaction
from jaxfront.determinism._log._format import RequestId, role, statistic, to_json
from jaxfront.determinism._log._redaction import Protection, Redactor
from jaxfront.determinism._log._secret import Key

# A record's digest, sum, maximum and argmax.
Values: TypeAlias = tuple[str, float, float, int]


class Template(NamedTuple):
    """What a tensor's records share from step to step. `fields`, `stage` and `tensor` are JSON."""

    fields: str
    stage: str
    tensor: str
    shape: tuple[int, ...]
    protection: Protection
    may_be_one_hot: bool


@functools.lru_cache(maxsize=4096)
def template_of(
    stage: str | None, name: str, dtype: str, shape: tuple[int, ...], has_request: bool
) -> Template:
    """`shape` is that of one record's part of the tensor."""
    staged = {} if stage is None else {"stage": stage}
    return Template(
        fields=to_json({**staged, "tensor": name, "dtype": dtype, "shape": shape})[1:-1],
        stage="" if stage is None else to_json(stage),
        tensor=to_json(name),
        shape=shape,
        protection=_redaction.protection_of(name, dtype, shape, has_request=has_request),
        may_be_one_hot=role(name) != "logits" and not _redaction.is_integer(dtype) and math.prod(shape) > 1,
    )


def record_fields(
    step: int,
    template: Template,
    values: Values,
    redactor: Redactor | None,
    request: RequestId | None = None,
    position: int | None = None,
) -> str:
    """A record's JSON, without its braces. A clear log has no `redactor`."""
    start = f'"step":{step},{template.fields}'
    request_json = ""
    if request is not None:
        request_json = to_json(request)
        start += f',"request":{request_json}'
        if position is not None:
            start += f',"position":{position}'
    digest, total, peak, argmax = values
    protection = template.protection
    # The argmax of a scalar is always 0, so an open one has nothing to hide.
    if redactor is None or (protection is Protection.OPEN and not template.shape):
        return f'{start},{_open_fields(digest, total, peak)},"argmax":{argmax}'
    place = _redaction.place_of(
        step, template.stage, template.tensor, request_json, "" if position is None else position
    )
    turn = 0
    if position is None:
        turn = redactor.take_request_turn(place) if request_json else redactor.take_step_turn(step, place)
    if template.may_be_one_hot and _redaction.is_one_hot(total, peak):
        protection = Protection.ONE_HOT
    return f"{start},{_redacted_fields(redactor.key, protection, place, turn, values)}"


def _redacted_fields(key: Key, protection: Protection, place: str, turn: int, values: Values) -> str:
    digest, total, peak, argmax = values
    key_field = f"{key.id}/{turn}" if turn else key.id
    ending = f'"argmax":"{_redaction.keyed_argmax(key, place, turn, argmax)}","key":"{key_field}"'
    if protection is Protection.OPEN:
        return f"{_open_fields(digest, total, peak)},{ending}"
    if protection is Protection.SALTED:
        digest = _redaction.salted_digest(place, turn, digest)
    else:
        digest = _redaction.keyed_digest(key, place, turn, digest)
    figures = "" if protection is Protection.ONE_HOT else _redaction.encrypt_figures(key, digest, total, peak)
    return f'"digest":"{digest}","figures":"{figures}",{ending}'


def _open_fields(digest: str, total: float, peak: float) -> str:
    return f'"digest":"{digest}","sum":{_statistic_json(total)},"max":{_statistic_json(peak)}'


def _statistic_json(value: float) -> str:
    """`to_json(statistic(value))`, with a short cut for plain decimals."""
    text = f"{value:.9g}"
    if "." in text and "e" not in text:
        return text
    shown = statistic(value)
    return f'"{shown}"' if isinstance(shown, str) else repr(shown)
