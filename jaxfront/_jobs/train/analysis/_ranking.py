"""Held-out AUC and recall. A pair's item is ranked against its negatives: all that its user never touched.

Both need only two counts for each pair: how many negatives score above its item, and how many tie with it.
So the items stream past in blocks, and neither they nor the scores are ever whole on the device. Each device
ranks its own share of the pairs.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxfront import embedding
from jaxfront._core._types import PyTree
from jaxfront._jobs.train._model import Recommender
from jaxfront._jobs.train._step import Diverged
from jaxfront._jobs.train.input._pairs import Pairs
from jaxfront._run._progress import progress
from jaxfront._run.launch._launch import ALONE, AXIS, Launch

_TOP = 20
_BLOCK_PAIRS = 512
_BLOCK_ITEMS = 4096


class Quality(NamedTuple):
    """Means over the held-out pairs. A tie counts as its expectation under a random order."""

    auc: float
    recall: float


class _Items(NamedTuple):
    """What the model and the popularity baseline score some items by."""

    rows: jax.Array
    log_frequencies: jax.Array
    counts: jax.Array


class _Counts(NamedTuple):
    """For each pair, how many of its negatives score so against its item, by the model and by popularity."""

    above: np.ndarray
    tied: np.ndarray
    popularity_above: np.ndarray
    popularity_tied: np.ndarray
    not_finite: np.ndarray


def _quality(above: np.ndarray, tied: np.ndarray, negatives: np.ndarray) -> Quality:
    return Quality(
        auc=float(np.mean(1 - (above + tied / 2) / negatives)),
        recall=float(np.mean(np.clip((_TOP - above) / (tied + 1), 0, 1))),
    )


@functools.partial(jax.jit, static_argnums=0)
def _count_block(
    model: Recommender,
    variables: PyTree,
    users: jax.Array,
    true: _Items,
    others: _Items,
    is_negative: jax.Array,
) -> jax.Array:
    """`_Counts` for a block of pairs and a block of `others`, stacked."""
    bound = model.bind(variables)
    queries = bound.tower(users)
    own = bound.paired(queries, true.rows, true.log_frequencies)[:, None]
    scores = bound.scores(queries, others.rows, others.log_frequencies)
    outcomes = [
        scores > own,
        scores == own,
        others.counts[None] > true.counts[:, None],
        others.counts[None] == true.counts[:, None],
        ~jnp.isfinite(scores + own),  # A NaN is above nothing, so it would pass for a perfect ranking.
    ]
    ones = [(outcome & is_negative).astype(jnp.int32) for outcome in outcomes]
    # One reduction of all five never stores them, and is several times faster on a CPU. But at odd widths XLA
    # then rounds some scores otherwise, so that stored runs would not verify; and those are quick anyway.
    if is_negative.shape[1] < _BLOCK_ITEMS:
        return jnp.stack([each.sum(1, dtype=jnp.int32) for each in ones])
    zeros = [np.int32(0)] * len(ones)
    return jnp.stack(jax.lax.reduce(ones, zeros, lambda a, b: list(map(jnp.add, a, b)), [1]))


class _Touched:
    """The items that some users touched, in the order of the items."""

    def __init__(self, pairs: Pairs, users: np.ndarray) -> None:
        distinct, self._rows = np.unique(users, return_inverse=True)
        positions, items = pairs.of_users(distinct)
        order = np.argsort(items)
        self._positions = positions[order].astype(np.int32)
        self._items = items[order]

    def is_negative(self, start: int, stop: int, width: int) -> np.ndarray:
        """Whether each user never touched each item from `start` on. From `stop` on, it is padding."""
        is_negative = np.ones((self._rows.max() + 1, width), bool)
        is_negative[:, stop - start :] = False
        within = slice(*np.searchsorted(self._items, np.array([start, stop], self._items.dtype)))
        is_negative[self._positions[within], self._items[within] - start] = False
        return is_negative[self._rows]


def evaluate(
    table: embedding.Table, model: Recommender, variables: PyTree, pairs: Pairs, launch: Launch = ALONE
) -> tuple[Quality, Quality] | None:
    """Returns the model's quality and the popularity baseline's, or None if no pair can be ranked."""
    negatives = pairs.item_total - pairs.counts_of(pairs.users_of(pairs.held_out))
    held_out = pairs.held_out[negatives > 0]
    negatives = negatives[negatives > 0]
    if not len(held_out):
        return None

    processes = launch.processes
    block_pairs = _BLOCK_PAIRS * (launch.devices or 1)
    padded = np.pad(held_out, (0, -len(held_out) % block_pairs), "edge")
    own = padded.reshape(processes.count, -1, block_pairs // processes.count)[processes.index]
    own_counts = _count_over_items(table, model, variables, pairs, own, launch)
    all_counts = np.hstack([block for (blocks,) in processes.gather(own_counts) for block in blocks])
    counts = _Counts(*all_counts[:, : len(held_out)])
    if counts.not_finite.any():
        raise Diverged("some scores are not finite")
    return (
        _quality(counts.above, counts.tied, negatives),
        _quality(counts.popularity_above, counts.popularity_tied, negatives),
    )


class _Block(NamedTuple):
    """Some held-out pairs, on the devices."""

    touched: _Touched
    users: jax.Array
    true: _Items


def _count_over_items(
    table: embedding.Table,
    model: Recommender,
    variables: PyTree,
    pairs: Pairs,
    numbers: np.ndarray,
    launch: Launch,
) -> np.ndarray:
    """Collective: `_count_block` over all items, for each block of pairs, which is a row of `numbers`."""
    by_pair = replicated = None
    if launch.mesh is not None:
        by_pair = NamedSharding(launch.mesh.local_mesh, PartitionSpec(AXIS))
        replicated = NamedSharding(launch.mesh.local_mesh, PartitionSpec())
    variables = jax.device_put(jax.device_get(variables), replicated)

    def read_items(items: np.ndarray, sharding: NamedSharding | None) -> _Items:
        rows = table.read({"item": items})["item"]
        counts = pairs.item_counts[items].astype(np.int32)
        return _Items(*jax.device_put((rows, pairs.log_frequencies(items), counts), sharding))

    blocks = []
    for users, items in zip(pairs.users_of(numbers), pairs.items[numbers], strict=True):
        user_rows = jax.device_put(table.read({"user": users})["user"], by_pair)
        blocks.append(_Block(_Touched(pairs, users), user_rows, read_items(items, by_pair)))
    item_total = pairs.item_total
    width = min(_BLOCK_ITEMS, item_total)
    counts = np.zeros((len(blocks), len(_Counts._fields), numbers.shape[1]), np.int64)
    with progress("evaluate", total=item_total, unit="item") as bar:
        for start in range(0, item_total, width):
            stop = min(start + width, item_total)
            others = read_items(np.minimum(start + np.arange(width), stop - 1), replicated)
            for total, block in zip(counts, blocks, strict=True):
                is_negative = jax.device_put(block.touched.is_negative(start, stop, width), by_pair)
                total += np.asarray(
                    _count_block(model, variables, block.users, block.true, others, is_negative)
                )
            bar.update(stop - start)
    return counts
