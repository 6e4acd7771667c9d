"""The most memory that one device holds at once, from the lifetimes of the results that reach memory.

Each result lives until its last use, in the better of a depth-first and a breadth-first order. Loop state and
donated arguments are updated in place. The CPU compiler's own figure is too high: it keeps float32 copies of
bfloat16 arrays, and the whole of each sum that an accelerator would scatter.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from jaxfront.cost._plan.hlo._collectives import Transfer
from jaxfront.cost._plan.hlo._graph import Array, Computation, Instruction, Shape, carried_unchanged, nbytes
from jaxfront.cost._plan.hlo._kernels import ALIASING, IN_PLACE, Fusion, viewed


class Analysed(NamedTuple):
    """A computation, and what is known of it."""

    computation: Computation
    fusion: Fusion
    transfers: Mapping[Instruction, Transfer]
    inner_nbytes: Mapping[Instruction, int]  # What each loop and conditional needs inside.


@dataclasses.dataclass(eq=False)
class _Buffer:
    """It lives from step `first` to step `last`. An argument's memory is counted by the caller."""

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


def body_nbytes(body: Analysed, *, is_loop: bool) -> int:
    """What a loop's body or a branch needs beside its arguments and results, which are its caller's."""
    return min(_Lifetimes(body, order, is_loop=is_loop).peak_nbytes(None) for order in _orders(body.fusion))


def entry_nbytes(entry: Analysed, donated_nbytes: Sequence[int]) -> int:
    """What a program needs beside its arguments. A result takes over a donated buffer of its size."""
    return min(_Lifetimes(entry, order).peak_nbytes(donated_nbytes) for order in _orders(entry.fusion))


def _orders(fusion: Fusion) -> Iterator[list[Instruction]]:
    """Depth first, which suits independent branches, and breadth first, which suits a backward pass.

    In both, what only prepares an argument or a constant, such as gathering weights, waits for its first use.
    """
    lazy: set[Instruction] = set()
    depth: dict[Instruction, int] = {}
    for one, reads in fusion.items():
        large = [source for source in reads if source.opcode != "constant" and nbytes(source.shape) > 8]
        if lazy.issuperset(reads) and len(large) <= 1 and not one.bodies:
            lazy.add(one)
        depth[one] = 0 if one in lazy else 1 + max((depth[source] for source in reads), default=0)
    eager = [one for one in fusion if one not in lazy]
    for wanted in (eager, sorted(eager, key=depth.__getitem__)):
        order: dict[Instruction, None] = {}
        stack = [*wanted, *fusion][::-1]
        while stack:
            if missing := [source for source in fusion[stack[-1]] if source not in order]:
                stack += missing
            else:
                order[stack.pop()] = None
        yield list(order)


class _Lifetimes:
    """The buffers of a computation that runs in one order. Only a loop's body may overwrite its arguments."""

    def __init__(self, program: Analysed, order: list[Instruction], *, is_loop: bool = False) -> None:
        self._program = program
        self._order = order
        self._is_loop = is_loop
        self._buffers: list[_Buffer] = []
        self._held: dict[Instruction, _Held] = {}
        for step, one in enumerate(order):
            if one.opcode not in ALIASING:
                for buffer in _buffers(self._held[source] for source in program.fusion[one]):
                    buffer.last = step
            self._held[one] = self._place(one, step)

    def peak_nbytes(self, donated_nbytes: Sequence[int] | None) -> int:
        """With None, the caller has the memory for all results."""
        spare = collections.Counter(donated_nbytes)
        results = _buffers([self._held[viewed(self._program.computation.root)]])
        for buffer in dict.fromkeys(results):
            buffer.last = len(self._order)
            if not buffer.is_argument and (donated_nbytes is None or spare[buffer.nbytes] > 0):
                spare[buffer.nbytes] -= 1
                buffer.is_argument = True
        changes = [0] * (len(self._order) + 2)
        for buffer in self._buffers:
            if not buffer.is_argument:
                changes[buffer.first] += buffer.nbytes
                changes[buffer.last + 1] -= buffer.nbytes
        live = zip(self._order, itertools.accumulate(changes), strict=False)
        return max(total + self._program.inner_nbytes.get(one, 0) for one, total in live)

    def _place(self, one: Instruction, step: int) -> _Held:
        """Where its result goes: into its first operand's buffers, or into new ones."""
        first = self._held.get(viewed(one.operands[0]), []) if one.operands else []
        if one.opcode == "tuple":
            return [self._held[viewed(operand)] for operand in one.operands]
        if one.opcode in ALIASING:
            return first[int(one.literal)] if isinstance(first, list) and one.literal.isdigit() else first
        if one.opcode == "while" and isinstance(first, list) and isinstance(one.shape, list):
            same = carried_unchanged(one)
            return [
                old if i in same else self._overwrite(old, one.shape[i], step) for i, old in enumerate(first)
            ]
        if one.opcode == "all-reduce":
            transfer = self._program.transfers.get(one)
            if transfer and transfer.op == "reduce_scatter":
                return self._allocate(one.shape, step, parts=transfer.devices)
            if len(self._program.computation.users[one.operands[0]]) == 1:
                return self._overwrite(first, one.shape, step)
        if one.opcode in IN_PLACE:
            return self._overwrite(first, one.shape, step)
        return self._allocate(one.shape, step, is_argument=one.opcode == "parameter")

    def _allocate(self, shape: Shape, step: int, *, parts: int = 1, is_argument: bool = False) -> _Held:
        if not isinstance(shape, Array):
            return [self._allocate(element, step, is_argument=is_argument) for element in shape]
        buffer = _Buffer(nbytes(shape) // parts, step, step, is_argument)
        self._buffers.append(buffer)
        return _Contents(buffer, writable=self._is_loop or not is_argument)

    def _overwrite(self, old: _Held, shape: Shape, step: int) -> _Held:
        if isinstance(old, list) or not old.writable:
            return self._allocate(shape, step)
        old.writable = False
        return _Contents(old.buffer)


def _buffers(values: Iterable[_Held]) -> Iterator[_Buffer]:
    for value in values:
        if isinstance(value, list):
            yield from _buffers(value)
        else:
            yield value.buffer
