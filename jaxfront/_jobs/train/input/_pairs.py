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
    SPLIT = 1
    ORDER = 2
    NEGATIVES = 3


def _generator(seed: int, stream: _Stream, index: int = 0) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64([seed, stream, index]))


@dataclasses.dataclass(frozen=True)
class Pairs:
    """The distinct pairs, numbered in order of user and then item. Every user and item has one to train on.

    They are compressed sparse rows, at four bytes a pair, since the table needs the memory.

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
        starts, items = _distinct_pairs(data)
        unsplit = cls(starts, items, np.zeros(0, np.int64), np.bincount(items))
        held_out = _draw_held_out(unsplit, min(len(items) // 10, most_held_out), seed)
        item_counts = unsplit.item_counts - np.bincount(items[held_out], minlength=unsplit.item_total)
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
        """The user of each of the pairs with these `numbers`."""
        numbers = numbers.astype(self.starts.dtype)  # NumPy would otherwise convert all of `starts`.
        return (np.searchsorted(self.starts, numbers, "right") - 1).astype(np.int32)

    def counts_of(self, users: np.ndarray) -> np.ndarray:
        """How many pairs each of `users` has, held out or not."""
        return self.starts[users + 1] - self.starts[users]

    def of_users(self, users: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """All pairs of `users`, as their user's position in `users` and their item."""
        counts = self.counts_of(users)
        positions = np.repeat(np.arange(len(users)), counts)
        firsts = self.starts[users + 1] - np.cumsum(counts)
        return positions, self.items[firsts[positions] + np.arange(len(positions))]

    def log_frequencies(self, items: np.ndarray) -> np.ndarray:
        return np.log(self.item_counts[items] / self.train_total).astype(np.float32)


def _distinct_pairs(data: Interactions) -> tuple[np.ndarray, np.ndarray]:
    """The `starts` and `items` of `Pairs`."""
    rows = len(data.users)
    require_memory(_SPLIT_ROW_NBYTES * rows, f"Sorting {rows:,} interactions", "give fewer")
    # Each pair as one word, built in place to spare memory
    codes = data.users.astype(np.int64)
    codes <<= 32
    codes |= data.items
    codes.sort()
    codes = codes[np.append(True, codes[1:] != codes[:-1])]
    starts = np.searchsorted(codes, np.arange(len(data.user_names) + 1) << 32)
    starts = starts.astype(np.int32 if len(codes) < 2**31 else np.int64)
    return starts, codes.astype(np.int32)  # The low half is the item.


def _draw_held_out(pairs: Pairs, count: int, seed: int) -> np.ndarray:
    """Of `count` random pairs, those whose user and item are still trained on, and so can be scored."""
    drawn = _generator(seed, _Stream.SPLIT).choice(len(pairs.items), count, replace=False)
    users = pairs.users_of(drawn)
    items = pairs.items[drawn]
    trains_user = pairs.counts_of(users) > np.bincount(users)[users]
    trains_item = pairs.item_counts[items] > np.bincount(items)[items]
    return np.sort(drawn[trains_user & trains_item])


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


class _Epochs:
    """The numbers of the training pairs, in one shuffled pass after another, up to position `stop`.

    It holds only what is still to come of the current pass, since the table grows as that shrinks.
    """

    def __init__(self, pairs: Pairs, seed: int, stop: int) -> None:
        self._pairs = pairs
        self._seed = seed
        self._stop = stop
        self._shuffle(0)  # Now, while the table is still empty.

    def _shuffle(self, epoch: int) -> None:
        """`_order` holds the pairs from position `_start` on."""
        pairs = self._pairs
        self._start = epoch * pairs.train_total
        self._order = np.empty(0)  # Frees the last pass's before the next is made.
        numbers = np.delete(np.arange(len(pairs.items), dtype=pairs.starts.dtype), pairs.held_out)
        _generator(self._seed, _Stream.ORDER, epoch).shuffle(numbers)
        self._order = numbers[: self._stop - self._start].copy()

    def take(self, position: int, count: int) -> np.ndarray:
        """Any position may be asked for, but going back may shuffle its pass again."""
        stop = position + count
        assert stop <= self._stop
        parts = []
        while position < stop:
            if not 0 <= position - self._start < len(self._order):
                self._shuffle(position // self._pairs.train_total)
            if 2 * (position - self._start) > len(self._order):  # Frees the half that is used up.
                self._order = self._order[position - self._start :].copy()
                self._start = position
            parts.append(self._order[position - self._start : stop - self._start])
            position += len(parts[-1])
        return np.concatenate(parts)


class Sampler:
    """Draws the example of any step below `steps`.

    An example depends on the seed and the step's number alone, so that number is the data cursor. Half its
    negatives are drawn by popularity, and half uniformly so that rare items get some too.
    """

    def __init__(self, pairs: Pairs, *, steps: int, batch_size: int, negatives: int, seed: int) -> None:
        self._pairs = pairs
        self._batch_size = batch_size
        self._seed = seed
        self._popular = negatives // 2
        self._uniform = negatives - self._popular
        self._trained_before = pairs.held_out - np.arange(len(pairs.held_out))  # Before each held-out pair
        self._epochs = _Epochs(pairs, seed, steps * batch_size)

    def __call__(self, step: int) -> Example[np.ndarray]:
        pairs = self._pairs
        negatives = self._negatives(step)
        by_popularity = self._popular * pairs.item_counts[negatives] / pairs.train_total
        expected_draws = by_popularity + self._uniform / pairs.item_total
        batch = self._epochs.take(step * self._batch_size, self._batch_size)
        items = np.concatenate([pairs.items[batch], negatives])
        return Example(
            users=pairs.users_of(batch),
            items=items,
            log_frequencies=pairs.log_frequencies(items),
            log_expected_draws=np.log(expected_draws).astype(np.float32),
        )

    def _negatives(self, step: int) -> np.ndarray:
        """The item of a random training pair is an item drawn by popularity."""
        pairs = self._pairs
        random = _generator(self._seed, _Stream.NEGATIVES, step)
        ranks = random.integers(pairs.train_total, size=self._popular)  # Among the training pairs
        numbers = ranks + np.searchsorted(self._trained_before, ranks, "right")  # Skips the held-out ones.
        uniform = random.integers(pairs.item_total, size=self._uniform, dtype=np.int32)
        return np.concatenate([pairs.items[numbers], uniform])
