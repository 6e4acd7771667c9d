"""Whose each slot of a batch is: the request, its token positions and its stage."""

import numbers
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._mesh import is_spread
from jaxfront.determinism._hash._hash import Array, on_device


class Slots:
    """Checks and copies the `requests`, `positions` and `stage` of a call, without waiting for a device.

    Attributes:
        shape: that of the positions, or else of the requests; `()` if there are neither.
        stage: that of the whole call; None if each slot has its own.
        stages: one for each slot.
        arrays: all that must be ready before `live` is called.
    """

    def __init__(self, requests: Any, positions: Any, stage: Any) -> None:
        self.shape: tuple[int, ...] = ()
        self.requests = self.positions = None
        self.arrays: list[Array] = []
        if requests is not None:
            self.requests = _copy_requests(requests)
            self.shape = self.requests.shape
            self.arrays.append(self.requests)
        if stage is None or isinstance(stage, str):
            self.stage, self.stages = stage, [stage] * sum(self.shape)
        else:
            self.stage, self.stages = None, _copy_stages(stage, self.shape)
        if positions is not None:
            self.positions = _copy_positions(positions, self.shape)
            self.shape = self.positions.shape
            self.arrays.append(self.positions)

    def live(self, *arrays: Array) -> Iterator[tuple[int, str | int, str | None, int | None]]:
        """The flat index, request, stage and position of each slot that is neither idle nor padding.

        Slots whose part of `arrays` lies in another process are left to that one.
        """
        is_live = np.ones(self.shape, bool)
        for array in (*self.arrays, *arrays):
            if is_spread(array):
                is_live &= _held(array, self.shape)
        positions = None
        if self.positions is not None:
            places = to_host(self.positions)
            is_live &= places >= 0
            positions = places.ravel().tolist()
        requests, width = to_host(self.requests).tolist(), is_live[:1].size
        for index in np.flatnonzero(is_live).tolist():
            slot = index // width
            if requests[slot] is not None:
                yield index, requests[slot], self.stages[slot], positions[index] if positions else None


def start_transfer(name: str, array: Array) -> Array:
    """Returns `array`, which is on its way to the host."""
    if isinstance(array, jax.core.Tracer):
        raise InputError(
            f"{name!r} cannot be recorded inside jit, grad or vmap; return its fingerprint from the function "
            "and record that."
        )
    if on_device(array) and not is_spread(array):
        array.copy_to_host_async()
    return array


def copy_integers(name: str, value: Any) -> Array:
    """A copy of `value` that is on the host or on its way there."""
    if on_device(value):
        array = start_transfer(name, value.copy())
    else:
        try:
            array = np.array(value)
        except ValueError as error:
            raise InputError(f"{name} has rows of different lengths; pad them to one.") from error
    if array.size and not jnp.issubdtype(array.dtype, jnp.integer):
        raise InputError(f"{name} has shape {array.shape} and type {array.dtype}; give integers.")
    return array


def are_ready(arrays: list[Array]) -> bool:
    """Whether reading `arrays` would not wait for a device."""
    return all(array.is_ready() for array in arrays if on_device(array))


def to_host(array: Array) -> np.ndarray:
    """`array` in NumPy, with zeros for the parts that only other processes hold."""
    if not is_spread(array):
        return np.asarray(array)
    whole = np.zeros(array.shape, array.dtype)
    for shard in array.addressable_shards:
        whole[shard.index] = shard.data
    return whole


def _held(array: Array, slots: tuple[int, ...]) -> np.ndarray:
    held = np.zeros(slots, bool)
    for shard in array.addressable_shards:
        held[shard.index[: len(slots)]] = True
    return held


def _copy_requests(requests: Any) -> Array:
    if on_device(requests) and requests.ndim == 1 and jnp.issubdtype(requests.dtype, jnp.integer):
        return start_transfer("requests", requests.copy())
    ids = np.array(requests, dtype=object)
    if ids.ndim == 1 and set(map(type, ids)) <= {str, int, type(None)}:
        return ids
    if ids.ndim != 1 or not all(
        isinstance(i, str | numbers.Integral | None) and type(i) is not bool for i in ids
    ):
        raise InputError(
            f"requests is {_shown(requests)}; give one id for each slot of the batch: "
            "text, an integer, or None for an idle slot."
        )
    return np.array([int(i) if isinstance(i, numbers.Integral) else i for i in ids], dtype=object)


def _copy_stages(stage: Any, slots: tuple[int, ...]) -> list[str | None]:
    stages = np.array(stage, dtype=object)
    if not slots or stages.shape != slots or not all(isinstance(s, str | None) for s in stages):
        raise InputError(
            f"stage is {_shown(stage)}; give text such as 'prefill' or 'decode', a list with one for each "
            "of the requests, or None."
        )
    return list(stages)


def _copy_positions(positions: Any, slots: tuple[int, ...]) -> Array:
    if not slots:
        raise InputError("positions were given without requests; say whose they are with requests=.")
    array = copy_integers("positions", positions)
    if array.shape[:1] != slots:
        raise InputError(
            f"positions has shape {array.shape} and type {array.dtype}; give integers of shape "
            f"({slots[0]},) or ({slots[0]}, tokens), negative for padding."
        )
    return array


def _shown(value: Any) -> str:
    return f"{' '.join(repr(value).split()):.60}"
