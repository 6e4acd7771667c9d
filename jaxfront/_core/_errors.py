"""The error that tells bad input from a fault of ours, and the checks of arguments that raise it."""

import math
import numbers
from typing import Any

from jaxfront._core._printable import printable


class InputError(ValueError):
    """Bad input. The message is one line that names the value, the cause and the remedy."""

    def __str__(self) -> str:
        return printable(super().__str__())


def is_number(value: object) -> bool:
    """Whether it is a real number. Python takes True for 1, which no caller means by it."""
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def whole_number(name: str, value: object, *, minimum: int, maximum: int | None = None) -> int:
    """Returns `value` as an `int`, or refuses it under `name`."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        number = int(value)
        if number >= minimum and (maximum is None or number <= maximum):
            return number
    allowed = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
    raise InputError(f"{name} is {value!r}; give a whole number {allowed}.")


def finite_number(name: str, value: Any, *, minimum: float = 0) -> float:
    """Returns `value`, which may be a NumPy or JAX scalar, as a Python number, or refuses it under `name`."""
    number = _finite(value)
    if number is None or number < minimum:
        raise InputError(f"{name} is {value!r}; give a finite number of at least {minimum}.")
    return number


def positive_number(name: str, value: Any) -> float:
    """As `finite_number`, for one above 0."""
    number = _finite(value)
    if number is None or number <= 0:
        raise InputError(f"{name} is {value!r}; give a finite number above 0.")
    return number


def _finite(value: Any) -> float | None:
    number = value.item() if getattr(value, "shape", None) == () else value
    try:
        # Python's own types go first, since `Throughput` checks several a step and `numbers.Real` is slow.
        if type(number) not in (int, float):
            if not is_number(number):
                return None
            number = number if isinstance(number, int) else float(number)
        return number if math.isfinite(number) else None
    except OverflowError:  # An integer that no float holds.
        return None


def require_function(name: str, value: object) -> None:
    """Refuses what cannot be called, which is usually the result of a call."""
    if not callable(value):
        raise InputError(f"{name} is a {type(value).__name__}; give the function itself, not its result.")
