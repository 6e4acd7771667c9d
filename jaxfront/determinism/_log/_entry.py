"""One call of `Recorder.record`: checked and summarised at once, and turned into lines later."""

import functools
import hashlib
import itertools
import math
import struct
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._mesh import is_spread
from jaxfront.determinism._hash._fingerprint import Fingerprint, summarise
from jaxfront.determinism._hash._hash import Array, on_device
from jaxfront.determinism._hash._leaves import as_array, is_key, leaf_name
from jaxfront.determinism._hash._summary import Summary
from jaxfront.determinism._log._format import Line, figure, role, to_json
from jaxfront.determinism._log._hiding import (
    Exposure,
    Hider,
    Values,
    clear_fields,
    exposure_of,
    is_integer,
    is_point_mass,
    place_of,
)
from jaxfront.determinism._log._slots import Slots, are_ready, start_transfer, to_host

# The six words that `summarise` gives for a record.
_SUMMARY = struct.Struct("=2I2f2I")


class _Tensor(NamedTuple):
    name: str
    dtype: str
    record_shape: tuple[int, ...]
    summary: Array
    float32: Array | None


class _Description(NamedTuple):
    """What a tensor's records share from step to step. `fields`, `stage` and `tensor` are JSON."""

    fields: str
    stage: str
    tensor: str
    shape: tuple[int, ...]
    exposure: Exposure
    may_be_point_mass: bool


class Entry:
    """Starts the work without waiting for it. The caller may then change, donate or delete what it passed."""

    def __init__(self, step: int, tree: Any, slots: Slots, *, md5: bool) -> None:
        self.step, self._slots = step, slots
        leaves = jax.tree.leaves_with_path(tree, is_leaf=_is_summarised)
        self._tensors = [_capture(leaf_name(path), leaf, slots.shape, md5) for path, leaf in leaves]
        self.most_records = len(leaves) * math.prod(slots.shape)

    def is_ready(self) -> bool:
        """Whether `lines` would return without waiting for a device."""
        return are_ready([*self._slots.arrays, *(tensor.summary for tensor in self._tensors)])

    def lines(self, hider: Hider | None) -> tuple[bytes, int]:
        """The lines, tensor by tensor, and how many are records. A JSON encoder would take far longer."""
        lines, records = [], 0
        for tensor in self._tensors:
            is_whole = tensor.summary.ndim == 1
            slots = [(0, None, self._slots.stage, None)] if is_whole else [*self._slots.live(tensor.summary)]
            summaries = to_host(tensor.summary).tobytes()
            # An MD5 would give away what the digest is hidden for.
            is_open = not hider or exposure_of(*tensor[:3], has_request=not is_whole) is Exposure.OPEN
            has_md5 = tensor.float32 is not None and is_open
            parts = _live_parts(tensor, [slot[0] for slot in slots]) if has_md5 else None
            for number, (index, request, stage, position) in enumerate(slots):
                described = _describe(stage, *tensor[:3], not is_whole)
                values = _values(summaries, index, tensor.record_shape)
                record = _record(self.step, described, values, hider, request, position)
                md5 = "" if parts is None else f',"md5":"{_md5(parts[number])}"'
                lines.append(f"{{{record}{md5}}}\n")
            records += len(slots)
            if parts is not None and slots:
                batch = np.atleast_1d(parts[0]) if is_whole else parts
                lines.append(to_json(self._md5_line(tensor.name, batch, hider)) + "\n")
        return "".join(lines).encode(), records

    def _md5_line(self, name: str, batch: np.ndarray, hider: Hider | None) -> Line:
        """What FastDeploy logs of a batch: its MD5 and sum, and the maximum of its first row alone."""
        row = batch[0] if batch.size else np.float32(-np.inf)
        with np.errstate(over="ignore", invalid="ignore"):
            figures = {"sum": figure(float(batch.sum())), "max": figure(float(row.max()))}
        md5, argmax = _md5(batch), int(row.argmax())
        line = {"kind": "md5", "step": self.step, "tensor": name, "md5": md5, "batch": len(batch), **figures}
        if hider is None:
            return {**line, "argmax": argmax}
        return {**line, "argmax": f"{hider.key.mask(md5, argmax):016x}", "key": hider.key.id}


class SummaryRun:
    """Consecutive calls that record a `Summary` of the same tensors. All work is left for `lines`."""

    def __init__(self, step: int, summary: Summary, stage: str | None) -> None:
        if isinstance(summary.words, jax.core.Tracer) or summary.words.ndim != 2:
            raise InputError(
                "A summary cannot be recorded inside jit, grad or vmap, nor stacked; return it from the "
                "function and record one for each step."
            )
        self.step, self.most_records = step, len(summary.tensors)
        self._kind = summary.tensors, stage, type(summary.words), 2
        self._steps: list[int] = [step]
        self._words: list[Array] = [summary.words]

    def extend(self, step: int, summary: Summary, stage: Any) -> bool:
        """Takes another call, if it is of the same kind."""
        words = summary.words
        if (summary.tensors, stage, type(words), words.ndim) != self._kind:
            return False
        self._steps.append(step)
        self._words.append(words)
        return True

    def is_ready(self) -> bool:
        """Whether `lines` would return without waiting for a device."""
        return not on_device(self._words[0]) or all(words.is_ready() for words in self._words)

    def lines(self, hider: Hider | None) -> tuple[bytes, int]:
        """As for an `Entry`."""
        tensors, stage = self._kind[:2]
        described = [_describe(stage, *tensor, False) for tensor in tensors]
        words = np.array([np.asarray(words) for words in self._words]).tobytes()
        lines = [
            f"{{{_record(step, tensor, _values(words, index, tensor.shape), hider)}}}\n"
            for index, (step, tensor) in enumerate(itertools.product(self._steps, described))
        ]
        return "".join(lines).encode(), len(lines)


