"""Whose each slot of a batch is: the request, its token positions and its stage."""

import numbers
from collections.abc import Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jaxfront._core._errors import InputError
from jaxfront.determinism._log._format import RequestId
from jaxfront.determinism._log._transfer import copy_integers, held_here, start_transfer, to_host
from jaxfront.determinism._types import Array

Requests: TypeAlias = Sequence[RequestId | None] | Array
Stages: TypeAlias = str | Sequence[str | None]
# A flat index among the slots, with its request, stage and position.
Slot: TypeAlias = tuple[int, RequestId | None, str | None, int | None]


class Slots:
    """Checks and copies the `requests`, `positions` and `stage` of a call, without waiting for a device.

    Attributes:
        shape: that of the positions, or else of the requests; `()` if there are neither.
        stage: that of the whole call; None if each slot has its own.
        stages: one for each slot.
        arrays: all that must be ready before `live` is called.
    """

    def __init__(
        self, requests: Requests | None, positions: npt.ArrayLike | None, stage: Stages | None
    ) -> None:
        self.requests = None if requests is None else _copy_requests(requests)
        self.shape: tuple[int, ...] = () if self.requests is None else self.requests.shape
        self.stage: str | None = None
        if stage is None or isinstance(stage, str):
            self.stage = stage
            self.stages = [stage] * sum(self.shape)
        else:
            self.stages = _copy_stages(stage, self.shape)
        self.positions = None if positions is None else _copy_positions(positions, self.shape)
        if self.positions is not None:
            self.shape = self.positions.shape
        self.arrays = [array for array in (self.requests, self.positions) if array is not None]

    def live(self, values: Array) -> list[Slot]:
        """The slots that are neither idle nor padding, and whose part of `values` this process holds."""
        assert self.requests is not None
        is_live = np.ones(self.shape, bool)
        for array in (*self.arrays, values):
            is_live &= held_here(array, self.shape)
        positions = None
        if self.positions is not None:
            on_host = to_host(self.positions)
            is_live &= on_host >= 0
            positions = on_host.ravel().tolist()
        requests = to_host(self.requests).tolist()
        slots_per_request = is_live[:1].size
        slots = []
        for index in np.flatnonzero(is_live).tolist():
            row = index // slots_per_request
            if requests[row] is not None:
                slots.append(
                    (index, requests[row], self.stages[row], positions[index] if positions else None)
                )
        return slots


def _copy_requests(requests: Requests) -> Array:
    if isinstance(requests, jax.Array) and requests.ndim == 1 and jnp.issubdtype(requests.dtype, jnp.integer):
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


def _copy_stages(stage: Sequence[str | None], slots: tuple[int, ...]) -> list[str | None]:
    stages = np.array(stage, dtype=object)
    if not slots or stages.shape != slots or not all(isinstance(s, str | None) for s in stages):
        raise InputError(
            f"stage is {_shown(stage)}; give text such as 'prefill' or 'decode', a list with one for each "
            "of the requests, or None."
        )
    return list(stages)


def _copy_positions(positions: npt.ArrayLike, slots: tuple[int, ...]) -> Array:
    if not slots:
        raise InputError("positions were given without requests; say whose they are with requests=.")
    array = copy_integers("positions", positions)
    if array.shape[:1] != slots:
        raise InputError(
            f"positions has shape {array.shape} and type {array.dtype}; give integers of shape "
            f"({slots[0]},) or ({slots[0]}, tokens), negative for padding."
        )
    return array


def _shown(value: object) -> str:
    return f"{' '.join(repr(value).split()):.60}"
