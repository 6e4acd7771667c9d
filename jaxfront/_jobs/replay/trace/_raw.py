"""The type of raw integer ids, where their first bytes prove it."""

import functools

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spell

SAMPLE_NBYTES = 1 << 21
_MOST_COMPARED = 1 << 17
_LEAST_SHARED = 24  # Fewer values than this in common say nothing.


def raw_dtype(sample: np.ndarray, dtype: str | None, byte_order: str | None) -> np.dtype:
    """Returns the type of the integers that start with these bytes.

    The top byte of an id takes fewer values than the bottom one. Hashed ids do not show their byte order, and
    are hashes in either.
    """
    kind = np.dtype(dtype or f"int{8 * _proven_width(sample)}")
    if byte_order is None:
        words = _rows(sample, kind.itemsize)
        byte_order = "big" if len(np.unique(words[:, -1])) > 2 * len(np.unique(words[:, 0])) else "little"
    return kind.newbyteorder(">" if byte_order == "big" else "<")


def _proven_width(sample: np.ndarray) -> int:
    """The width at which neighbouring words are draws of the same ids, and a word's halves are not."""
    is_alike = functools.cache(functools.partial(_are_alike, sample))
    for width in (2, 4, 8):
        halves_differ = is_alike(width // 2, 2) is False
        if halves_differ and is_alike(width, 2) and is_alike(width, 3):
            # One number has its idle bytes at one end. Two that are packed together have some between.
            idle = np.isin(_rows(sample, width), (0, 0xFF)).all(axis=0)
            if np.count_nonzero(np.diff(idle)) <= 1:
                return width
    raise InputError(
        f"this is not text, and as raw integers its type is ambiguous; give the type with {spell('dtype')}, "
        f"such as int32 or int64. Save records of several fields as CSV. If it is text, set "
        f"{spell('encoding')}."
    )


def _rows(sample: np.ndarray, width: int) -> np.ndarray:
    return sample[: len(sample) // width * width].reshape(-1, width)


def _are_alike(sample: np.ndarray, width: int, period: int) -> bool | None:
    """Whether `period` neighbouring words are draws of the same ids, or None if too few ids repeat.

    The parts of one wider id are not: each repeats, but they have few values in common.
    """
    words = _rows(sample, width * period)[:_MOST_COMPARED].view(f"u{width}")
    words = np.random.default_rng(0).permutation(words)
    some, others = words[: len(words) // 2].T, words[len(words) // 2 :].T
    within = [_shared(some[i], others[i]) for i in range(period)]
    across = [_shared(some[i], others[(i + 1) % period]) for i in range(period)]
    return None if max(within) < _LEAST_SHARED else 2 * min(across) > max(within)


def _shared(a: np.ndarray, b: np.ndarray) -> int:
    """The size of the multisets' intersection."""
    (a, a_counts), (b, b_counts) = np.unique(a, return_counts=True), np.unique(b, return_counts=True)
    _, in_a, in_b = np.intersect1d(a, b, assume_unique=True, return_indices=True)
    return int(np.minimum(a_counts[in_a], b_counts[in_b]).sum())
