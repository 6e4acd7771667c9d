"""How much each row counts."""

import math

import numpy as np
from numpy.typing import ArrayLike

from jaxfront._core._errors import InputError
from jaxfront._core._mesh import Processes
from jaxfront.kmeans._points._fixed_point import FixedPoint, exact_sum
from jaxfront.kmeans._points._rows import as_array

_NEGLIGIBLE = 2.0**-100


class Weights:
    """Row weights, held as `values` of at most 1 times `2**exponent`, so that no product overflows.

    The distances and labels that methods take are those of this process's rows, `own`.

    Attributes:
        rows: The number of rows of all processes.
        values: One for each of those, or None where every row counts once.
        own_values: The part of `values` for this process's rows.
        nonzero: The number of rows that have some weight.
        total: The sum of `values`.
    """

    def __init__(
        self, rows: int, own: range, processes: Processes, values: np.ndarray | None = None, exponent: int = 0
    ) -> None:
        self._processes = processes
        self.rows = rows
        self.values: np.ndarray | None = None
        self.own_values: np.ndarray | None = None
        self.exponent = exponent
        self.nonzero = rows
        self.total = float(rows)
        if values is not None:
            shift = math.frexp(values.max())[1]
            self.values = np.ldexp(values, -shift)
            self.values[self.values < _NEGLIGIBLE] = 0
            self.own_values = self.values[own.start : own.stop]
            self.exponent += shift
            self.nonzero = int(np.count_nonzero(self.values))
            self.total = exact_sum(self.values)

    @classmethod
    def checked(cls, given: ArrayLike | None, rows: int, own: range, processes: Processes) -> "Weights":
        """The user's `weights` for data of `rows` rows."""
        if given is None:
            return cls(rows, own, processes)
        values = as_array("weights", given).astype(np.float64, copy=False)
        if values.shape != (rows,):
            raise InputError(f"weights has shape {values.shape}; give one for each row, ({rows},).")
        usable = (values >= 0) & (values < np.inf)
        if not usable.all():
            row = int(usable.argmin())
            shown = "NaN" if np.isnan(values[row]) else values[row]
            cause = "is negative" if values[row] < 0 else "is not finite"
            raise InputError(f"In weights, row {row} has {shown}, which {cause}; give numbers of at least 0.")
        return cls(rows, own, processes, values if rows else None)

    def of(self, rows: np.ndarray) -> np.ndarray:
        """The values of the rows with these numbers."""
        return np.ones(len(rows)) if self.values is None else self.values[rows]

    def inertia(self, distances: np.ndarray) -> float:
        """The weighted sum of `distances`, in the user's unit of weight."""
        with np.errstate(over="ignore"):
            return float(np.ldexp(exact_sum(self.weigh(distances), self._processes), self.exponent))

    def weigh(self, distances: np.ndarray) -> np.ndarray:
        """`distances` times their rows' values."""
        return distances if self.own_values is None else distances * self.own_values

    def extra_bits(self) -> int:
        """How many bits below a value's last one its product with a weight needs.

        Whole weights need no more than the largest has, and their products are exact. Others keep 24 bits
        more than the value had.
        """
        if self.values is None:
            return 0
        if 0 <= self.exponent <= 53 and not (np.ldexp(self.values, self.exponent) % 1).any():
            return self.exponent
        return 25 - math.frexp(self.values[self.values > 0].min())[1]

    def masses(self, labels: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """The sum of each cluster's values, added as integers. `sizes` count all processes' rows."""
        if self.values is None or self.own_values is None:
            return sizes.astype(np.float64)
        least = self.values[self.values > 0].min(keepdims=True)
        number_format = FixedPoint.covering(least, np.ones(1), self.rows, np.dtype(np.float64))
        rest = self.own_values * number_format.scales
        limbs = np.zeros((number_format.limbs, len(sizes)))
        for limb in limbs:
            if not rest.any():
                break
            digits = np.trunc(rest)
            limb += np.bincount(labels, digits, len(sizes))
            rest -= digits
            rest *= number_format.base
        (limbs,) = self._processes.total(limbs)
        scaled = sum(limb / number_format.base**place for place, limb in enumerate(limbs))
        return scaled / number_format.scales
