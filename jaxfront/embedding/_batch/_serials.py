"""Which of a table's batches may still be updated."""

import itertools
from collections.abc import Sequence

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront.embedding._types import Array

_READ_ONLY = np.zeros(3, np.uint32)


class SerialNumbers:
    """Numbers one table's training batches, and keeps a bit for each that says whether it was updated.

    A batch carries its table's number and its own as `uint32[3]`, so that it survives `jit` and compiles
    once.
    """

    _tables = itertools.count(1)

    def __init__(self) -> None:
        self.table = next(self._tables)
        self._issued = 0
        self._updated = bytearray()

    def issue(self, *, is_training: bool) -> np.ndarray:
        if not is_training:
            return _READ_ONLY
        number = self._issued
        self._issued += 1
        if number % 8 == 0:
            self._updated.append(0)
        return np.array([self.table, *divmod(number, 2**32)], np.uint32)

    def check(self, serials: Sequence[Array]) -> list[int]:
        """Returns the batches' numbers, if each may be updated."""
        numbers = []
        for serial in serials:
            table, high, low = np.asarray(serial).tolist()
            number = high << 32 | low
            if table == 0:
                raise InputError("This batch was looked up with insert=False, so it cannot be updated.")
            if table != self.table:
                raise InputError("This batch came from another table. Look its ids up in this one.")
            if number in numbers or self._updated[number // 8] >> number % 8 & 1:
                raise InputError(
                    "This batch would be updated twice. Add up its gradients, or look its ids up again."
                )
            numbers.append(number)
        return numbers

    def mark_updated(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            self._updated[number // 8] |= 1 << number % 8
