"""How large the difference between two records is, as far as their sum, maximum and argmax can tell."""

import contextlib
import math
import struct
from typing import NamedTuple

import jax.numpy as jnp

from jaxfront.determinism._diff._results import SizeName
from jaxfront.determinism._log._format import Record, Statistic
from jaxfront.determinism._log._redaction import is_integer

_FLOAT32 = struct.Struct("f")


class Size(NamedTuple):
    """A `Difference`'s `size` and `relative`, and words for its `reason`."""

    name: SizeName | None
    relative: float | None
    words: str


class _Change(NamedTuple):
    """The maximum, or the sum, in each of two records."""

    name: str
    a: float
    b: float

    @property
    def has_moved(self) -> bool:
        return self.a != self.b and not (math.isnan(self.a) and math.isnan(self.b))

    @property
    def finite_values(self) -> list[float]:
        return [x for x in (self.a, self.b) if math.isfinite(x)]


def as_float32(value: Statistic | None) -> float | None:
    """A statistic of a log as the float32 that it stands for; None if it is missing or not a number."""
    if value is None:
        return None
    try:
        return float(_FLOAT32.unpack(_FLOAT32.pack(float(value)))[0])
    except (ValueError, OverflowError):
        return None


def size_of(a: Record, b: Record, same_argmax: bool | None) -> Size:
    """Compares two records whose digests differ. `same_argmax` is None where it cannot be told."""
    if a.shape is not None and b.shape is not None and (a.dtype, a.shape) != (b.dtype, b.shape):
        return Size("layout", None, f"{_layout(a.dtype, a.shape)} against {_layout(b.dtype, b.shape)}")
    peak = _change("max", a.max, b.max)
    total = _change("sum", a.sum, b.sum)
    if peak is None or total is None:
        if is_integer(a.dtype):
            return Size("argmax" if same_argmax is False else "large", None, "other integers")
        return Size(None, None, f"digest {a.digest} against {b.digest}")
    for change in peak, total:
        if change.has_moved and len(change.finite_values) < 2:
            return Size("nonfinite", None, f"{_against(change.name, a, b)}, which is not finite")
    if peak.finite_values or total.finite_values:
        return _finite_size(a, b, peak, total, same_argmax)
    if same_argmax is False:
        argmax = "another argmax" if None in (a.argmax, b.argmax) else _against("argmax", a, b)
        return Size("nonfinite", None, f"{argmax}, at a value that is not finite")
    return Size(None, None, f"by an unknown amount, since the max is {a.max} in both")


def _finite_size(a: Record, b: Record, peak: _Change, total: _Change, same_argmax: bool | None) -> Size:
    relative = _relative_change(peak, total, a.shape if a.dtype else None)
    is_rounding = relative <= _rounding_limit(a.dtype)
    amount = f"relative change {relative:.1e}"
    if same_argmax is False:
        how = "a near tie that rounding decides" if is_rounding else "with more than rounding"
        values = "" if None in (a.argmax, b.argmax) else f"{_against('argmax', a, b)}, "
        return Size("argmax", relative, f"a changed argmax, {how} ({values}{amount})")
    if moved := next((change for change in (peak, total) if change.has_moved), None):
        detail = f"{_against(moved.name, a, b)}, {amount}"
    else:
        detail = "as are sum and max" if same_argmax else "sum and max are the same"
    argmax = f"the argmax is {'the same' if same_argmax else 'unknown'} ({detail})"
    if is_rounding:
        return Size("rounding", relative, f"rounding; {argmax}")
    return Size("large", relative, f"more than rounding in {a.dtype or 'float32'}; {argmax}")


def _change(name: str, a: Statistic | None, b: Statistic | None) -> _Change | None:
    x, y = as_float32(a), as_float32(b)
    return None if x is None or y is None else _Change(name, x, y)


def _layout(dtype: str | None, shape: list[int]) -> str:
    return f"a batch of {math.prod(shape)}" if dtype is None else f"{dtype}{shape}"


def _against(name: str, a: Record, b: Record) -> str:
    return f"{name} {getattr(a, name)} against {getattr(b, name)}"


def _relative_change(peak: _Change, total: _Change, shape: list[int] | None) -> float:
    """The larger change of the maximum and of the sum, each over its own scale.

    Either may be near zero by chance, as the maximum of log-probabilities and the sum of centred values are.
    So an element's scale is at least the mean, and a sum's at least that of a random walk.
    """
    peak_scale = max(map(abs, peak.finite_values), default=0.0)
    total_scale = max(map(abs, total.finite_values), default=0.0)
    if shape is not None and all(0 < length < 2**63 for length in shape):
        count = math.prod(shape)
        peak_scale = max(peak_scale, total_scale / count)
        total_scale = max(total_scale, math.sqrt(count) * peak_scale)
    scaled = (peak, peak_scale), (total, max(total_scale, peak_scale))
    return max(
        (abs(change.a - change.b) / scale for change, scale in scaled if change.has_moved), default=0.0
    )


def _rounding_limit(dtype: str | None) -> float:
    """The largest relative change that counts as rounding: half the type's digits still agree.

    The statistics are float32, so wider types are held to its limit. Integers have no rounding.
    """
    with contextlib.suppress(TypeError, ValueError):
        eps = max(float(jnp.finfo(name).eps) for name in (dtype or "float32", "float32"))
        return math.sqrt(eps)
    return -1.0
