"""Splits interactions into training and held-out pairs, and draws each step's example from them."""

import dataclasses
import enum
from typing import Any, NamedTuple, Self

import numpy as np

from jaxfront.io._interactions import Interactions


class _Stream(enum.IntEnum):
    SPLIT, ORDER, NEGATIVES = 1, 2, 3


def _generator(seed: int, stream: _Stream, index: int = 0) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64([seed, stream, index]))


@dataclasses.dataclass(frozen=True)
class Pairs:
    """The distinct pairs, sorted by user and then item. Every user and item has a pair to train on.

    Attributes:
        users: int32, each pair's user.
        items: int32, each pair's item.
        train: The numbers of the training pairs.
        held_out: The numbers of the others.
        item_counts: Each item's number of training pairs.
    """

    users: np.ndarray
    items: np.ndarray
    train: np.ndarray
    held_out: np.ndarray
    item_counts: np.ndarray

    @classmethod
    def split(cls, data: Interactions, *, most_held_out: int, seed: int) -> Self:
        """Repeats are merged first, or a held-out pair could also be trained on."""
        codes = np.unique(data.users.astype(np.int64) << 32 | data.items)
        users, items = (codes >> 32).astype(np.int32), codes.astype(np.int32)
        del codes
        drawn = _generator(seed, _Stream.SPLIT).choice(
            len(users), min(len(users) // 10, most_held_out), replace=False
        )
        is_train = np.ones(len(users), bool)
        is_train[drawn] = False
        # A pair whose user or item would never be trained on could not be scored, so it goes back.
        can_score = np.ones(len(drawn), bool)
        for ids, names in ((users, data.user_names), (items, data.item_names)):
            can_score &= np.bincount(ids[is_train], minlength=len(names))[ids[drawn]] > 0
        is_train[drawn[~can_score]] = True
        return cls(
            users, items, np.flatnonzero(is_train), np.sort(drawn[can_score]), np.bincount(items[is_train])
        )

    def log_frequencies(self, items: np.ndarray) -> np.ndarray:
        return np.log(self.item_counts[items] / len(self.train)).astype(np.float32)


class Example(NamedTuple):
    """One step's data. `items` holds each user's true item, and then the negatives that all share."""

    users: np.ndarray
    items: np.ndarray
    log_frequencies: Any
    log_expected_draws: Any


class Sampler:
    """A step's example depends on the seed and the step's number alone, so that number is the data cursor."""

    def __init__(self, pairs: Pairs, *, batch_size: int, negatives: int, seed: int) -> None:
        self._pairs, self._batch_size, self._negatives, self._seed = pairs, batch_size, negatives, seed
        self._epoch, self._order = -1, pairs.train

    def _batch(self, step: int) -> np.ndarray:
        """The next pairs of an endless run of shuffled passes over the training pairs."""
        parts, position, stop = [], step * self._batch_size, (step + 1) * self._batch_size
        while position < stop:
            epoch, offset = divmod(position, len(self._order))
            if epoch != self._epoch:
                self._epoch = epoch
                self._order = _generator(self._seed, _Stream.ORDER, epoch).permutation(self._pairs.train)
            parts.append(self._order[offset : offset + stop - position])
            position += len(parts[-1])
        return np.concatenate(parts)

    def __call__(self, step: int) -> Example:
        """Half the negatives are drawn by popularity, and half uniformly so that rare items get some too."""
        pairs, random = self._pairs, _generator(self._seed, _Stream.NEGATIVES, step)
        popular = self._negatives // 2
        uniform = self._negatives - popular
        negatives = np.concatenate(
            [
                pairs.items[pairs.train[random.integers(len(pairs.train), size=popular)]],
                random.integers(len(pairs.item_counts), size=uniform, dtype=np.int32),
            ]
        )
        draws = popular * pairs.item_counts[negatives] / len(pairs.train) + uniform / len(pairs.item_counts)
        batch = self._batch(step)
        items = np.concatenate([pairs.items[batch], negatives])
        return Example(
            pairs.users[batch], items, pairs.log_frequencies(items), np.log(draws).astype(np.float32)
        )
