"""Calls of `Recorder.record`: checked and started at once, and turned into lines later.

The caller may then change, donate or delete what it passed. An entry's `is_ready` says whether `lines` would
return without waiting for a device. `lines` also returns how many of them are records.
"""

import hashlib
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._mesh import is_spread
from jaxfront._core._types import PyTree
from jaxfront.determinism._hash._fingerprint import Fingerprint
from jaxfront.determinism._hash._leaves import as_array, is_key, leaf_name
from jaxfront.determinism._hash._summary import Summary, read_words, summarise
from jaxfront.determinism._log._encoding import record_fields, template_of
from jaxfront.determinism._log._format import statistic, to_json
from jaxfront.determinism._log._redaction import Protection, Redactor, protection_of
from jaxfront.determinism._log._slots import Slot, Slots
from jaxfront.determinism._log._transfer import are_ready, start_transfer, to_host
from jaxfront.determinism._types import Array


class _Tensor(NamedTuple):
    name: str
    dtype: str
    record_shape: tuple[int, ...]
    words: Array  # As `summarise` gives them.
    float32: Array | None  # The whole tensor, if its MD5 is wanted.


class TensorEntry:
    """A pytree of arrays and fingerprints. Its lines go tensor by tensor."""

    def __init__(self, step: int, tree: PyTree, slots: Slots, *, md5: bool) -> None:
        leaves = jax.tree.leaves_with_path(
            tree, is_leaf=lambda node: isinstance(node, (Fingerprint, Summary))
        )
        self._tensors = [_capture(leaf_name(path), leaf, slots.shape, md5) for path, leaf in leaves]
        self._slots = slots
        self.step = step
        self.max_records = len(leaves) * math.prod(slots.shape)

    def is_ready(self) -> bool:
        return are_ready([*self._slots.arrays, *(tensor.words for tensor in self._tensors)])

    def lines(self, redactor: Redactor | None) -> tuple[bytes, int]:
        lines = []
        records = 0
        for tensor in self._tensors:
            is_whole = tensor.words.ndim == 1
            slots = [(0, None, self._slots.stage, None)] if is_whole else self._slots.live(tensor.words)
            lines += self._tensor_lines(tensor, slots, redactor, has_request=not is_whole)
            records += len(slots)
        return "".join(lines).encode(), records

    def _tensor_lines(
        self, tensor: _Tensor, slots: Sequence[Slot], redactor: Redactor | None, *, has_request: bool
    ) -> list[str]:
        name, dtype, shape, _, float32 = tensor
        words = to_host(tensor.words).tobytes()
        records = [
            record_fields(
                self.step,
                template_of(stage, name, dtype, shape, has_request),
                read_words(words, index, shape),
                redactor,
                request,
                position,
            )
            for index, request, stage, position in slots
        ]
        # An MD5 would give away what the digest is redacted for.
        protection = protection_of(name, dtype, shape, has_request=has_request)
        if float32 is None or not slots or (redactor and protection is not Protection.OPEN):
            return [f"{{{record}}}\n" for record in records]
        parts = np.ascontiguousarray(float32).reshape(math.prod(tensor.words.shape[:-1]), *shape)
        if len(slots) < len(parts):
            parts = parts[[index for index, *_ in slots]]
        lines = [f'{{{record},"md5":"{_md5(part)}"}}\n' for record, part in zip(records, parts, strict=True)]
        batch = parts if has_request else np.atleast_1d(parts[0])
        return [*lines, _md5_line(self.step, name, batch, redactor)]


