"""The collectives of a partitioned program: what each moves, and among which devices."""

import itertools
import math
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxfront.cost._plan.hlo._graph import Computation, Instruction, integers, jax_type_name, nbytes
from jaxfront.cost._plan.hlo._values import Values

_OPS = {
    "all-reduce": "all_reduce",
    "all-gather": "all_gather",
    "reduce-scatter": "reduce_scatter",
    "all-to-all": "all_to_all",
    "ragged-all-to-all": "all_to_all",
    "collective-broadcast": "broadcast",
    "collective-permute": "send_recv",
}
_BETWEEN_SUM_AND_SLICE = ("reshape", "transpose", "convert")


class Layout(NamedTuple):
    """Devices are numbered along the mesh with its last axis fastest, and fill the nodes in that order."""

    mesh: Mapping[str, int]
    devices_per_node: int

    @property
    def devices(self) -> int:
        return math.prod(self.mesh.values())


class Transfer(NamedTuple):
    """`nbytes` is the full buffer. `devices_per_node` is how many of one group share a node."""

    op: str
    nbytes: int
    dtype: str
    devices: int
    devices_per_node: int
    axes: tuple[str, ...]
    name: str


def transfers(computation: Computation, values: Values, layout: Layout) -> dict[Instruction, Transfer]:
    """The collectives of one computation that involve two devices or more, without those of its bodies."""
    found = {}
    for one in computation.instructions:
        op = _OPS.get(one.opcode.removesuffix("-start"))
        if op is None:
            continue
        if op == "send_recv":
            groups = _rings(one.integers("source_target_pairs"))
        else:
            groups = replica_groups(one.attribute("replica_groups") or "{}", layout.devices)
        size = groups.shape[1]
        if size == 1:
            continue
        if op == "all_reduce" and _is_scattered(one, groups, computation, values):
            op = "reduce_scatter"
        payload = one.operands[:1] if one.opcode == "ragged-all-to-all" else one.operands
        total = sum(nbytes(operand.shape) for operand in payload) * (size if op == "all_gather" else 1)
        dtype = jax_type_name(max(payload, key=lambda operand: nbytes(operand.shape)).array.dtype)
        found[one] = Transfer(op, total, dtype, size, *_placement(groups, layout), one.name)
    return found


def replica_groups(text: str, devices: int) -> np.ndarray:
    """One row of device numbers for each group, from any of XLA's three syntaxes.

    These are all the same: `{{0,2},{1,3}}`, `[2,2]<=[2,2]T(1,0)` and `mesh['x'=2,'y'=2] {'x'}`.
    """
    if text == "{}":
        return np.arange(devices)[None]
    if text.startswith("{{"):
        return np.array([integers(group) for group in text.split("},")])
    if iota := re.fullmatch(r"(\[[\d,]+\])<=(.*)", text):
        return _device_order(iota[2]).reshape(integers(iota[1]))
    if mesh := re.fullmatch(r"mesh\[(.*?)\](?:, device_ids=\((.*)\))? \{(.*)\}", text):
        return _mesh_groups(*mesh.groups())
    raise ValueError(f"Cannot read replica_groups={text[:200]}")


def _rings(pairs: list[int]) -> np.ndarray:
    """A row for each ring or chain of a permutation's (source, target) pairs. Shorter ones repeat members."""
    following = dict(zip(pairs[::2], pairs[1::2], strict=True))
    rings = []
    for first in (*(following.keys() - following.values()), *following):  # Chains from their heads.
        ring = [first]
        while ring[-1] in following:
            ring.append(following.pop(ring[-1]))
        if len(members := list(dict.fromkeys(ring))) > 1:
            rings.append(members)
    size = max(map(len, rings), default=1)
    return np.array([np.resize(ring, size) for ring in rings]).reshape(-1, size)


def _device_order(text: str) -> np.ndarray:
    """From a list, or from a count that is folded to a shape and perhaps transposed."""
    if not text.startswith("["):
        return np.array(integers(text))
    dims, _, permutation = map(integers, text.partition("T"))
    return np.arange(math.prod(dims)).reshape(dims).transpose(permutation or range(len(dims))).ravel()


def _mesh_groups(axes: str, order: str | None, chosen: str) -> np.ndarray:
    """A group runs along the chosen axes. `'x':(2)4` is the part of size 4 after a major part of size 2."""
    sizes = {name: int(size) for name, size in re.findall(r"'([^']*)'=(\d+)", axes)}
    # Each axis, and each part of one, is the span between two divisors of the number of devices.
    starts = dict(zip(sizes, itertools.accumulate(sizes.values(), int.__mul__, initial=1), strict=False))
    spans = []
    for name, major, size in re.findall(r"'([^']*)'(?::\((\d+)\)(\d+))?", chosen):
        start = starts[name] * int(major or 1)
        spans.append((start, start * int(size or sizes[name])))
    total = math.prod(sizes.values())
    cuts = sorted({1, total, *itertools.chain(*spans)})
    inside = [i for start, stop in spans for i in range(cuts.index(start), cuts.index(stop))]
    dims = [stop // start for start, stop in itertools.pairwise(cuts)]
    grid = (_device_order(order) if order else np.arange(total)).reshape(dims)
    grid = grid.transpose([i for i in range(len(dims)) if i not in inside] + inside)
    return grid.reshape(-1, math.prod(dims[i] for i in inside))


def _placement(groups: np.ndarray, layout: Layout) -> tuple[int, tuple[str, ...]]:
    """The members to a node in the group that spans most nodes, and the mesh axes that groups run along."""
    nodes = np.sort(groups // layout.devices_per_node, axis=1)
    spanned = 1 + int(np.max(np.sum(np.diff(nodes, axis=1) != 0, axis=1)))
    coordinates = np.unravel_index(groups, tuple(layout.mesh.values()))
    axes = (axis for axis, at in zip(layout.mesh, coordinates, strict=True) if np.any(at != at[:, :1]))
    return -(-groups.shape[1] // spanned), tuple(axes)


def _is_scattered(total: Instruction, groups: np.ndarray, computation: Computation, values: Values) -> bool:
    """Whether each member of a group keeps a different one of the sum's equal parts, and nothing else.

    The partitioner writes a reduce-scatter so, and the compilers for accelerators put it together again.
    Equal sizes are no proof: the slice may run along another axis of the same length.
    """
    one = total
    while one is total or one.opcode in _BETWEEN_SUM_AND_SLICE:
        if len(computation.users[one]) != 1:
            return False
        (one,) = computation.users[one]
    if one.opcode != "dynamic-slice" or one.array.size * groups.shape[1] != total.array.size:
        return False
    offsets = [value for operand in one.operands[1:] if isinstance(value := values[operand], np.ndarray)]
    if len(offsets) != len(one.array.dims):
        return False
    starts = np.ravel_multi_index(offsets, one.operands[0].array.dims, mode="clip")
    return len(starts) > 1 and bool(np.all(np.diff(np.sort(starts[groups], axis=1), axis=1)))
