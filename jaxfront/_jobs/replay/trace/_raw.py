"""Reads a trace's ids from integers with no header.

Their type must be given, unless the first 2 MiB prove the width: ids repeat among neighbouring words, and not
among the halves of a word.
"""

import functools
import io

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spell

_SAMPLE_NBYTES = 1 << 21
_CHUNK_NBYTES = 1 << 24
_MOST_COMPARED = 1 << 17
_LEAST_SHARED = 24  # Fewer values than this in common say nothing.


def read_up_to(stream: io.BufferedReader, nbytes: int) -> np.ndarray:
    """In chunks, so that memory follows what the file holds and not what it claims."""
    data = bytearray()
    while chunk := stream.read(min(nbytes - len(data), _CHUNK_NBYTES)):
        data += chunk
    return np.frombuffer(data, np.uint8)


def read_raw(
    stream: io.BufferedReader, dtype: str | None, byte_order: str | None, most: int
) -> tuple[np.ndarray, str]:
    """Returns the first `most` ids, and the format's name."""
    start = read_up_to(stream, _SAMPLE_NBYTES)
    kind = _dtype(start, dtype, byte_order)
    data = np.concatenate([start, read_up_to(stream, max(most * kind.itemsize - len(start), 0))])
    if len(data) % kind.itemsize:
        raise InputError(
            f"its {len(data):,} bytes are not a whole number of {kind.name}, so it is cut short or has "
            f"another type; copy it again, or set {spell('dtype')}."
        )
    return data.view(kind)[:most], f"raw {kind.name}, {byte_order_of(kind)}-endian"


def byte_order_of(dtype: np.dtype) -> str:
    return "big" if dtype.str[0] == ">" else "little"


def _dtype(sample: np.ndarray, dtype: str | None, byte_order: str | None) -> np.dtype:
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
    some, others = (half.T for half in np.split(words, [len(words) // 2]))
    within = [_shared(some[i], others[i]) for i in range(period)]
    across = [_shared(some[i], others[(i + 1) % period]) for i in range(period)]
    return None if max(within) < _LEAST_SHARED else 2 * min(across) > max(within)


def _shared(a: np.ndarray, b: np.ndarray) -> int:
    """The size of the multisets' intersection."""
    a, a_counts = np.unique(a, return_counts=True)
    b, b_counts = np.unique(b, return_counts=True)
    _, in_a, in_b = np.intersect1d(a, b, assume_unique=True, return_indices=True)
    return int(np.minimum(a_counts[in_a], b_counts[in_b]).sum())
