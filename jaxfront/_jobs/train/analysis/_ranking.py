"""Held-out AUC and recall: each pair's item is ranked against every item that its user never touched."""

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
_OUTCOMES = 5  # The rows that `_count_rivals` gives
_BLOCK_PAIRS, _BLOCK_ITEMS = 512, 4096


class Quality(NamedTuple):
    """Means over the held-out pairs. A tie counts as its expectation under a random order."""

    auc: float
    recall: float


class _Items(NamedTuple):
    """What the model and the popularity baseline score some items by."""

    rows: jax.Array
    log_frequencies: jax.Array
    counts: jax.Array


def _quality(above: np.ndarray, tied: np.ndarray, rivals: np.ndarray) -> Quality:
    return Quality(
        auc=float(np.mean(1 - (above + tied / 2) / rivals)),
        recall=float(np.mean(np.clip((_TOP - above) / (tied + 1), 0, 1))),
    )


@functools.partial(jax.jit, static_argnums=0)
def _count_rivals(
    model: Recommender, variables: PyTree, users: jax.Array, true: _Items, others: _Items, is_rival: jax.Array
) -> jax.Array:
    """How many of a block's items score above and as each pair's own, for the model and for popularity,
    and how many scores are not finite."""
    bound = model.bind(variables)
    queries = bound.tower(users)
    own = bound.paired(queries, true.rows, true.log_frequencies)
    scores = bound.scores(queries, others.rows, others.log_frequencies)
    contests = [(scores, own[:, None]), (others.counts[None], true.counts[:, None])]
    outcomes = [outcome for theirs, ours in contests for outcome in (theirs > ours, theirs == ours)]
    # A NaN is above nothing, so it would pass for a perfect ranking.
    outcomes.append(~jnp.isfinite(scores + own[:, None]))
    ones = [(outcome & is_rival).astype(jnp.int32) for outcome in outcomes]
    # One reduction of all five never stores them, and is several times faster on a CPU. But at odd widths XLA
    # then rounds some scores otherwise, so that stored runs would not verify; and those are quick anyway.
    if is_rival.shape[1] < _BLOCK_ITEMS:
        return jnp.stack([each.sum(1, dtype=jnp.int32) for each in ones])
    zeros = [np.int32(0)] * len(ones)
    return jnp.stack(jax.lax.reduce(ones, zeros, lambda a, b: list(map(jnp.add, a, b)), [1]))


class _Touched:
    """The items that some users touched, in the order of the items."""

    def __init__(self, pairs: Pairs, users: np.ndarray) -> None:
        distinct, self._rows = np.unique(users, return_inverse=True)
        positions, items = pairs.of_users(distinct)
        order = np.argsort(items)
        self._positions, self._items = positions[order].astype(np.int32), items[order]

    def rivals(self, start: int, stop: int, width: int) -> np.ndarray:
        """Whether each user never touched each item from `start` on. None from `stop` on is a rival."""
        is_rival = np.ones((self._rows.max() + 1, width), bool)
        is_rival[:, stop - start :] = False
        within = slice(*np.searchsorted(self._items, np.array([start, stop], self._items.dtype)))
        is_rival[self._positions[within], self._items[within] - start] = False
        return is_rival[self._rows]


def evaluate(
    table: embedding.Table, model: Recommender, variables: PyTree, pairs: Pairs, launch: Launch = ALONE
) -> tuple[Quality, Quality] | None:
    """Returns the model's quality and the popularity baseline's, or None if no pair can be ranked.

    The items stream past in blocks, so neither they nor the scores are ever whole on the device. Each device
    ranks its own share of the pairs.
    """
    rivals = pairs.item_total - pairs.counts_of(pairs.users_of(pairs.held_out))
    held_out, rivals = pairs.held_out[rivals > 0], rivals[rivals > 0]
    if not len(held_out):
        return None

    processes = launch.processes
    at_once = _BLOCK_PAIRS * (launch.devices or 1)
    padded = np.pad(held_out, (0, -len(held_out) % at_once), "edge")
    own = padded.reshape(processes.count, -1, at_once // processes.count)[processes.index]
    counts = _count_all_rivals(table, model, variables, pairs, own, launch)
    everyone = np.hstack([block for (theirs,) in processes.gather(counts) for block in theirs])
    above, tied, popular_above, popular_tied, not_finite = everyone[:, : len(held_out)]
    if not_finite.any():
        raise Diverged("some scores are not finite")
    return _quality(above, tied, rivals), _quality(popular_above, popular_tied, rivals)


class _Block(NamedTuple):
    """Some held-out pairs, on the devices."""

    touched: _Touched
    users: jax.Array
    true: _Items


def _count_all_rivals(
    table: embedding.Table,
    model: Recommender,
    variables: PyTree,
    pairs: Pairs,
    numbers: np.ndarray,
    launch: Launch,
) -> np.ndarray:
    """Collective: `_count_rivals` over all items, for each block of pairs, which is a row of `numbers`."""
    split = whole = None
    if launch.mesh is not None:
        split = NamedSharding(launch.mesh.local_mesh, PartitionSpec(AXIS))
        whole = NamedSharding(launch.mesh.local_mesh, PartitionSpec())
    variables = jax.device_put(jax.device_get(variables), whole)

    def described(items: np.ndarray, sharding: NamedSharding | None) -> _Items:
        rows = table.read({"item": items})["item"]
        counts = pairs.item_counts[items].astype(np.int32)
        return _Items(*jax.device_put((rows, pairs.log_frequencies(items), counts), sharding))

    blocks = []
    for users, items in zip(pairs.users_of(numbers), pairs.items[numbers], strict=True):
        user_rows = jax.device_put(table.read({"user": users})["user"], split)
        blocks.append(_Block(_Touched(pairs, users), user_rows, described(items, split)))
    item_total = pairs.item_total
    width = min(_BLOCK_ITEMS, item_total)
    counts = np.zeros((len(blocks), _OUTCOMES, numbers.shape[1]), np.int64)
    with progress("evaluate", total=item_total, unit="item") as bar:
        for start in range(0, item_total, width):
            stop = min(start + width, item_total)
            others = described(np.minimum(start + np.arange(width), stop - 1), whole)
            for total, block in zip(counts, blocks, strict=True):
                is_rival = jax.device_put(block.touched.rivals(start, stop, width), split)
                total += np.asarray(
                    _count_rivals(model, variables, block.users, block.true, others, is_rival)
                )
            bar.update(stop - start)
    return counts
