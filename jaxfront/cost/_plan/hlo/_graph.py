"""A program as a graph of instructions, with the shapes of their results."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

_FREE_TEXT = re.compile(r'"(?:[^"\\]|\\.)*"')


class Array(NamedTuple):
    dtype: str  # As HLO spells it: bf16, f8e4m3fn, s32, pred.
    dims: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def bits(self) -> int:
        width = re.search(r"\d+", self.dtype)
        return int(width[0]) if width else 8 * (self.dtype == "pred")


Shape: TypeAlias = Array | list["Shape"]


def integers(text: str) -> list[int]:
    """All runs of digits in `text`."""
    return [int(number) for number in re.findall(r"\d+", text)]


def jax_type_name(dtype: str) -> str:
    """JAX's name for one of HLO's types."""
    kinds = {"bf": "bfloat", "f": "float", "s": "int", "u": "uint", "c": "complex"}
    parts = re.fullmatch(r"(bf|f|s|u|c)(\d+)(e.*)?", dtype)
    if not parts:
        return "bool" if dtype == "pred" else dtype
    return kinds[parts[1]] + parts[2] + (f"_{parts[3]}" if parts[3] else "")


def arrays(shape: Shape) -> Iterator[Array]:
    if isinstance(shape, Array):
        yield shape
    else:
        for element in shape:
            yield from arrays(element)


def nbytes(shape: Shape) -> int:
    return sum(-(-array.size * array.bits // 8) for array in arrays(shape))


@dataclasses.dataclass(frozen=True, eq=False)
class Instruction:
    """`literal` is a constant's value, a parameter's number, or the index of a tuple's element."""

    opcode: str
    shape: Shape
    operands: tuple["Instruction", ...] = dataclasses.field(default=(), repr=False)
    literal: str = ""
    attributes: str = ""
    bodies: tuple["Computation", ...] = dataclasses.field(default=(), repr=False)

    @property
    def array(self) -> Array:
        """The result, or its first array."""
        return next(arrays(self.shape))

    @property
    def name(self) -> str:
        """JAX's name for the operation that this came from."""
        return self.quoted("op_name") or self.opcode

    def attribute(self, key: str) -> str | None:
        return find_attribute(self.attributes, key)

    def integers(self, key: str) -> list[int]:
        return integers(self.attribute(key) or "")

    def quoted(self, key: str) -> str | None:
        found = re.search(rf'\b{key}="((?:[^"\\]|\\.)*)"', self.attributes)
        return re.sub(r"\\(['\"])", r"\1", found[1]) if found else None


@dataclasses.dataclass(frozen=True, eq=False)
class Computation:
    """Each instruction stands after its operands."""

    instructions: tuple[Instruction, ...]
    root: Instruction

    @functools.cached_property
    def users(self) -> Mapping[Instruction, list[Instruction]]:
        users: dict[Instruction, list[Instruction]] = {one: [] for one in self.instructions}
        for instruction in self.instructions:
            for operand in dict.fromkeys(instruction.operands):
                users[operand].append(instruction)
        return users


class Module(NamedTuple):
    entry: Computation
    donated: frozenset[int]  # The numbers of the parameters whose buffers results may take over.


def carried_unchanged(loop: Instruction) -> set[int]:
    """The positions in a loop's state that its body hands on as they came."""
    root = loop.bodies[1].root
    if not isinstance(root.shape, list):
        return set()
    if root.opcode == "parameter":
        return set(range(len(root.shape)))
    return {i for i, one in enumerate(root.operands) if root.opcode == "tuple" and state_position(one) == i}


def state_position(instruction: Instruction) -> int | None:
    """Which element of its loop's state an instruction is, if any."""
    if instruction.opcode == "get-tuple-element" and instruction.operands[0].opcode == "parameter":
        return int(instruction.literal)
    return None


def find_attribute(attributes: str, key: str) -> str | None:
    """The value of `key` in the text after an instruction's operands."""
    found = re.search(rf"(?:^|, ){key}=(.*?)(?:, (?!device_ids)\w+=|$)", _FREE_TEXT.sub('""', attributes))
    return found[1] if found else None
