"""What `diff` returns."""

import dataclasses
from typing import Literal, TypeAlias

from jaxfront._core._types import Json

Basis: TypeAlias = Literal["digest", "md5", "figures", "results"]
SizeName: TypeAlias = Literal["layout", "nonfinite", "argmax", "rounding", "large"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Difference:
    """Where two logs part. All but `reason` is None where no one record is at fault.

    Attributes:
        step: the record's step, in the first log if that holds it.
        stage: its stage.
        tensor: its tensor's name.
        request: its request.
        position: its position in that request.
        reason: one line for people.
        size: "layout" for another shape or type, "nonfinite" if a NaN or an infinity came or went, "argmax"
            if that changed, and otherwise "rounding" or "large". None if a record or its sum and maximum are
            missing. A change is rounding if `relative` is at most the square root of the type's epsilon:
            3.5e-4 for float32 and wider, 0.031 for float16, 0.088 for bfloat16, and never for integers. The
            size comes from three statistics, so it can understate a change to a few elements of a long row.
        relative: the larger relative change of the maximum and of the sum.
        inputs_differ: whether the inputs differed by then; None if the logs do not say.
        argmax: its value in each log, if both have it in the clear.
        max: the maximum in each log, as text where it is not finite. None if a log hides it.
        sum: the same for the sum.
    """

    step: int | None = None
    stage: str | None = None
    tensor: str | None = None
    request: str | int | None = None
    position: int | None = None
    reason: str
    size: SizeName | None = None
    relative: float | None = None
    inputs_differ: bool | None = None
    argmax: tuple[int, int] | None = None
    max: tuple[float | str, float | str] | None = None
    sum: tuple[float | str, float | str] | None = None


@dataclasses.dataclass(slots=True)
class RequestComparison:
    """What `diff` found for one request.

    Attributes:
        request: its id.
        identical: whether both logs hold the same records of it, and its inputs agree.
        records: how many pairs of its records were compared.
        last_position: the highest position that both logs hold.
        first_position: the lowest position at which a digest differs.
        first_argmax_position: the lowest at which the argmax of its logits differs, or of any tensor if the
            logs have none named `logits`.
        inputs_differ: whether its inputs differed by `first_position`, or anywhere if that is None. None if
            the logs do not say.
        fully_compared: false if the logs' secrets kept a record, an argmax or its inputs from being compared.
            The other fields then speak only of the rest.
    """

    request: str | int
    identical: bool = True
    records: int = 0
    last_position: int | None = None
    first_position: int | None = None
    first_argmax_position: int | None = None
    inputs_differ: bool | None = None
    fully_compared: bool = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class Comparison:
    """The result of `diff`.

    Attributes:
        identical: whether both logs are finished and sound, hold records, and agree in every digest that
            can be compared. Sums, maxima and environments never decide it.
        first: the first difference; None exactly if they are identical.
        records: how many pairs of records were compared.
        environment: `{name: (in_a, in_b)}` for each version, device or setting that differs between the runs.
        basis: what was compared: "digest", or with a file of FastDeploy's "md5" or "figures" (its sum,
            maximum and argmax, which do not prove equal bits). The commands give "results" for runs without
            steps.
        requests: what was found for each request of either log.
        uncompared: what is keyed with a secret in one log and not with the same in the other, so that
            nothing is known of it: "input tokens", "argmax" and the names of tensors.
    """

    identical: bool
    first: Difference | None
    records: int
    environment: dict[str, tuple[Json, Json]]
    basis: Basis = "digest"
    requests: tuple[RequestComparison, ...] = dataclasses.field(default=(), repr=False)
    uncompared: tuple[str, ...] = ()
