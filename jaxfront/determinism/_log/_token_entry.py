"""One call of `Recorder.record_batch`: what a forward pass was fed."""

import itertools

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront.determinism._hash._hash import Array, absorb, on_device, position_keys
from jaxfront.determinism._log._format import Line, encode, to_json
from jaxfront.determinism._log._hiding import Hider, keyed_range
from jaxfront.determinism._log._slots import Slots, are_ready, copy_integers, to_host

_STAGES = ("prefill", "decode")


class TokenEntry:
    """Owns its arrays, as an `Entry` does."""

    def __init__(self, step: int, tokens: Array, slots: Slots) -> None:
        if slots.requests is None or slots.positions is None:
            raise InputError("record_batch needs requests= and positions=, to say whose each token is.")
        self._tokens = copy_integers("tokens", tokens)
        if self._tokens.shape != slots.shape:
            raise InputError(
                f"tokens has shape {self._tokens.shape} and positions {slots.shape}; give each token its "
                "position, negative for padding."
            )
        for slot, stage in enumerate(slots.stages):
            if stage not in _STAGES and (on_device(slots.requests) or slots.requests[slot] is not None):
                raise InputError(f"The stage of slot {slot} is {stage!r}; give 'prefill' or 'decode'.")
        self.step, self._slots = step, slots
        self.most_records = slots.shape[0]

    def is_ready(self) -> bool:
        """Whether `lines` would return without waiting for a device."""
        return are_ready([*self._slots.arrays, self._tokens])

    def lines(self, hider: Hider | None) -> tuple[bytes, int]:
        """The batch line, which is not a record."""
        inputs = self._inputs(hider)
        counts = {stage: len({i["request"] for i in inputs if i["stage"] == stage}) for stage in _STAGES}
        return encode({"kind": "batch", "step": self.step, **counts, "inputs": inputs}), 0

    def _inputs(self, hider: Hider | None) -> list[Line]:
        """One for each run of consecutive positions of a request."""
        inputs: list[Line] = []
        indices: list[int] = []
        starts, following = [], None
        for index, request, stage, position in self._slots.live(self._tokens):
            assert position is not None
            if (request, stage, position) != following:
                starts.append(len(indices))
                inputs.append({"request": request, "stage": stage, "start": position})
            inputs[-1]["stop"] = position + 1
            indices.append(index)
            following = request, stage, position + 1
        if not inputs:
            return inputs
        tokens, positions = (to_host(x).ravel()[indices] for x in (self._tokens, self._slots.positions))
        every_id = tokens.tolist()
        ranges = [every_id[start:stop] for start, stop in itertools.pairwise([*starts, len(every_id)])]
        if hider:
            for fed, ids in zip(inputs, ranges, strict=True):
                fed["digest"] = keyed_range(hider.key, to_json(fed["request"]), fed["start"], ids)
                fed["key"] = hider.key.id
            return inputs
        # The sums are left unsealed, so that those of adjacent ranges add up to that of their union.
        terms = absorb(position_keys(positions.astype(np.uint32), 0), [tokens.astype(np.uint32)])
        sums = np.add.reduceat(np.stack(terms, -1), starts, dtype=np.uint32).tolist()
        for fed, ids, (first, second) in zip(inputs, ranges, sums, strict=True):
            fed["digest"] = f"{first:08x}{second:08x}"
            fed["tokens"] = ids
        return inputs
