"""Splits interactions into training and held-out pairs, and draws each step's example from them."""

import dataclasses
import enum
from typing import Generic, NamedTuple, Self, TypeVar

import jax
import numpy as np

from jaxfront._core._memory import require_memory
from jaxfront._jobs.train.input._interactions import Interactions

Array = TypeVar("Array", np.ndarray, jax.Array)

_SPLIT_ROW_NBYTES = 8 + 8 + 2  # The two codes, both in one word, and whether that is a repeat.


class _Stream(enum.IntEnum):
    SPLIT, ORDER, NEGATIVES = 1, 2, 3


def _generator(seed: int, stream: _Stream, index: int = 0) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64([seed, stream, index]))


@dataclasses.dataclass(frozen=True)
class Pairs:
    """The distinct pairs, numbered in order of user and then item. Every user and item has one to train on.

    They take four bytes each, since the table needs the memory: no pair's user is stored.

    Attributes:
        starts: The number of each user's first pair, and then that of all pairs.
        items: int32, each pair's item.
        held_out: The sorted numbers of the pairs that are not trained on.
        item_counts: Each item's number of training pairs.
    """

    starts: np.ndarray
    items: np.ndarray
    held_out: np.ndarray
    item_counts: np.ndarray

    @classmethod
    def split(cls, data: Interactions, *, most_held_out: int, seed: int) -> Self:
        """Repeats are merged first, or a held-out pair could also be trained on."""
        require_memory(
            _SPLIT_ROW_NBYTES * len(data.users), f"Sorting {len(data.users):,} interactions", "give fewer"
        )
        # Each pair as one word, built in place to spare memory
        codes = data.users.astype(np.int64)
        codes <<= 32
        codes |= data.items
        codes.sort()
        codes = codes[np.append(True, codes[1:] != codes[:-1])]
        starts = np.searchsorted(codes, np.arange(len(data.user_names) + 1) << 32)
        starts = starts.astype(np.int32 if len(codes) < 2**31 else np.int64)
        items = codes.astype(np.int32)
        del codes
        drawn = _generator(seed, _Stream.SPLIT).choice(
            len(items), min(len(items) // 10, most_held_out), replace=False
        )
        whole = cls(starts, items, drawn[:0], np.bincount(items))
        # A pair whose user or item would never be trained on could not be scored, so it goes back.
        can_score = np.ones(len(drawn), bool)
        for ids, counts in ((whole.users_of(drawn), np.diff(starts)), (items[drawn], whole.item_counts)):
            can_score &= counts[ids] > np.bincount(ids)[ids]
        held_out = np.sort(drawn[can_score])
        item_counts = whole.item_counts - np.bincount(items[held_out], minlength=len(whole.item_counts))
        return cls(starts, items, held_out, item_counts)

    @property
    def user_total(self) -> int:
        return len(self.starts) - 1

    @property
    def item_total(self) -> int:
        return len(self.item_counts)

    @property
    def train_total(self) -> int:
        return len(self.items) - len(self.held_out)

    def users_of(self, numbers: np.ndarray) -> np.ndarray:
        numbers = numbers.astype(self.starts.dtype)  # NumPy would otherwise convert all of `starts`.
        return (np.searchsorted(self.starts, numbers, "right") - 1).astype(np.int32)

    def counts_of(self, users: np.ndarray) -> np.ndarray:
        """How many pairs each of `users` has, held out or not."""
        return self.starts[users + 1] - self.starts[users]

    def of_users(self, users: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For every pair of one of `users`, the position of that user, and the item."""
        counts = self.counts_of(users)
        positions = np.repeat(np.arange(len(users)), counts)
        firsts = self.starts[users + 1] - np.cumsum(counts)
        return positions, self.items[firsts[positions] + np.arange(len(positions))]

    def log_frequencies(self, items: np.ndarray) -> np.ndarray:
        return np.log(self.item_counts[items] / self.train_total).astype(np.float32)


class Example(NamedTuple, Generic[Array]):
    """One step's data, on the host or inside the jitted step.

    Attributes:
        users: One for each pair.
        items: Each pair's true item, and then the negatives that all share.
        log_frequencies: Of `items`, among the training pairs.
        log_expected_draws: How often each negative is drawn on average.
    """

    users: Array
    items: Array
    log_frequencies: Array
    log_expected_draws: Array


class Sampler:
    """A step's example depends on the seed and the step's number alone, so that number is the data cursor.

    It draws the steps below `steps`, and keeps only as much of a pass's order as those still need.
    """

    def __init__(self, pairs: Pairs, *, steps: int, batch_size: int, negatives: int, seed: int) -> None:
        self._pairs, self._batch_size, self._negatives, self._seed = pairs, batch_size, negatives, seed
        self._stop = steps * batch_size
        self._trained_before = pairs.held_out - np.arange(len(pairs.held_out))  # Before each held-out pair
        self._shuffle(0)  # Now, while the table is still empty.

    def _shuffle(self, epoch: int) -> None:
        """`_order` holds the pairs from position `_start` on, in the run of all passes."""
        pairs = self._pairs
        self._start = epoch * pairs.train_total
        self._order = np.empty(0)  # Frees the last pass's before the next is made.
        numbers = np.delete(np.arange(len(pairs.items), dtype=pairs.starts.dtype), pairs.held_out)
        _generator(self._seed, _Stream.ORDER, epoch).shuffle(numbers)
        self._order = numbers[: self._stop - self._start].copy()

    def _batch(self, step: int) -> np.ndarray:
        """The next pairs of a run of shuffled passes over the training pairs."""
        parts = []
        position, stop = step * self._batch_size, (step + 1) * self._batch_size
        assert stop <= self._stop
        while position < stop:
            if not 0 <= position - self._start < len(self._order):
                self._shuffle(position // self._pairs.train_total)
            if 2 * (position - self._start) > len(self._order):  # The table grows as this shrinks.
                self._order = self._order[position - self._start :].copy()
                self._start = position
            parts.append(self._order[position - self._start : stop - self._start])
            position += len(parts[-1])
        return np.concatenate(parts)

    def __call__(self, step: int) -> Example[np.ndarray]:
        """Half the negatives are drawn by popularity, and half uniformly so that rare items get some too."""
        pairs = self._pairs
        random = _generator(self._seed, _Stream.NEGATIVES, step)
        popular = self._negatives // 2
        uniform = self._negatives - popular
        ranks = random.integers(pairs.train_total, size=popular)  # Among the training pairs
        negatives = np.concatenate(
            [
                pairs.items[ranks + np.searchsorted(self._trained_before, ranks, "right")],
                random.integers(pairs.item_total, size=uniform, dtype=np.int32),
            ]
        )
        draws = popular * pairs.item_counts[negatives] / pairs.train_total + uniform / pairs.item_total
        batch = self._batch(step)
        items = np.concatenate([pairs.items[batch], negatives])
        return Example(
            pairs.users_of(batch), items, pairs.log_frequencies(items), np.log(draws).astype(np.float32)
        )
