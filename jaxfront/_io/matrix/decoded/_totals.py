"""Finds a row that sums or averages the others, as in a spreadsheet. It would be a cluster of its own.

There are three signs. A row is captioned like a total, and most of its columns fit. A row at either end has
no caption, but all its columns fit better than chance allows. Or a row at the end is captioned with nothing
but the name of a statistic.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spell
from jaxfront._io.tabular._cells import is_text, matching, plain

if TYPE_CHECKING:
    import pyarrow as pa

_TOTAL = r"(?i)^\W*((grand|sub)\W?)?(totals?|sum|summe|gesamt|mean|average|avg|all)\b|\b(total|average)\W*$"
_STATISTIC = r"(?i)^\W*((grand )?total|sum|count|mean|average|median|std)\W*$"
_FOOTER_ROWS = 8  # A sum may have a mean, a median and so on beneath it.
_SAMPLE_ROWS = 200
_MOST_CAPTIONED = 1000  # In a block.
# A row is refused if data would fit so well by chance less often than this.
_CHANCES = {"sum": 2e-2, "mean": 1e-4}
_CAUSES = {
    "sum": "is the sum of other rows, so it could be a total",
    "mean": "is the mean of other rows, so it could be an average",
    "summary": "is named like a total or an average, so it could be one",
}


class _Suspect(NamedTuple):
    row: int
    kind: str  # A key of `_CAUSES`.


class _Prefix(NamedTuple):
    """The sums of a file's first `rows`."""

    rows: int
    sums: np.ndarray


class Totals:
    """Is shown a file's rows in order, and keeps only their sums and the rows that could be totals."""

    def __init__(self, width: int) -> None:
        self._nothing = _Prefix(0, np.zeros(width))
        self._seen = self._nothing
        self._group_start = self._nothing  # Up to the last captioned row, from which a subtotal would count.
        self._first_rows = np.empty((0, width))
        self._last_rows = np.empty((0, width))
        self._captioned: list[_Suspect] = []
        self._first_statistic: int | None = None

    @np.errstate(all="ignore")
    def add(self, rows: np.ndarray, captions: Sequence[pa.Array]) -> None:
        """`captions` are columns beside the `rows`, whose text may call one a total."""
        totals, statistics = _captioned_rows(captions)
        if self._first_statistic is None and statistics:
            self._first_statistic = self._seen.rows + statistics[0]
        if not self._seen.rows:
            self._first_rows = rows[:_SAMPLE_ROWS].astype(np.float64)
        above = self._seen
        for index in totals[:_MOST_CAPTIONED]:
            between = rows[above.rows - self._seen.rows : index]
            above = _Prefix(self._seen.rows + index, above.sums + between.sum(0, dtype=np.float64))
            self._judge_captioned(rows[index].astype(np.float64), above)
        self._seen = _Prefix(self._seen.rows + len(rows), self._seen.sums + rows.sum(0, dtype=np.float64))
        self._last_rows = np.concatenate([self._last_rows, rows[-_FOOTER_ROWS:]])[-_FOOTER_ROWS:]

    @np.errstate(all="ignore")
    def check(self) -> None:
        """After the file's last row, refuses the first that could be a total."""
        if not (rows := self._seen.rows):
            return
        suspects = [*self._captioned, *self._at_the_ends()]
        if (statistic := self._first_statistic) and rows - statistic <= min(_FOOTER_ROWS, statistic):
            suspects.append(_Suspect(statistic, "summary"))
        if not suspects:
            return
        row, kind = min(suspects)
        is_footer = row and rows - row <= _FOOTER_ROWS
        remedy = f"leave it out with {spell('footer', rows - row)}" if is_footer else "remove it"
        raise InputError(
            f"row {row + 1:,} of its {rows:,} {_CAUSES[kind]} or a point; "
            f"{remedy}, or keep it with {spell('footer', 0)}."
        )

    def _judge_captioned(self, row: np.ndarray, above: _Prefix) -> None:
        """Compares `row` with its group, and with all that is `above` it."""
        for start in (self._group_start, self._nothing):
            if not (count := above.rows - start.rows):
                continue
            sums = above.sums - start.sums
            sum_error, mean_error = self._tolerances(row, sums, count)
            is_sum = abs(row - sums) <= sum_error
            is_mean = abs(row - sums / count) <= mean_error
            if 2 * ((is_sum | is_mean) & (row != 0)).sum() > np.count_nonzero(row):
                self._captioned.append(_Suspect(above.rows, _kind(is_sum, is_mean)))
        self._group_start = _Prefix(above.rows + 1, above.sums + row)

    def _at_the_ends(self) -> Iterator[_Suspect]:
        """Compares the first row with all others, and each of the last with those above it."""
        final = self._seen.rows - 1
        first, last = self._first_rows[:1], self._last_rows[::-1]
        indices = [0, *range(final, final - len(last), -1)]
        rows = np.concatenate([first, last])
        sums = self._seen.sums - np.concatenate([first, last.cumsum(0)])
        counts = np.array([final, *indices[1:]])[:, None]
        means = sums / counts
        sum_error, mean_error = self._tolerances(rows, sums, counts)
        is_sum = abs(rows - sums) <= sum_error
        is_mean = abs(rows - means) <= mean_error
        for i in np.flatnonzero(((is_sum | is_mean) & (counts >= 3)).all(1)):
            spread = self._first_rows.std(0)
            as_sum = sum_error[i] / np.maximum(spread, abs(sums[i] - means[i]))
            chances = 2 * np.where(is_mean[i], mean_error[i] / spread, as_sum)
            kind = _kind(is_sum[i], is_mean[i])
            # In sparse data zeros agree as a rule, and so do the values of a column that hardly varies.
            if np.fmin(chances, 1)[rows[i] != 0].prod() < _CHANCES[kind]:
                yield _Suspect(indices[i], kind)

    def _tolerances(
        self, rows: np.ndarray, sums: np.ndarray, counts: np.ndarray | int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Of a sum and of a mean. The row may be rounded, and so may the values that it is made from."""
        unit = _last_place(rows)
        of_sum = unit * np.where(unit < 1, 0.5 + counts**0.5, 0.5) + 1e-4 * abs(sums)
        of_mean = unit * 0.501 + 1e-4 * abs(sums) / counts + 1e-6 * abs(self._first_rows[-1])
        return of_sum, of_mean


def _captioned_rows(captions: Sequence[pa.Array]) -> tuple[list[int], list[int]]:
    """The rows that match `_TOTAL`, and those that match `_STATISTIC`."""
    totals: set[int] = set()
    statistics: set[int] = set()
    for column in map(plain, captions):
        if is_text(column.type):
            rows = np.flatnonzero(matching(column.fill_null(""), f"{_TOTAL}|{_STATISTIC}"))
            totals.update(rows[matching(column.take(rows), _TOTAL)].tolist())
            statistics.update(rows[matching(column.take(rows), _STATISTIC)].tolist())
    return sorted(totals), sorted(statistics)


def _kind(is_sum: np.ndarray, is_mean: np.ndarray) -> str:
    return "sum" if is_sum.sum() >= is_mean.sum() else "mean"


def _last_place(values: np.ndarray) -> np.ndarray:
    """0.01 for 2.25, and 1 for whole numbers."""
    scales = 10.0 ** np.arange(10)
    values = values[..., None]
    return ((np.rint(values * scales) / scales == values) / scales).max(-1)
