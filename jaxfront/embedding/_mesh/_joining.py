"""Joins several processes' queries along their first axis, in the mesh's order."""

import functools
import math
from collections.abc import Sequence

import jax
import numpy as np

from jaxfront.embedding._batch._bags import Bags
from jaxfront.embedding._batch._query import Query
from jaxfront.embedding._mesh._placement import Placement
from jaxfront.embedding._types import Array
from jaxfront.pallas.cache._layout import KEY_WORDS


def first_axis(shape: tuple[int, ...]) -> int:
    """Its length. A scalar counts as one."""
    return shape[0] if shape else 1


def whole_query(query: Query, placement: Placement) -> Query:
    """The query of all processes together, which each of them is sent. It is a collective."""
    names = sorted(query.bags)
    bag_arrays = [array for name in names for array in query.bags[name] if array is not None]
    firsts = np.array([first_axis(shape) for shape in query.shapes.values()], np.int64)
    by_process = placement.shards.processes.gather(query.keys, firsts, *bag_arrays)
    queries = []
    for keys, their_firsts, *their_arrays in placement.in_mesh_order(by_process):
        shapes = {
            name: (first, *shape[1:])
            for (name, shape), first in zip(query.shapes.items(), their_firsts.tolist(), strict=True)
        }
        theirs = iter(their_arrays)
        bags = {
            name: Bags(*(None if own is None else next(theirs) for own in query.bags[name])) for name in names
        }
        queries.append(Query(keys, shapes, bags, query.is_bare))
    return _concatenated(queries)


def global_bags(query: Query, placement: Placement, firsts: Sequence[Sequence[int]]) -> dict[str, Bags]:
    """The bags of all processes as global arrays, where each process has the ids for its own shards.

    `firsts` has, for each process, the first axes of its `Query.ragged`.
    """
    processes = placement.shards.processes
    turn = placement.in_mesh_order(range(processes.count)).index(processes.index)
    bags = dict(query.bags)
    lengths = {}
    for number, (name, shape) in enumerate(query.ragged.items()):
        rows = [theirs[number] for theirs in placement.in_mesh_order(firsts)]
        width = math.prod(shape[1:])
        bags[name] = _renumbered(bags[name], sum(rows[:turn]) * width, sum(rows) * width)._replace(
            lengths=None
        )
        lengths[name] = np.zeros((sum(rows), *shape[1:]), np.int32)  # Pooling reads only their shape.
    bags = jax.tree.map(functools.partial(placement.placed, is_whole=False), bags)
    for name, array in lengths.items():
        bags[name] = bags[name]._replace(lengths=placement.placed(array, is_whole=True))
    return bags


def _concatenated(queries: Sequence[Query]) -> Query:
    def join(*arrays: Array) -> np.ndarray:
        return np.concatenate([np.atleast_1d(array) for array in arrays])

    by_query = [query.parts(query.keys) for query in queries]
    keys = [np.empty((0, KEY_WORDS), np.uint32)]
    shapes = {}
    for name, shape in queries[0].shapes.items():
        keys += [parts[name].reshape(-1, KEY_WORDS) for parts in by_query]
        shapes[name] = (sum(first_axis(query.shapes[name]) for query in queries), *shape[1:])
    bags = {}
    for name in queries[0].bags:
        each = [query.bags[name] for query in queries]
        starts = np.cumsum([0, *(0 if part.lengths is None else part.lengths.size for part in each)]).tolist()
        each = [_renumbered(part, start, starts[-1]) for part, start in zip(each, starts, strict=False)]
        bags[name] = jax.tree.map(join, *each)
    return Query(np.concatenate(keys), shapes, bags, queries[0].is_bare)


def _renumbered(bags: Bags, first: int, total: int) -> Bags:
    """Ragged bags whose numbers start at `first`, among `total`."""
    if bags.lengths is None or bags.numbers is None:
        return bags
    return bags._replace(numbers=np.where(bags.numbers < bags.lengths.size, bags.numbers + first, total))
