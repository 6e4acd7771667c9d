"""The error that tells bad input from a fault of ours."""

import numbers


class InputError(ValueError):
    """Bad input. The message is one line that names the value, the cause and the remedy."""


def whole_number(name: str, value: object, *, minimum: int, maximum: int | None = None) -> int:
    """Returns `value` as an `int`, or refuses it under `name`."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        number = int(value)
        if number >= minimum and (maximum is None or number <= maximum):
            return number
    allowed = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
    raise InputError(f"{name} is {value!r}; give a whole number {allowed}.")