class SummaryEntry:
    """Consecutive calls that record a `Summary` of the same tensors. All work is left for `lines`."""

    def __init__(self, step: int, summary: Summary, stage: str | None) -> None:
        if isinstance(summary.words, jax.core.Tracer) or summary.words.ndim != 2:
            raise InputError(
                "A summary cannot be recorded inside jit, grad or vmap, nor stacked; return it from the "
                "function and record one for each step."
            )
        self.step = step
        self.max_records = len(summary.tensors)
        self._signature = summary.tensors, stage, type(summary.words), summary.words.ndim
        self._steps = [step]
        self._words = [summary.words]

    def extend(self, step: int, summary: Summary, stage: object) -> bool:
        """Takes another call, if it is like the first."""
        words = summary.words
        if (summary.tensors, stage, type(words), words.ndim) != self._signature:
            return False
        self._steps.append(step)
        self._words.append(words)
        return True

    def is_ready(self) -> bool:
        return are_ready(self._words)

    def lines(self, redactor: Redactor | None) -> tuple[bytes, int]:
        tensors, stage, _, _ = self._signature
        templates = [template_of(stage, *tensor, False) for tensor in tensors]
        words = np.array([np.asarray(words) for words in self._words]).tobytes()
        lines = [
            f"{{{record_fields(step, template, read_words(words, index, template.shape), redactor)}}}\n"
            for index, (step, template) in enumerate(itertools.product(self._steps, templates))
        ]
        return "".join(lines).encode(), len(lines)


def _capture(name: str, leaf: object, slots_shape: tuple[int, ...], md5: bool) -> _Tensor:
    if isinstance(leaf, Summary):
        raise InputError(
            f"{name!r} is a summary, which is recorded alone and without requests or md5; give it a call of "
            "its own, or record fingerprints or arrays."
        )
    tensor = leaf if isinstance(leaf, Fingerprint) else as_array(leaf, name)
    shape = tensor.shape
    keep = len(slots_shape) if shape else 0
    if shape[:keep] != slots_shape[:keep]:
        raise InputError(
            f"{name!r} has shape {shape}, which does not start with {slots_shape}, the shape of its "
            "requests and positions; record it in a call of its own."
        )
    if isinstance(tensor, Fingerprint) and keep > tensor.sum.ndim:
        raise InputError(
            f"A row of the fingerprint {name!r} spans several requests or positions; record the array itself."
        )
    words = start_transfer(name, summarise(tensor, keep))
    return _Tensor(
        name, str(tensor.dtype), shape[keep:], words, _copy_as_float32(name, tensor) if md5 else None
    )


def _copy_as_float32(name: str, tensor: Array | Fingerprint) -> Array:
    if isinstance(tensor, Fingerprint):
        raise InputError(f"{name!r} is a fingerprint, and md5=True needs the bytes; record the array itself.")
    if is_key(tensor) or jnp.issubdtype(tensor.dtype, jnp.complexfloating):
        raise InputError(f"{name!r} is {tensor.dtype}, which has no float32 bytes; record it without md5.")
    if not isinstance(tensor, jax.Array):
        with np.errstate(over="ignore"):
            return tensor.astype(np.float32)
    if is_spread(tensor):
        raise InputError(f"{name!r} is split over processes, and md5=True needs all its bytes; replicate it.")
    return start_transfer(name, jnp.array(tensor, np.float32, copy=True))


def _md5_line(step: int, name: str, batch: np.ndarray, redactor: Redactor | None) -> str:
    """What FastDeploy logs of a batch: its MD5 and sum, and the maximum of its first row alone."""
    first_row = batch[0] if batch.size else np.float32(-np.inf)
    md5 = _md5(batch)
    line = {"kind": "md5", "step": step, "tensor": name, "md5": md5, "batch": len(batch)}
    with np.errstate(over="ignore", invalid="ignore"):
        line["sum"] = statistic(float(batch.sum()))
        line["max"] = statistic(float(first_row.max()))
    argmax = int(first_row.argmax())
    if redactor is None:
        line["argmax"] = argmax
    else:
        line["argmax"] = f"{redactor.key.mask(md5, argmax):016x}"
        line["key"] = redactor.key.id
    return to_json(line) + "\n"


def _md5(x: np.ndarray) -> str:
    return hashlib.md5(np.ravel(x).data, usedforsecurity=False).hexdigest()
