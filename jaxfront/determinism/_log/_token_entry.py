"""A call of `Recorder.record_batch`: what a forward pass was fed."""

import itertools

import jax
import numpy as np
import numpy.typing as npt

from jaxfront._core._errors import InputError
from jaxfront._core._types import Json
from jaxfront.determinism._hash._mixing import absorb, position_keys
from jaxfront.determinism._log._format import encode, to_json
from jaxfront.determinism._log._redaction import Redactor, keyed_range
from jaxfront.determinism._log._slots import Slot, Slots
from jaxfront.determinism._log._transfer import are_ready, copy_integers, to_host

_STAGES = ("prefill", "decode")


class TokenEntry:
    """As the entries of `record`, for one batch line, which is not a record."""

    def __init__(self, step: int, tokens: npt.ArrayLike, slots: Slots) -> None:
        if slots.requests is None or slots.positions is None:
            raise InputError("record_batch needs requests= and positions=, to say whose each token is.")
        self._tokens = copy_integers("tokens", tokens)
        if self._tokens.shape != slots.shape:
            raise InputError(
                f"tokens has shape {self._tokens.shape} and positions {slots.shape}; give each token its "
                "position, negative for padding."
            )
        for slot, stage in enumerate(slots.stages):
            if stage not in _STAGES and (
                isinstance(slots.requests, jax.Array) or slots.requests[slot] is not None
            ):
                raise InputError(f"The stage of slot {slot} is {stage!r}; give 'prefill' or 'decode'.")
        self._slots = slots
        self._positions = slots.positions
        self.step = step
        self.max_records = slots.shape[0]

    def is_ready(self) -> bool:
        return are_ready([*self._slots.arrays, self._tokens])

    def lines(self, redactor: Redactor | None) -> tuple[bytes, int]:
        inputs = self._inputs(redactor)
        counts = {
            stage: len({fed["request"] for fed in inputs if fed["stage"] == stage}) for stage in _STAGES
        }
        return encode({"kind": "batch", "step": self.step, **counts, "inputs": inputs}), 0

    def _inputs(self, redactor: Redactor | None) -> list[dict[str, Json]]:
        slots = self._slots.live(self._tokens)
        if not slots:
            return []
        inputs, starts = _ranges(slots)
        indices = [slot[0] for slot in slots]
        tokens = to_host(self._tokens).ravel()[indices]
        all_ids = tokens.tolist()
        ids_by_range = [all_ids[start:stop] for start, stop in itertools.pairwise([*starts, len(slots)])]
        if redactor:
            for fed, ids in zip(inputs, ids_by_range, strict=True):
                fed["digest"] = keyed_range(redactor.key, to_json(fed["request"]), fed["start"], ids)
                fed["key"] = redactor.key.id
            return inputs
        digests = _clear_digests(tokens, to_host(self._positions).ravel()[indices], starts)
        for fed, ids, digest in zip(inputs, ids_by_range, digests, strict=True):
            fed["digest"] = digest
            fed["tokens"] = ids
        return inputs


def _ranges(slots: list[Slot]) -> tuple[list[dict[str, Json]], list[int]]:
    """Each run of consecutive positions of a request, and the index of its first slot."""
    ranges: list[dict[str, Json]] = []
    starts = []
    continuation = None
    for index, (_, request, stage, position) in enumerate(slots):
        assert position is not None
        if (request, stage, position) != continuation:
            starts.append(index)
            ranges.append({"request": request, "stage": stage, "start": position})
        ranges[-1]["stop"] = position + 1
        continuation = request, stage, position + 1
    return ranges, starts


def _clear_digests(tokens: np.ndarray, positions: np.ndarray, starts: list[int]) -> list[str]:
    """The sums are left unsealed, so that those of adjacent ranges add up to that of their union."""
    terms = absorb(position_keys(positions.astype(np.uint32), 0), [tokens.astype(np.uint32)])
    sums = np.add.reduceat(np.stack(terms, -1), starts, dtype=np.uint32).tolist()
    return [f"{first:08x}{second:08x}" for first, second in sums]
