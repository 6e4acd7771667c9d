"""Streams click logs in Criteo's layout: a label, 13 numbers and 26 hexadecimal ids on each line."""

import gzip
import io
import itertools
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

DENSE = [f"I{number}" for number in range(1, 14)]
CATEGORICAL = [f"C{number}" for number in range(1, 27)]

_BLOCK_NBYTES = 1 << 22
_LONGEST_LINE = 1 << 16
# Each column's grammar, and what to call it. Any cell but the label may be empty.
_CELLS = {
    "label": (r"[01]", "0 or 1"),
    **dict.fromkeys(DENSE, (r"(?:-?[0-9]{1,20}(?:\.[0-9]*)?(?:[eE][-+]?[0-9]{1,2})?)?", "a number")),
    **dict.fromkeys(CATEGORICAL, (r"[0-9a-fA-F]{0,16}", "up to 16 hexadecimal digits")),
}


class BadLog(ValueError):
    """A file that is not a click log. The message names the file and, if one is at fault, the line."""


class Rows(NamedTuple):
    """Some lines of a log. Padding has no label, no numbers and no ids.

    Attributes:
        labels: float32 `[n]`: 1 for a click, 0 for none, NaN for padding.
        dense: float32 `[n, 13]`: `sign(x) * log(1 + |x|)`, or NaN where missing.
        ids: int64 `[n, 26]`.
        has_id: bool `[n, 26]`.
    """

    labels: np.ndarray
    dense: np.ndarray
    ids: np.ndarray
    has_id: np.ndarray

    def take(self, index: slice | np.ndarray) -> "Rows":
        return Rows(*(part[index] for part in self))


def read(path: str, *, skip_bad_lines: bool = False) -> Iterator[Rows]:
    """Yields the rows of a log, gzipped or not, in blocks. A skipped line is named on standard error."""
    delimiter, rows = None, 0
    for first, lines in _line_blocks(path):
        numbered = [(number, line) for number, line in enumerate(lines, first) if line.strip()]
        if numbered and delimiter is None:
            delimiter = max("\t,;", key=numbered[0][1].count)
            cells = numbered[0][1].split(delimiter)
            if len(cells) == len(_CELLS) and all(re.match(r'"?[A-Za-z]', cell) for cell in cells):
                del numbered[0]
        if not numbered or delimiter is None:
            continue
        texts = pa.array([line for _, line in numbered])
        grammar = delimiter.join(pattern for pattern, _ in _CELLS.values())
        is_good = pc.match_substring_regex(texts, f"^{grammar}$")
        for number, line in itertools.compress(numbered, ~is_good.to_numpy(zero_copy_only=False)):
            fault = f"{path}: line {number:,} {_fault(line.split(delimiter))}"
            if not skip_bad_lines:
                raise BadLog(f"{fault}. Correct it, or give --skip_bad_lines.")
            print(f"Skipped {fault}.", file=sys.stderr)
        if good := texts.filter(is_good).to_pylist():
            rows += len(good)
            yield _parse("\n".join(good) + "\n", delimiter)
    if not rows:
        raise BadLog(f"{path} holds no rows.")


def _line_blocks(path: str) -> Iterator[tuple[int, list[str]]]:
    """Yields the number of a line, and the lines from there on, without their ends."""
    number, rest = 1, ""
    try:
        with open(path, "rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek().startswith(b"\x1f\x8b") else file
            is_wide = stream.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff")
            with io.TextIOWrapper(stream, "utf-16" if is_wide else "utf-8-sig", "replace") as text:
                while chunk := text.read(_BLOCK_NBYTES):
                    *lines, rest = (rest + chunk).split("\n")
                    yield number, lines
                    number += len(lines)
                    if len(rest) > _LONGEST_LINE:
                        raise BadLog(f"{path}: line {number:,} has no end, so this is not a click log.")
        yield number, [rest]
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise BadLog(f"{path}: this gzip file is cut short or damaged after line {number - 1:,}.") from None
    except OSError as error:
        raise BadLog(f"{path} cannot be read: {error.strerror}.") from None


def _fault(cells: list[str]) -> str:
    if any("\0" in cell or "\ufffd" in cell for cell in cells):
        return "is not text, as in an archive that has not been unpacked"
    if len(cells) != len(_CELLS):
        return f"has {len(cells)} cell(s), where a label, 13 numbers and 26 ids make {len(_CELLS)}"
    return next(
        f"has {cell[:40]!r} for {name}, which must be {meaning}"
        for cell, (name, (pattern, meaning)) in zip(cells, _CELLS.items(), strict=True)
        if not re.fullmatch(pattern, cell)
    )


def _parse(text: str, delimiter: str) -> Rows:
    table = csv.read_csv(
        pa.BufferReader(text.encode()),
        csv.ReadOptions(column_names=list(_CELLS), use_threads=False),
        csv.ParseOptions(delimiter=delimiter),
        csv.ConvertOptions(
            column_types={name: pa.string() if name in CATEGORICAL else pa.float64() for name in _CELLS}
        ),
    )
    numbers = np.stack([table[name].to_numpy() for name in DENSE], axis=1)
    cells = pa.concat_arrays([chunk for name in CATEGORICAL for chunk in table[name].chunks])
    digits = pc.ascii_lpad(cells, 16, "0").buffers()[2][: 16 * len(cells)]
    ids = np.frombuffer(bytes.fromhex(str(digits, "ascii")), ">i8").astype(np.int64)
    has_id = pc.binary_length(cells).to_numpy() > 0
    return Rows(
        table["label"].to_numpy().astype(np.float32),
        (np.sign(numbers) * np.log1p(np.abs(numbers))).astype(np.float32),
        *(part.reshape(len(CATEGORICAL), -1).T for part in (ids, has_id)),
    )


def _joined(*blocks: Rows) -> Rows:
    return Rows(*map(np.concatenate, zip(*blocks, strict=True)))


def _padding(count: int) -> Rows:
    blank = np.full((count, 1 + len(DENSE)), np.nan, np.float32)
    ids = np.zeros((count, len(CATEGORICAL)), np.int64)
    return Rows(blank[:, 0], blank[:, 1:], ids, ids.astype(bool))


def batches(blocks: Iterable[Rows], size: int) -> Iterator[Rows]:
    """Regroups rows into batches of one size, padding the last."""
    rest = _padding(0)
    for block in blocks:
        rest = _joined(rest, block)
        while len(rest.labels) >= size:
            yield rest.take(slice(size))
            rest = rest.take(slice(size, None))
    if len(rest.labels):
        yield _joined(rest, _padding(size - len(rest.labels)))
