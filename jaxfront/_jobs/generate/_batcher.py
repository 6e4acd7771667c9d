"""Continuous batching: which tokens go through the decoder together.

A request takes a free slot of the cache as soon as there is one. While any prompt has tokens left to feed,
a pass is a prefill; otherwise it decodes one token for every slot. The schedule depends on tokens alone,
never on time, so that a run repeats even where its bits depend on the batch.

A pass's input is a matrix of tokens. Each row is a piece: some consecutive tokens of one slot. A decode has a
piece of one token for each slot. A prefill cuts the waiting prompts into wider pieces, and only a prompt's
last token gets logits. Sizes are padded to a few values, since each new shape compiles.

The cache is updated in place, grows in steps from 128 tokens, and loses slots when half are idle.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import jax
import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._jobs.generate.model._decoder import Decoder
from jaxfront._jobs.generate.model._sampling import Sampling, next_tokens, penalised

Stage = Literal["prefill", "decode"]

_MIN_PIECE_TOKENS = 16
_CACHE_BLOCK_TOKENS = 128
# Reading the weights takes most of a pass of this many rows, so fewer would not repay their compilation.
_MIN_ROWS = 8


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
        layers: `[pieces * width, hidden]` for the last layer or for each, which `input_rows` describes.
        logits: `[rows, vocab_size]`, which `logit_rows` describes; None if the pass ended no prompt.
        tokens: The token chosen from each row of the logits.
        finished: The requests that ended, each with all its new tokens, a stop token included.
        shapes: All that decides which compiled programs it needed.
    """

    stage: Stage
    fed: list[Span]
    input_rows: Rows
    layers: list[jax.Array]
    logit_rows: Rows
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


_Slots = list[_Sequence | None]


class _Piece(NamedTuple):
    """A row of a pass's input: the positions that it feeds to one slot. Padding has none."""

    slot: int
    positions: range


class _Packed(NamedTuple):
    """A pass's input.

    Attributes:
        tokens: [pieces, width], which `rows` describes.
        fed: The same tokens, by request.
        last_rows: For each slot that now has all its tokens, the last one's row in the flattened output.
    """

    tokens: np.ndarray
    rows: Rows
    fed: list[Span]
    last_rows: dict[int, int]


def _prompt_pieces(slots: _Slots, width: int) -> Iterator[_Piece]:
    """What is not yet cached of the prompts, slot by slot."""
    for slot, sequence in enumerate(slots):
        if sequence:
            length = len(sequence.request.prompt)
            for start in range(sequence.cached, length, width):
                yield _Piece(slot, range(start, min(start + width, length)))


def _pack(slots: _Slots, pieces: list[_Piece], width: int) -> _Packed:
    """Also counts the tokens as cached."""
    tokens = np.zeros((len(pieces), width), np.int32)
    positions = np.full((len(pieces), width), -1, np.int32)
    owners: list[str | int | None] = [None] * len(pieces)
    fed: dict[int, Span] = {}
    last_rows: dict[int, int] = {}
    for row, (slot, span) in enumerate(pieces):
        if span and (sequence := slots[slot]):
            given = sequence.tokens[span.start : span.stop]
            tokens[row, : len(span)] = given
            positions[row, : len(span)] = span
            owners[row] = sequence.request.id
            sequence.cached = span.stop
            fed.setdefault(slot, Span(sequence.request, span.start, [])).tokens.extend(given)
            if span.stop == len(sequence.tokens):
                last_rows[slot] = row * width + len(span) - 1
    return _Packed(tokens, Rows(owners, positions), list(fed.values()), last_rows)


def _padded_size(count: int) -> int:
    """The least of 1, 2, 3, 4, 6, 8, 12, ... that holds `count`: few shapes, and under a third of padding."""
    power = _power_of_two(count)
    return power * 3 // 4 if count <= power * 3 // 4 else power


