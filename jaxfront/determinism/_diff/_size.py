"""How large the difference between two records is, as far as their sum, maximum and argmax can tell."""

import contextlib
import math
import struct
from typing import Any, Literal, NamedTuple, TypeAlias

import jax.numpy as jnp

from jaxfront.determinism._diff._rows import Record
from jaxfront.determinism._log._hiding import is_integer

Kind: TypeAlias = Literal["layout", "nonfinite", "argmax", "rounding", "large"]

_FLOAT32 = struct.Struct("f")


class Size(NamedTuple):
    """`kind` and `relative` are `Difference.size` and `Difference.relative`."""

    kind: Kind | None
    relative: float | None
    words: str


def as_float32(figure: Any) -> float | None:
    """A figure of a log as the float32 that it stands for; None if it is not a number."""
    try:
        return float(_FLOAT32.unpack(_FLOAT32.pack(float(figure)))[0])
    except (TypeError, ValueError, OverflowError):
        return None


def size_of(a: Record, b: Record, same_argmax: bool | None) -> Size:
    """Compares two records whose digests differ. `same_argmax` is None where it cannot be told."""
    if a.shape is not None and b.shape is not None and (a.dtype, a.shape) != (b.dtype, b.shape):
        return Size("layout", None, f"{_layout(a)} against {_layout(b)}")
    known = [as_float32(figure) for figure in (a.max, b.max, a.sum, b.sum)]
    figures = [figure for figure in known if figure is not None]
    if len(figures) < len(known) and is_integer(a.dtype):
        return Size("argmax" if same_argmax is False else "large", None, "other integers")
    if len(figures) < len(known):
        return Size(None, None, f"digest {a.digest} against {b.digest}")
    argmax = "another argmax" if None in (a.argmax, b.argmax) else _against("argmax", a, b)
    pairs = {"max": figures[:2], "sum": figures[2:]}
    moved = [name for name, (x, y) in pairs.items() if x != y and not (math.isnan(x) and math.isnan(y))]
    for name in moved:
        if not all(map(math.isfinite, pairs[name])):
            return Size("nonfinite", None, f"{_against(name, a, b)}, which is not finite")
    if not any(map(math.isfinite, figures)):
        if same_argmax is False:
            return Size("nonfinite", None, f"{argmax}, at a value that is not finite")
        return Size(None, None, f"by an unknown amount, since the max is {a.max} in both")
    relative = _relative(pairs, moved, a.shape)
    is_rounding = relative <= _rounding(a.dtype)
    if same_argmax is False:
        how = "a near tie that rounding decides" if is_rounding else "with more than rounding"
        values = "" if None in (a.argmax, b.argmax) else f"{argmax}, "
        words = f"a changed argmax, {how} ({values}relative change {relative:.1e})"
        return Size("argmax", relative, words)
    kept = "as are sum and max" if same_argmax else "sum and max are the same"
    shown = f"{_against(moved[0], a, b)}, relative change {relative:.1e}" if moved else kept
    kind: Kind = "rounding" if is_rounding else "large"
    how = "rounding" if is_rounding else f"more than rounding in {a.dtype or 'float32'}"
    return Size(kind, relative, f"{how}; the argmax is {'the same' if same_argmax else 'unknown'} ({shown})")


def _layout(record: Record) -> str:
    return f"a batch of {record.shape}" if record.dtype is None else f"{record.dtype}{record.shape}"


def _against(name: str, a: Record, b: Record) -> str:
    return f"{name} {getattr(a, name)} against {getattr(b, name)}"


def _relative(pairs: dict[str, list[float]], moved: list[str], shape: Any) -> float:
    """The larger change of the maximum and of the sum, each over its own scale.

    Either figure may be near zero by chance, as the maximum of log-probabilities and the sum of centred
    values are. So an element's scale is at least the mean, and a sum's at least that of a random walk.
    """
    peak, total = (max((abs(x) for x in pairs[name] if math.isfinite(x)), default=0.0) for name in pairs)
    if isinstance(shape, list) and all(type(length) is int and 0 < length < 2**63 for length in shape):
        count = math.prod(shape)
        peak = max(peak, total / count)
        total = max(total, math.sqrt(count) * peak)
    scales = {"max": peak, "sum": max(total, peak)}
    return max((abs(pairs[name][0] - pairs[name][1]) / scales[name] for name in moved), default=0.0)


def _rounding(dtype: Any) -> float:
    """The largest relative change that counts as rounding: half the type's digits still agree.

    The figures are float32, so wider types are held to its limit. Integers have no rounding.
    """
    with contextlib.suppress(TypeError, ValueError):
        eps = max(float(jnp.finfo(name).eps) for name in (dtype or "float32", "float32"))
        return math.sqrt(eps)
    return -1.0
