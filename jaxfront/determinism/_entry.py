"""One call of `Recorder.record`: checked and summarised at once, and turned into lines later."""

import dataclasses
import numbers
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfront._errors import InputError
from jaxfront.determinism._digest import hex_digest
from jaxfront.determinism._fingerprint import Fingerprint, summarise
from jaxfront.determinism._format import Line, figure
from jaxfront.determinism._hash import Array, on_device
from jaxfront.determinism._leaves import as_array, leaf_name


class _Tensor(NamedTuple):
    name: str
    dtype: str
    record_shape: tuple[int, ...]
    summary: Array


@dataclasses.dataclass(frozen=True)
class Entry:
    """Owns all its arrays, so the caller may change, donate or delete what it passed."""

    step: int
    stage: str | None
    tensors: list[_Tensor]
    requests: Array | None
    positions: Array | None

    def is_ready(self) -> bool:
        """Whether `lines` would return without waiting for a device."""
        arrays: list[Array] = [self.requests, self.positions, *(tensor.summary for tensor in self.tensors)]
        return all(array.is_ready() for array in arrays if on_device(array))

    def lines(self) -> list[Line]:
        """The records, tensor by tensor."""
        lines = []
        opening = {"step": self.step} if self.stage is None else {"step": self.step, "stage": self.stage}
        for tensor in self.tensors:
            summary = np.asarray(tensor.summary)
            common = {**opening, "tensor": tensor.name, "dtype": tensor.dtype, "shape": tensor.record_shape}
            row_length = tensor.record_shape[-1] if tensor.record_shape else 1
            for index, owner in self._slots() if summary.ndim > 1 else [((), {})]:
                lines.append({**common, **owner, **_unpack(summary[index], row_length)})
        return lines

    def _slots(self) -> Iterator[tuple[tuple[int, ...], Line]]:
        """The index, request and position of each slot that is neither idle nor padding."""
        positions = None if self.positions is None else np.asarray(self.positions)
        for slot, request in enumerate(np.asarray(self.requests).tolist()):
            if request is None:
                continue
            if positions is None:
                yield (slot,), {"request": request}
                continue
            for index, position in np.ndenumerate(positions[slot]):
                if position >= 0:
                    yield (slot, *index), {"request": request, "position": int(position)}


def capture(step: int, tree: Any, requests: Any, positions: Any, stage: str | None) -> Entry:
    """Checks the arguments of `Recorder.record` and starts the work on them, without waiting for it."""
    if not isinstance(stage, str | None):
        raise InputError(f"stage is {stage!r}; give text such as 'prefill' or 'decode', or None.")
    slots: tuple[int, ...] = ()
    if requests is not None:
        requests = _copy_requests(requests)
        slots = requests.shape
    if positions is not None:
        positions = _copy_positions(positions, slots)
        slots = positions.shape
    leaves = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, Fingerprint))
    tensors = [_capture_tensor(leaf_name(path), leaf, slots) for path, leaf in leaves]
    return Entry(step, stage, tensors, requests, positions)


def _capture_tensor(name: str, leaf: Any, slots: tuple[int, ...]) -> _Tensor:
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
    return _Tensor(name, str(tensor.dtype), shape[keep:], _start_transfer(name, summarise(tensor, keep)))


def _start_transfer(name: str, array: Array) -> Array:
    if isinstance(array, jax.core.Tracer):
        raise InputError(
            f"{name!r} cannot be recorded inside jit, grad or vmap; return its fingerprint from the function "
            "and record that."
        )
    if on_device(array):
        array.copy_to_host_async()
    return array


def _copy_requests(requests: Any) -> Array:
    if on_device(requests) and requests.ndim == 1 and jnp.issubdtype(requests.dtype, jnp.integer):
        return _start_transfer("requests", requests.copy())
    ids = np.array(requests, dtype=object)
    if ids.ndim != 1 or not all(isinstance(i, str | numbers.Integral | None) for i in ids):
        raise InputError(
            f"requests is {' '.join(repr(requests).split()):.60}; give one id for each slot of the batch: "
            "text, an integer, or None for an idle slot."
        )
    return np.array([int(i) if isinstance(i, numbers.Integral) else i for i in ids], dtype=object)


def _copy_positions(positions: Any, slots: tuple[int, ...]) -> Array:
    if not slots:
        raise InputError("positions were given without requests; say whose they are with requests=.")
    array = _start_transfer("positions", positions.copy()) if on_device(positions) else np.array(positions)
    if array.shape[:1] != slots or (array.size and not jnp.issubdtype(array.dtype, jnp.integer)):
        raise InputError(
            f"positions has shape {array.shape} and type {array.dtype}; give integers of shape "
            f"({slots[0]},) or ({slots[0]}, tokens), negative for padding."
        )
    return array


def _unpack(summary: np.ndarray, row_length: int) -> Line:
    words = summary.tolist()
    total, peak = summary[2:4].view(np.float32).tolist()
    argmax = words[4] * row_length + words[5]
    return {"digest": hex_digest(words), "sum": figure(total), "max": figure(peak), "argmax": argmax}
