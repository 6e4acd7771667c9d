"""Continuous batching: which tokens go through the decoder together.

A request takes a free slot of the cache as soon as there is one. While any prompt has tokens left to feed,
a pass is a prefill; otherwise it decodes one token for every slot. The schedule depends on tokens alone,
never on time, so that a run repeats even where its bits depend on the batch.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._jobs.generate.model._decoder import Decoder
from jaxfront._jobs.generate.model._sampling import Sampling, next_tokens, penalised

_LEAST_WIDTH, _CACHE_BLOCK = 16, 128
# Reading the weights takes most of a pass of this many rows, so fewer would not repay their compilation.
_FEW_ROWS = 8


class Request(NamedTuple):
    """`seed` is two 32-bit words, and `max_tokens` is at least 1."""

    id: str | int
    prompt: list[int]
    seed: tuple[int, int]
    max_tokens: int


class Span(NamedTuple):
    """Consecutive tokens of one request, the first of them at position `start`."""

    request: Request
    start: int
    tokens: list[int]


class Rows(NamedTuple):
    """Whose the rows of an array are. An idle row has the request None, and padding a negative position."""

    requests: list[str | int | None]
    positions: np.ndarray


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pass:
    """What one pass through the decoder did.

    Attributes:
        fed: Its input.
        layers: `[pieces * width, hidden]` for the last layer or for each, which `pieces` describes.
        logits: `[rows, vocab_size]`, which `ends` describes; None if the pass ended no prompt.
        tokens: The token chosen from each row of the logits.
        finished: The requests that ended, each with all its new tokens, a stop token included.
        shapes: All that decides which compiled programs it needed.
    """

    stage: str
    fed: list[Span]
    pieces: Rows
    layers: list[jax.Array]
    ends: Rows
    logits: jax.Array | None
    tokens: np.ndarray
    finished: list[tuple[Request, list[int]]]
    shapes: tuple[int, ...]


@dataclasses.dataclass
class _Sequence:
    """A request in its slot. The cache holds the first `cached` of its `tokens`."""

    request: Request
    tokens: list[int]
    cached: int = 0


def _bucket(count: int) -> int:
    """The least of 1, 2, 3, 4, 6, 8, 12, ... that holds `count`: few shapes, and under a third of padding."""
    power = _power_of_two(count)
    return power * 3 // 4 if count <= power * 3 // 4 else power


def _cache_length(tokens: int) -> int:
    return _CACHE_BLOCK * _bucket(math.ceil(tokens / _CACHE_BLOCK))


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Batcher:
    decoder: Decoder
    sampling: Sampling
    batch_size: int
    prefill_chunk: int
    every_layer: bool = False
    has_ended: Callable[[Request, list[int]], bool] = lambda request, new_tokens: False

    def run(self, requests: Sequence[Request]) -> Iterator[Pass]:
        """Serves `requests` in order, from an empty cache."""
        waiting = collections.deque(requests)
        slots: list[_Sequence | None] = [None] * min(self.batch_size, len(requests))
        longest = max(len(request.prompt) for request in requests[: len(slots)])
        self.decoder.clear(len(slots), _cache_length(longest))
        while waiting or any(slots):
            for slot, sequence in enumerate(slots):
                if sequence is None and waiting:
                    request = waiting.popleft()
                    slots[slot] = _Sequence(request, list(request.prompt))
            slots = self._fit_cache(slots)
            is_prefill = any(each and each.cached < len(each.request.prompt) for each in slots)
            yield self._prefill(slots) if is_prefill else self._decode(slots)

    def _fit_cache(self, slots: list[_Sequence | None]) -> list[_Sequence | None]:
        """A pass reads the whole cache, so it grows only when it must, and shrinks when half is unused."""
        kept = list(range(len(slots)))
        count = max(_FEW_ROWS, _power_of_two(sum(sequence is not None for sequence in slots)))
        if 2 * count <= len(slots):
            kept = sorted(kept, key=lambda slot: slots[slot] is None)[:count]
        length = _cache_length(max(len(sequence.tokens) for sequence in slots if sequence))
        if len(kept) < len(slots) or not length <= self.decoder.length < 2 * length:
            self.decoder.resize(kept, length)
        return [slots[slot] for slot in kept]

    def _prefill(self, slots: list[_Sequence | None]) -> Pass:
        """Packs prompts in pieces. Each reads its slot's whole cache, so long caches get wide pieces."""
        width = min(self.prefill_chunk, max(_LEAST_WIDTH, _power_of_two(self.decoder.length) // 8))
        most = self.prefill_chunk // width
        pieces = [
            (slot, range(start, min(start + width, len(sequence.request.prompt))))
            for slot, sequence in enumerate(slots)
            if sequence
            for start in range(sequence.cached, len(sequence.request.prompt), width)[:most]
        ][:most]
        pieces += [(0, range(0))] * (min(_bucket(len(pieces)), most) - len(pieces))
        return self._run_pass("prefill", slots, pieces, width)

    def _decode(self, slots: list[_Sequence | None]) -> Pass:
        spans = [range(each.cached, each.cached + 1) if each else range(0) for each in slots]
        return self._run_pass("decode", slots, list(enumerate(spans)), 1)

    def _run_pass(
        self, stage: str, slots: list[_Sequence | None], pieces: list[tuple[int, range]], width: int
    ) -> Pass:
        """`pieces` are slots and the positions to feed them. Frees the slots whose requests end."""
        tokens, positions = (
            np.zeros((len(pieces), width), np.int32),
            np.full((len(pieces), width), -1, np.int32),
        )
        owners: list[str | int | None] = [None] * len(pieces)
        fed: dict[int, Span] = {}
        last_rows: dict[int, int] = {}
        for piece, (slot, span) in enumerate(pieces):
            if span and (sequence := slots[slot]):
                given = sequence.tokens[span.start : span.stop]
                tokens[piece, : len(span)], positions[piece, : len(span)] = given, span
                owners[piece], sequence.cached = sequence.request.id, span.stop
                fed.setdefault(slot, Span(sequence.request, span.start, [])).tokens.extend(given)
                if span.stop == len(sequence.tokens):
                    last_rows[slot] = piece * width + len(span) - 1
        is_slot_by_slot = stage == "decode" or len(pieces) == len(slots) == 1
        piece_slots = None if is_slot_by_slot else np.array([slot for slot, _ in pieces], np.int32)
        layers = self.decoder.feed(tokens, positions, piece_slots, every_layer=self.every_layer)

        logits, ending = None, list(slots)
        if stage == "decode":
            logits = self.decoder.logits(layers[-1])
        else:
            ending = [slots[slot] for slot in last_rows]
            if ending:
                padding = min(len(slots), max(_FEW_ROWS, _power_of_two(len(ending)))) - len(ending)
                logits = self.decoder.logits(
                    layers[-1], np.array([*last_rows.values(), *[0] * padding], np.int32)
                )
                ending += [None] * padding
        ends = Rows(
            [each.request.id if each else None for each in ending],
            np.array([each.cached - 1 if each else -1 for each in ending], np.int32),
        )
        chosen = np.zeros(0, np.int32) if logits is None else self._choose(logits, ending, ends.positions)
        return Pass(
            stage=stage,
            fed=list(fed.values()),
            pieces=Rows(owners, positions),
            layers=jax.block_until_ready(layers),
            ends=ends,
            logits=logits,
            tokens=chosen,
            finished=self._retire(slots, last_rows),
            shapes=(*positions.shape, len(slots), self.decoder.length, len(ending)),
        )

    def _choose(self, logits: jax.Array, ending: list[_Sequence | None], positions: np.ndarray) -> np.ndarray:
        seeds = np.array([each.request.seed if each else (0, 0) for each in ending], np.uint32)
        if (penalty := self.sampling.repetition_penalty) != 1:
            seen = np.zeros(logits.shape, bool)
            for row, sequence in enumerate(ending):
                seen[row, sequence.tokens if sequence else []] = True
            logits = penalised(penalty, self.decoder.ops, logits, seen)
        chosen = np.asarray(next_tokens(self.sampling, self.decoder.ops, logits, seeds, positions))
        for sequence, token in zip(ending, chosen.tolist(), strict=True):
            if sequence is None:
                continue
            if token < 0:
                raise InputError(
                    f"The logits of request {sequence.request.id!r} at position {sequence.cached - 1} are "
                    "not finite. Check the model's weights."
                )
            sequence.tokens.append(token)
        return chosen

    def _retire(
        self, slots: list[_Sequence | None], served: Iterable[int]
    ) -> list[tuple[Request, list[int]]]:
        """`served` are the slots that have just got a token."""
        finished = []
        for slot in served:
            if sequence := slots[slot]:
                request, new = sequence.request, sequence.tokens[len(sequence.request.prompt) :]
                if len(new) == request.max_tokens or self.has_ended(request, new):
                    finished.append((request, new))
                    slots[slot] = None
        return finished