def _cache_length(tokens: int) -> int:
    return _CACHE_BLOCK_TOKENS * _padded_size(math.ceil(tokens / _CACHE_BLOCK_TOKENS))


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Batcher:
    """Serves requests with a decoder.

    Attributes:
        batch_size: The most slots.
        prefill_chunk: The most tokens in a prefill, with its padding.
        every_layer: Whether a pass keeps each layer's output.
        has_ended: Whether a request's new tokens end it before its `max_tokens`.
    """

    decoder: Decoder
    sampling: Sampling
    batch_size: int
    prefill_chunk: int
    every_layer: bool = False
    has_ended: Callable[[Request, list[int]], bool] = lambda request, new_tokens: False

    def run(self, requests: Sequence[Request]) -> Iterator[Pass]:
        """Serves `requests` in order, from an empty cache."""
        waiting = collections.deque(requests)
        slots: _Slots = [None] * min(self.batch_size, len(requests))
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

    def _fit_cache(self, slots: _Slots) -> _Slots:
        """A pass reads the whole cache, so it grows only when it must, and shrinks when half is unused."""
        kept = list(range(len(slots)))
        count = max(_MIN_ROWS, _power_of_two(sum(sequence is not None for sequence in slots)))
        if 2 * count <= len(slots):
            kept = sorted(kept, key=lambda slot: slots[slot] is None)[:count]
        length = _cache_length(max(len(sequence.tokens) for sequence in slots if sequence))
        if len(kept) < len(slots) or not length <= self.decoder.length < 2 * length:
            self.decoder.resize(kept, length)
        return [slots[slot] for slot in kept]

    def _prefill(self, slots: _Slots) -> Pass:
        """Packs prompts in pieces. Each reads its slot's whole cache, so long caches get wide pieces."""
        width = min(self.prefill_chunk, max(_MIN_PIECE_TOKENS, _power_of_two(self.decoder.length) // 8))
        max_pieces = self.prefill_chunk // width
        pieces = list(itertools.islice(_prompt_pieces(slots, width), max_pieces))
        padding = min(_padded_size(len(pieces)), max_pieces) - len(pieces)
        return self._run_pass("prefill", slots, pieces + [_Piece(0, range(0))] * padding, width)

    def _decode(self, slots: _Slots) -> Pass:
        spans = [range(each.cached, each.cached + 1) if each else range(0) for each in slots]
        return self._run_pass("decode", slots, [_Piece(slot, span) for slot, span in enumerate(spans)], 1)

    def _run_pass(self, stage: Stage, slots: _Slots, pieces: list[_Piece], width: int) -> Pass:
        """Frees the slots whose requests end."""
        packed = _pack(slots, pieces, width)
        is_slot_by_slot = stage == "decode" or len(pieces) == len(slots) == 1
        piece_slots = None if is_slot_by_slot else np.array([piece.slot for piece in pieces], np.int32)
        layers = self.decoder.feed(
            packed.tokens, packed.rows.positions, piece_slots, every_layer=self.every_layer
        )
        logits: jax.Array | None
        if stage == "decode":
            logits = self.decoder.logits(layers[-1])
            sampled = list(slots)
        else:
            logits, sampled = self._prompt_logits(layers[-1], slots, packed.last_rows)
        logit_rows = Rows(
            [each.request.id if each else None for each in sampled],
            np.array([each.cached - 1 if each else -1 for each in sampled], np.int32),
        )
        chosen = (
            np.zeros(0, np.int32) if logits is None else self._choose(logits, sampled, logit_rows.positions)
        )
        return Pass(
            stage=stage,
            fed=packed.fed,
            input_rows=packed.rows,
            layers=jax.block_until_ready(layers),
            logit_rows=logit_rows,
            logits=logits,
            tokens=chosen,
            finished=self._retire(slots, packed.last_rows),
            shapes=(*packed.tokens.shape, len(slots), self.decoder.length, len(sampled)),
        )

    def _prompt_logits(
        self, hidden: jax.Array, slots: _Slots, last_rows: dict[int, int]
    ) -> tuple[jax.Array | None, _Slots]:
        """Those of the prompts that a prefill has ended, and whose each row is. Padding is nobody's."""
        if not last_rows:
            return None, []
        padding = min(len(slots), max(_MIN_ROWS, _power_of_two(len(last_rows)))) - len(last_rows)
        rows = np.array([*last_rows.values(), *[0] * padding], np.int32)
        return self.decoder.logits(hidden, rows), [*(slots[slot] for slot in last_rows), *[None] * padding]

    def _choose(self, logits: jax.Array, sampled: _Slots, positions: np.ndarray) -> np.ndarray:
        """Picks a token for each row of `logits`, and appends it to that row's sequence."""
        seeds = np.array([each.request.seed if each else (0, 0) for each in sampled], np.uint32)
        if (penalty := self.sampling.repetition_penalty) != 1:
            seen = np.zeros(logits.shape, bool)
            for row, sequence in enumerate(sampled):
                seen[row, sequence.tokens if sequence else []] = True
            logits = penalised(penalty, self.decoder.ops, logits, seen)
        chosen = np.asarray(next_tokens(self.sampling, self.decoder.ops, logits, seeds, positions))
        for sequence, token in zip(sampled, chosen.tolist(), strict=True):
            if sequence is None:
                continue
            if token < 0:
                raise InputError(
                    f"The logits of request {sequence.request.id!r} at position {sequence.cached - 1} are "
                    "not finite. Check the model's weights."
                )
            sequence.tokens.append(token)
        return chosen

    def _retire(self, slots: _Slots, served: Iterable[int]) -> list[tuple[Request, list[int]]]:
        """`served` are the slots that have just got a token."""
        finished = []
        for slot in served:
            if sequence := slots[slot]:
                request = sequence.request
                new = sequence.tokens[len(request.prompt) :]
                if len(new) == request.max_tokens or self.has_ended(request, new):
                    finished.append((request, new))
                    slots[slot] = None
        return finished