def _values(summaries: bytes, index: int, shape: tuple[int, ...]) -> Values:
    """What a record's words in `summaries` give."""
    first, second, total, peak, row, column = _SUMMARY.unpack_from(summaries, index * _SUMMARY.size)
    return f"{first << 32 | second:016x}", total, peak, row * shape[-1] + column if shape else 0


def _record(
    step: int,
    described: _Description,
    values: Values,
    hider: Hider | None,
    request: str | int | None = None,
    position: int | None = None,
) -> str:
    """A record's JSON, without its braces."""
    start, owner = f'"step":{step},{described.fields}', ""
    if request is not None:
        owner = to_json(request)
        start += f',"request":{owner}' if position is None else f',"request":{owner},"position":{position}'
    if hider is None or (described.exposure is Exposure.OPEN and not described.shape):
        return f"{start},{clear_fields(*values)}"
    place = place_of(step, described.stage, described.tensor, owner, "" if position is None else position)
    turn = 0
    if position is None:
        turn = hider.request_turn(place) if owner else hider.step_turn(step, place)
    exposure = described.exposure
    if described.may_be_point_mass and is_point_mass(values):
        exposure = Exposure.POINT_MASS
    return f"{start},{hider.fields(exposure, place, turn, values)}"


def _is_summarised(node: Any) -> bool:
    return isinstance(node, (Fingerprint, Summary))


def _capture(name: str, leaf: Any, slots: tuple[int, ...], md5: bool) -> _Tensor:
    if isinstance(leaf, Summary):
        raise InputError(
            f"{name!r} is a summary, which is recorded alone and without requests or md5; give it a call of "
            "its own, or record fingerprints or arrays."
        )
    tensor = leaf if isinstance(leaf, Fingerprint) else as_array(leaf, name)
    shape = tensor.shape
    keep = len(slots) if shape else 0
    if shape[:keep] != slots[:keep]:
        raise InputError(
            f"{name!r} has shape {shape}, which does not start with {slots}, the shape of its requests and "
            "positions; record it in a call of its own."
        )
    if isinstance(tensor, Fingerprint) and keep > tensor.sum.ndim:
        raise InputError(
            f"A row of the fingerprint {name!r} spans several requests or positions; record the array itself."
        )
    summary = start_transfer(name, summarise(tensor, keep))
    return _Tensor(name, str(tensor.dtype), shape[keep:], summary, _as_float32(name, tensor) if md5 else None)


def _as_float32(name: str, tensor: Any) -> Array:
    if isinstance(tensor, Fingerprint):
        raise InputError(f"{name!r} is a fingerprint, and md5=True needs the bytes; record the array itself.")
    if is_key(tensor) or jnp.issubdtype(tensor.dtype, jnp.complexfloating):
        raise InputError(f"{name!r} is {tensor.dtype}, which has no float32 bytes; record it without md5.")
    if not on_device(tensor):
        with np.errstate(over="ignore"):
            return tensor.astype(np.float32)
    if is_spread(tensor):
        raise InputError(f"{name!r} is split over processes, and md5=True needs all its bytes; replicate it.")
    return start_transfer(name, jnp.array(tensor, np.float32, copy=True))


def _live_parts(tensor: _Tensor, indices: list[int]) -> np.ndarray:
    """The float32 values of each record, in row-major order."""
    count = math.prod(tensor.summary.shape[:-1])
    parts = np.ascontiguousarray(tensor.float32).reshape(count, *tensor.record_shape)
    return parts if len(indices) == count else parts[indices]


def _md5(x: np.ndarray) -> str:
    return hashlib.md5(np.ravel(x).data, usedforsecurity=False).hexdigest()


@functools.lru_cache(maxsize=4096)
def _describe(
    stage: str | None, name: str, dtype: str, shape: tuple[int, ...], has_request: bool
) -> _Description:
    staged = {} if stage is None else {"stage": stage}
    return _Description(
        fields=to_json({**staged, "tensor": name, "dtype": dtype, "shape": shape})[1:-1],
        stage="" if stage is None else to_json(stage),
        tensor=to_json(name),
        shape=shape,
        exposure=exposure_of(name, dtype, shape, has_request=has_request),
        may_be_point_mass=role(name) != "logits" and not is_integer(dtype) and math.prod(shape) > 1,
    )
