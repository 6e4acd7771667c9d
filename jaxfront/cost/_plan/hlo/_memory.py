"""The most memory that one device holds at once, from the lifetimes of the results that reach memory.

The CPU compiler's own figure is too high: it keeps float32 copies of bfloat16 arrays, and the whole of each
sum that an accelerator would scatter.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from jaxfront.cost._plan.hlo._collectives import Transfer
from jaxfront.cost._plan.hlo._graph import Array, Computation, Instruction, Shape, carried_unchanged, nbytes
from jaxfront.cost._plan.hlo._kernels import IN_PLACE, PLUMBING, Fusion, viewed


class Schedulable(NamedTuple):
    """A computation, and what is known of it. `inner` is what each loop and conditional needs inside."""

    computation: Computation
    fusion: Fusion
    transfers: Mapping[Instruction, Transfer]
    inner: Mapping[Instruction, int]


@dataclasses.dataclass(eq=False)
class _Buffer:
    nbytes: int
    first: int
    last: int
    is_argument: bool = False


@dataclasses.dataclass(eq=False)
class _Contents:
    """What a buffer holds for a time. Only one instruction can overwrite it."""

    buffer: _Buffer
    writable: bool = True


_Held: TypeAlias = _Contents | list["_Held"]


def body_nbytes(body: Schedulable, *, is_loop: bool) -> int:
    """What a loop's body or a branch needs beside its arguments and results, which are its caller's."""
    return min(_peak(body, order, None, is_loop) for order in _orders(body.fusion))


def entry_nbytes(entry: Schedulable, donated_nbytes: Sequence[int]) -> int:
    """What a program needs beside its arguments. A result takes over a donated buffer of its size."""
    return min(_peak(entry, order, donated_nbytes, False) for order in _orders(entry.fusion))


def _orders(fusion: Fusion) -> Iterator[list[Instruction]]:
    """Depth first, which suits independent branches, and breadth first, which suits a backward pass.

    In both, what only prepares an argument or a constant, such as gathering weights, waits for its first use.
    """
    waits: set[Instruction] = set()
    depth: dict[Instruction, int] = {}
    for one, reads in fusion.items():
        large = [source for source in reads if source.opcode != "constant" and nbytes(source.shape) > 8]
        if waits.issuperset(reads) and len(large) <= 1 and not one.bodies:
            waits.add(one)
        depth[one] = 0 if one in waits else 1 + max((depth[source] for source in reads), default=0)
    busy = [one for one in fusion if one not in waits]
    for wanted in (busy, sorted(busy, key=depth.__getitem__)):
        order: dict[Instruction, None] = {}
        stack = [*wanted, *fusion][::-1]
        while stack:
            if missing := [source for source in fusion[stack[-1]] if source not in order]:
                stack += missing
            else:
                order[stack.pop()] = None
        yield list(order)


def _peak(
    program: Schedulable, order: list[Instruction], donated_nbytes: Sequence[int] | None, is_loop: bool
) -> int:
    buffers: list[_Buffer] = []
    held: dict[Instruction, _Held] = {}

    def allocate(shape: Shape, step: int, *, parts: int = 1, is_argument: bool = False) -> _Held:
        if not isinstance(shape, Array):
            return [allocate(element, step, is_argument=is_argument) for element in shape]
        buffers.append(_Buffer(nbytes(shape) // parts, step, step, is_argument))
        return _Contents(buffers[-1], writable=is_loop or not is_argument)

    def overwrite(old: _Held, shape: Shape, step: int) -> _Held:
        if isinstance(old, list) or not old.writable:
            return allocate(shape, step)
        old.writable = False
        return _Contents(old.buffer)

    for step, one in enumerate(order):
        if one.opcode not in PLUMBING:
            for buffer in _buffers(held[source] for source in program.fusion[one]):
                buffer.last = step
        first = held.get(viewed(one.operands[0]), []) if one.operands else []
        transfer = program.transfers.get(one)
        if one.opcode == "tuple":
            held[one] = [held[viewed(operand)] for operand in one.operands]
        elif one.opcode in PLUMBING:
            held[one] = (
                first[int(one.literal)] if isinstance(first, list) and one.literal.isdigit() else first
            )
        elif one.opcode == "while" and isinstance(first, list) and isinstance(one.shape, list):
            same = carried_unchanged(one)
            held[one] = [
                old if i in same else overwrite(old, one.shape[i], step) for i, old in enumerate(first)
            ]
        elif one.opcode == "all-reduce" and transfer and transfer.op == "reduce_scatter":
            held[one] = allocate(one.shape, step, parts=transfer.devices)
        elif one.opcode in IN_PLACE or (one.opcode == "all-reduce" and _dies_here(one, program.computation)):
            held[one] = overwrite(first, one.shape, step)
        else:
            held[one] = allocate(one.shape, step, is_argument=one.opcode == "parameter")

    spare = collections.Counter(donated_nbytes)
    for buffer in dict.fromkeys(_buffers([held[viewed(program.computation.root)]])):
        buffer.last = len(order)
        if not buffer.is_argument and (donated_nbytes is None or spare[buffer.nbytes] > 0):
            spare[buffer.nbytes] -= 1
            buffer.is_argument = True
    changes = [0] * (len(order) + 2)
    for buffer in buffers:
        if not buffer.is_argument:
            changes[buffer.first] += buffer.nbytes
            changes[buffer.last + 1] -= buffer.nbytes
    live = itertools.accumulate(changes)
    return max(total + program.inner.get(one, 0) for one, total in zip(order, live, strict=False))


def _dies_here(user: Instruction, computation: Computation) -> bool:
    return len(computation.users[user.operands[0]]) == 1


def _buffers(values: Iterable[_Held]) -> Iterator[_Buffer]:
    for value in values:
        if isinstance(value, list):
            yield from _buffers(value)
        else:
            yield value.buffer
