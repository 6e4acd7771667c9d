"""Infers the width and the byte order of raw integer ids from their first bytes.

A wrong width gives another trace altogether, so a doubt about it is an error. A wrong byte order only renames
the ids, so a doubt about that is a note.
"""

import numpy as np

from jaxfront._errors import InputError

SAMPLE_NBYTES = 1 << 21
_WIDEST = 8
# Fewer values than this in common say nothing.
_LEAST_SHARED = 24


def raw_dtype(sample: np.ndarray, dtype: str | None, byte_order: str | None, notes: list[str]) -> np.dtype:
    """Returns the type of the integers that start with these bytes. Options left as None are inferred."""
    kind = np.dtype(dtype or f"int{8 * _width(sample)}")
    order = byte_order or ("little" if kind.itemsize == 1 else _byte_order(_rows(sample, kind.itemsize)))
    if dtype is None or (order and byte_order is None):
        named = f"{order}-endian {kind}" if order else kind
        notes.append(
            f"Read the file as raw {named}, going by its bytes; --dtype and --byte_order set others."
        )
    if order is None:
        notes.append(
            "The byte order is ambiguous, so took little-endian; --byte_order settles it. It decides only "
            "which ids share a bucket, which hardly moves a hit rate."
        )
    return kind.newbyteorder(">" if order == "big" else "<")


def _rows(sample: np.ndarray, width: int) -> np.ndarray:
    return sample[: len(sample) // width * width].reshape(-1, width)


def _are_alike(sample: np.ndarray, width: int, period: int) -> bool | None:
    """Whether `period` neighbouring words are draws of the same ids, or None if too few ids repeat.

    The parts of one wider id are not: each repeats, but they have few values in common.
    """
    words = _rows(sample, width * period).view(f"u{width}")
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


def _width_of_small_ids(idle: np.ndarray) -> int | None:
    """Small ids leave the bytes at one end idle, so the pattern of idle bytes repeats with their width."""
    width = next(w for w in (1, 2, 4, _WIDEST) if (idle.reshape(-1, w) == idle[:w]).all())
    return width if np.count_nonzero(np.diff(idle[:width])) == 1 else None


def _width_of_full_ids(sample: np.ndarray) -> int | None:
    """The widest word whose halves are not themselves ids, provided that the next wider one's are."""
    is_possible = True
    for width in (_WIDEST, 4, 2):
        alike = _are_alike(sample, width // 2, 2)
        if alike is False:
            return width if is_possible else None
        is_possible = alike is True
    return None


def _width(sample: np.ndarray) -> int:
    words, width = _rows(sample, _WIDEST), None
    if len(words) >= 2:
        idle = np.isin(words, (0, 0xFF)).all(axis=0)
        width = _width_of_small_ids(idle) if idle.any() else _width_of_full_ids(sample)
    # Words that differ by their place are the fields of records, or the parts of a wider id.
    if width is None or any(_are_alike(sample, width, period) is False for period in (2, 3)):
        raise InputError(
            "this is not text, and as raw integers its type is ambiguous; give the type with --dtype, such "
            "as int32 or int64. Save records of several fields as CSV or .npy."
        )
    return width


def _byte_order(words: np.ndarray) -> str | None:
    """The top byte takes fewer values than the bottom one, unless the ids are hashes."""
    first, last = len(np.unique(words[:, 0])), len(np.unique(words[:, -1]))
    return "little" if first > 2 * last else "big" if last > 2 * first else None
