"""Reads XLA's HLO text into a graph, with calls inlined and copies and dead code left out."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

_HEADER = re.compile(r"(ENTRY )?%([\w.\-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%([\w.\-]+) = (.*?) ([a-z][a-z0-9\-]*)\((.*)$")
_SHAPE_PART = re.compile(r"(\w+)\[([^\]]*)\](?:\{[^}]*\})?|[()]")
_OPERAND = re.compile(r"%([\w.\-]+)((?:#\d+)*)")  # Newer versions write a tuple's element as %name#index.
_FREE_TEXT = re.compile(r'"(?:[^"\\]|\\.)*"')
_BODIES = {
    "while": ("condition", "body"),
    "conditional": ("branch_computations", "true_computation", "false_computation"),
}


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
        return _attribute(self.attributes, key)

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


def read_module(text: str) -> Module:
    """Each loop and conditional gets bodies of its own, also where the text shares them."""
    header, *lines = text.splitlines()
    sources: dict[str, list[str]] = {}
    entry, current = None, []
    for line in lines:
        if opening := _HEADER.match(line):
            current = sources[opening[2]] = []
            entry = opening[2] if opening[1] else entry
        elif line.startswith(" "):
            current.append(line)
    if entry is None:
        raise ValueError("The HLO text has no entry computation.")
    donors = re.findall(r"(?:buffer_donor|input_output_alias)=\{ (.*?\)) \}", header)
    donated = frozenset(int(number) for number in re.findall(r"\((\d+),", " ".join(donors)))
    return Module(_computation(sources, entry), donated)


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


def _computation(sources: Mapping[str, list[str]], name: str) -> Computation:
    made: list[Instruction] = []
    root = _inline(sources, name, None, made)
    live = {root}
    for one in reversed(made):
        if one in live or one.opcode == "parameter" or "has_side_effect=true" in one.attributes:
            live.update((one, *one.operands))
    return Computation(tuple(one for one in made if one in live), root)


def _inline(
    sources: Mapping[str, list[str]],
    name: str,
    arguments: Sequence[Instruction] | None,
    made: list[Instruction],
) -> Instruction:
    """Appends a computation's instructions to `made`, and returns its root."""
    named: dict[str, Instruction] = {}
    elements: dict[tuple[Instruction, str], Instruction] = {}

    def element(of: Instruction, index: str) -> Instruction:
        if of.opcode == "tuple":
            return of.operands[int(index)]
        if (of, index) not in elements:
            assert isinstance(of.shape, list)
            elements[of, index] = Instruction("get-tuple-element", of.shape[int(index)], (of,), index)
            made.append(elements[of, index])
        return elements[of, index]

    for line in sources[name]:
        parts = _INSTRUCTION.match(line)
        if not parts:
            raise ValueError(f"Cannot read this line of HLO: {line[:200]}")
        is_root, label, shape, opcode, rest = parts.groups()
        inside, _, attributes = rest.partition("), ") if "), " in rest else (rest[:-1], "", "")
        operands = tuple(
            functools.reduce(element, indices.split("#")[1:], named[operand])
            for operand, indices in _OPERAND.findall(inside)
        )
        if opcode == "parameter" and arguments is not None:
            result = arguments[int(inside)]
        elif opcode == "copy":  # What the partitioner leaves of a sharding constraint.
            result = operands[0]
        elif opcode == "get-tuple-element":
            result = element(operands[0], str(_attribute(attributes, "index")))
        elif opcode == "call":
            result = _inline(sources, _called(attributes, "to_apply")[0], operands, made)
        else:
            called = _called(attributes, *_BODIES.get(opcode, ()))
            bodies = tuple(_computation(sources, body) for body in called)
            result = Instruction(opcode, _shape(shape), operands, inside, attributes, bodies)
            made.append(result)
        named[label] = result
        if is_root:
            root = result
    return root


def _attribute(attributes: str, key: str) -> str | None:
    found = re.search(rf"(?:^|, ){key}=(.*?)(?:, (?!device_ids)\w+=|$)", _FREE_TEXT.sub('""', attributes))
    return found[1] if found else None


def _called(attributes: str, *keys: str) -> list[str]:
    return [name for key in keys for name, _ in _OPERAND.findall(_attribute(attributes, key) or "")]


def _shape(text: str) -> Shape:
    stack: list[list[Shape]] = [[]]
    for part in _SHAPE_PART.finditer(text):
        if part[0] == "(":
            stack.append([])
        else:
            dims = tuple(integers(part[2] or ""))
            done = stack.pop() if part[0] == ")" else Array(part[1], dims)
            stack[-1].append(done)
    return stack[0][0]
