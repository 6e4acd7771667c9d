"""Sums of floats as integers, which no order of addition can change."""

import dataclasses
from fractions import Fraction

import numpy as np

from jaxfront._core._mesh import Processes

_LOWEST_BIT = -520  # Squares of smaller differences underflow.
_BLOCK_VALUES = 1 << 14
_ONE_PROCESS = Processes()


@dataclasses.dataclass(frozen=True)
class FixedPoint:
    """A number format for each column: `limbs` signed digits of `bits` bits, summed in int64 with no carry.

    The first digit of a value is the whole part of `value * scales[column]`. Each later one is the whole
    part of `base` times what is left.
    """

    scales: np.ndarray
    bits: int
    limbs: int

    @classmethod
    def covering(
        cls, smallest: np.ndarray, largest: np.ndarray, rows: int, dtype: np.dtype, extra_bits: int = 0
    ) -> "FixedPoint":
        """The format that holds every `dtype` value whose magnitude is in its column's range, exactly.

        So an outlier adds limbs and takes nothing from other rows. Only bits that no float64 distance could
        show are cut off. `extra_bits` go below the last bit of the smallest value.
        """
        bits = min(31, 53 - rows.bit_length())  # A sum of digits then converts to float64 exactly.
        highest_bit = np.maximum(np.frexp(largest)[1], -900)  # The floor keeps the scale finite.
        precision = np.finfo(dtype).nmant + 1 + extra_bits
        lowest_bit = np.maximum(np.frexp(np.minimum(smallest, largest))[1] - precision, _LOWEST_BIT)
        widest = int((highest_bit - lowest_bit).max())
        return cls(scales=np.ldexp(1.0, bits - highest_bit), bits=bits, limbs=max(1, -(-widest // bits)))

    @property
    def base(self) -> float:
        """The weight of a digit over the next one's."""
        return 2.0**self.bits

    def means(self, sums: np.ndarray, masses: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """`sums` [k, limbs, d] over `masses` [k], in float64, to be rounded to `dtype`.

        For float32, dividing once keeps a mean that lies halfway between two floats exactly there, whatever
        the format. For float64, dividing limb by limb makes the mean of equal rows equal to them.
        """
        divisor = np.where(masses > 0, masses, 1)[:, None]
        by_limb = dtype == np.float64
        means = sums[:, -1] / divisor if by_limb else sums[:, -1].astype(np.float64)
        for limb in reversed(range(self.limbs - 1)):
            means *= 1 / self.base
            means += sums[:, limb] / divisor if by_limb else sums[:, limb]
        if not by_limb:
            means /= divisor
        means *= 1 / self.scales
        return means


def exact_sum(values: np.ndarray, processes: Processes = _ONE_PROCESS) -> float:
    """The sum of all processes' finite, non-negative float64 values, rounded once.

    Significands are added as integers, in two halves, in one bin for each exponent.
    """
    low, high = np.zeros((2, 2048), np.int64)
    for start in range(0, len(values), _BLOCK_VALUES):
        bits = values[start : start + _BLOCK_VALUES].view(np.int64)
        exponents = np.maximum(bits >> 52, 1)
        significands = bits - ((exponents - 1) << 52)
        np.add.at(low, exponents, significands & (2**26 - 1))
        np.add.at(high, exponents, significands >> 26)
    total = sum((int(low[e]) + (int(high[e]) << 26)) << int(e) for e in np.flatnonzero(low | high))
    if processes.count > 1:  # No NumPy type holds it, and the bins would be a far longer message.
        total = sum(int(text.item(), 16) for (text,) in processes.gather(f"{total:x}".encode()))
    return float(Fraction(total, 2**1075))
