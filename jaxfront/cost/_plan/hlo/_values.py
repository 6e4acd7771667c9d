"""The integers that a partitioned program fixes before it runs: trip counts, and each device's offsets."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from jaxfront.cost._plan.hlo._graph import Array, Computation, Instruction, carried_unchanged, state_position

# An array has a leading axis for the devices, of length 1 where all agree. None is unknown.
_Value: TypeAlias = np.ndarray | list["_Value"] | None
Values: TypeAlias = Mapping[Instruction, _Value]


def _quotient(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.sign(a) * np.sign(b) * (abs(a) // np.maximum(abs(b), 1))


_ELEMENTWISE: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": _quotient,
    "remainder": lambda a, b: a - b * _quotient(a, b),
    "negate": np.negative,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "shift-right-logical": np.right_shift,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "select": np.where,
    "convert": np.asarray,
}
_COMPARISONS = {
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
    "EQ": np.equal,
    "NE": np.not_equal,
}
_MIRRORED = {"LT": "GT", "LE": "GE", "GT": "LT", "GE": "LE"}


def known_values(computation: Computation, devices: int, arguments: Sequence[_Value] = ()) -> Values:
    """The value of each instruction, in the bodies of loops and conditionals too."""
    values: dict[Instruction, _Value] = {}
    for one in computation.instructions:
        operands = [values[operand] for operand in one.operands]
        if one.opcode == "parameter":
            values[one] = arguments[int(one.literal)] if arguments else None
        elif one.opcode == "while":
            state = operands[0]
            unchanged = carried_unchanged(one)
            values[one] = None
            if isinstance(state, list):
                values[one] = [value if i in unchanged else None for i, value in enumerate(state)]
            for body in one.bodies:
                values.update(known_values(body, devices, [values[one]]))
        else:
            values[one] = _evaluate(one, operands, devices)
            for branch, argument in zip(one.bodies, operands[1:], strict=False):
                values.update(known_values(branch, devices, [argument]))
    return values


def trip_count(loop: Instruction, values: Values) -> int | None:
    """How often a loop's body runs, if a counter goes in fixed steps between fixed ends.

    Where the ends differ between devices, it is the count of the device that takes longest.
    """
    test, result = (body.root for body in loop.bodies)
    state = values[loop.operands[0]]
    if test.opcode != "compare" or result.opcode != "tuple" or not isinstance(state, list):
        return None
    direction = str(test.attribute("direction"))
    counter, limit = test.operands
    if values[limit] is None:
        direction = _MIRRORED.get(direction, direction)
        counter, limit = limit, counter
    position = state_position(counter)
    if position is None or direction not in _MIRRORED:
        return None
    update = result.operands[position]
    match update.opcode, [state_position(operand) == position for operand in update.operands]:
        case (("add" | "subtract"), [True, False]):
            step = values[update.operands[1]]
        case ("add", [False, True]):
            step = values[update.operands[0]]
        case _:
            return None
    start = state[position]
    stop = values[limit]
    if not (isinstance(start, np.ndarray) and isinstance(stop, np.ndarray) and isinstance(step, np.ndarray)):
        return None
    sign = 1 if direction.startswith("L") else -1
    stride = sign * (-step if update.opcode == "subtract" else step)
    distance = sign * (stop - start) + direction.endswith("E")
    return max(0, int(np.max(-(-distance // stride)))) if np.all(stride > 0) else None


def _evaluate(one: Instruction, operands: list[_Value], devices: int) -> _Value:
    if one.opcode == "tuple":
        return operands
    if one.opcode == "opt-barrier":
        return operands[0]
    if one.opcode == "get-tuple-element":
        return operands[0][int(one.literal)] if isinstance(operands[0], list) else None
    # Only scalars and tables with an entry for each device are of use.
    if not isinstance(one.shape, Array) or not re.fullmatch(r"[su]\d+|pred", one.shape.dtype):
        return None
    dims = one.shape.dims
    known = [operand for operand in operands if isinstance(operand, np.ndarray)]
    if len(known) < len(operands) or len(dims) > 1 or not 0 < one.shape.size <= devices:
        return None
    if one.opcode == "constant":
        numbers = re.findall(r"-?\d+", re.sub(r"/\*.*?\*/", "", one.literal))
        fits = len(numbers) == one.shape.size and all(abs(int(number)) < 2**62 for number in numbers)
        return np.array(numbers, np.int64).reshape(1, *dims) if fits else None
    if one.opcode == "iota":
        return np.arange(one.shape.size)[None]
    if one.opcode == "partition-id":
        return np.arange(devices)
    if one.opcode == "reshape":
        return known[0].reshape(-1, *dims)
    if one.opcode == "dynamic-slice" and dims == (1,):
        table, index = known
        return np.take_along_axis(table, np.clip(index, 0, table.shape[1] - 1)[:, None], axis=1)
    function = _ELEMENTWISE.get(one.opcode)
    if one.opcode == "compare":
        function = _COMPARISONS[str(one.attribute("direction"))]
    if function is None or any(operand.ndim != len(dims) + 1 for operand in known):
        return None
    return np.asarray(function(*known), bool if one.shape.dtype == "pred" else np.int64).astype(np.int64)
