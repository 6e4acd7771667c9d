"""Reads XLA's HLO text into a graph, with calls inlined and copies and dead code left out."""

import functools
import re
from collections.abc import Mapping, Sequence

from jaxfront.cost._plan.hlo._graph import (
    Array,
    Computation,
    Instruction,
    Module,
    Shape,
    find_attribute,
    integers,
)

_HEADER = re.compile(r"(ENTRY )?%([\w.\-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%([\w.\-]+) = (.*?) ([a-z][a-z0-9\-]*)\((.*)$")
_SHAPE_PART = re.compile(r"(\w+)\[([^\]]*)\](?:\{[^}]*\})?|[()]")
_OPERAND = re.compile(r"%([\w.\-]+)((?:#\d+)*)")  # Newer versions write a tuple's element as %name#index.
_BODIES = {
    "while": ("condition", "body"),
    "conditional": ("branch_computations", "true_computation", "false_computation"),
}


def read_module(text: str) -> Module:
    """Each loop and conditional gets bodies of its own, also where the text shares them."""
    header, *lines = text.splitlines()
    sources: dict[str, list[str]] = {}  # The lines of each computation, by its name.
    entry = None
    current: list[str] = []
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
            result = element(operands[0], str(find_attribute(attributes, "index")))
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


def _called(attributes: str, *keys: str) -> list[str]:
    return [name for key in keys for name, _ in _OPERAND.findall(find_attribute(attributes, key) or "")]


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
