"""Finds a row that sums or averages the others, as in a spreadsheet. It would be a cluster of its own."""

from collections.abc import Iterator

import numpy as np

LABEL = r"(?i)^\W*((grand|sub)\W?)?(totals?|sum|summe|gesamt|mean|average|avg|all)\b|\b(total|average)\W*$"
STATISTIC = r"(?i)^\W*((grand )?total|sum|count|mean|average|median|std)\W*$"
FOOTER_ROWS = 8  # A sum may have a mean, a median and so on beneath it.
_MOST_LABELLED = 1000
# A row is refused if data would fit so well by chance less often than this.
_CHANCES = {"sum": 2e-2, "mean": 1e-4}


class Totals:
    """Is shown a file's rows in order, and keeps only their sums and the rows that could be totals."""

    def __init__(self, width: int) -> None:
        self._rows = 0
        self._sums = np.zeros(width)
        self._first = np.empty((0, width))
        self._last = np.empty((0, width))
        self._group = (0, self._sums)  # The rows and their sums, up to the last labelled row.
        self._labelled: list[tuple[int, str]] = []
        self._first_named: int | None = None

    @np.errstate(all="ignore")
    def add(self, rows: np.ndarray, labelled: list[int], named: list[int]) -> None:
        """`labelled` and `named` index the rows that have text that matches `LABEL` and `STATISTIC`."""
        if self._first_named is None and named:
            self._first_named = self._rows + named[0]
        if not self._rows:
            self._first = rows[:200].astype(np.float64)
        done, sums = 0, self._sums
        for index in labelled[:_MOST_LABELLED]:
            sums = sums + rows[done:index].sum(0, dtype=np.float64)
            done, row = index, rows[index].astype(np.float64)
            for start, before in (self._group, (0, 0.0)):
                if (count := self._rows + index - start) and (
                    kind := self._labelled_kind(row, sums - before, count)
                ):
                    self._labelled.append((self._rows + index, kind))
            self._group = (self._rows + index + 1, sums + row)
        self._rows += len(rows)
        self._sums = self._sums + rows.sum(0, dtype=np.float64)
        self._last = np.concatenate([self._last, rows[-FOOTER_ROWS:]])[-FOOTER_ROWS:]

    @np.errstate(all="ignore")
    def found(self) -> tuple[int, str] | None:
        """The first such row's index, and "sum", "mean" or, if only its name says so, "summary"."""
        found = [*self._labelled, *self._unlabelled()]
        if self._first_named and self._rows - self._first_named <= min(FOOTER_ROWS, self._first_named):
            found.append((self._first_named, "summary"))
        return min(found, default=None)

    def _labelled_kind(self, row: np.ndarray, sums: np.ndarray, count: int) -> str | None:
        """What `row` is to the `count` rows that have these `sums`. Most of its columns must fit."""
        sum_error, mean_error = self._errors(row, sums, count)
        is_sum, is_mean = abs(row - sums) <= sum_error, abs(row - sums / count) <= mean_error
        fits = 2 * ((is_sum | is_mean) & (row != 0)).sum() > np.count_nonzero(row)
        return _kind(is_sum, is_mean) if fits else None

    def _unlabelled(self) -> Iterator[tuple[int, str]]:
        """The first row against all others, and each of the last against those above it."""
        last = self._last[::-1]
        rows = np.concatenate([self._first[:1], last])
        sums = self._sums - np.concatenate([self._first[:1], last.cumsum(0)])
        indices = [0, *range(self._rows - 1, self._rows - 1 - len(last), -1)]
        counts = np.array([self._rows - 1, *indices[1:]])[:, None]
        means = sums / counts
        sum_error, mean_error = self._errors(rows, sums, counts)
        is_sum, is_mean = abs(rows - sums) <= sum_error, abs(rows - means) <= mean_error
        for i in np.flatnonzero(((is_sum | is_mean) & (counts >= 3)).all(1)):
            spread = self._first.std(0)
            as_sum = sum_error[i] / np.maximum(spread, abs(sums[i] - means[i]))
            chances = 2 * np.where(is_mean[i], mean_error[i] / spread, as_sum)
            kind = _kind(is_sum[i], is_mean[i])
            # In sparse data zeros agree as a rule, and so do the values of a column that hardly varies.
            if np.fmin(chances, 1)[rows[i] != 0].prod() < _CHANCES[kind]:
                yield indices[i], kind

    def _errors(
        self, rows: np.ndarray, sums: np.ndarray, counts: np.ndarray | int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Of a sum and of a mean. The row may be rounded, and so may the values that it is made from."""
        unit = _last_place(rows)
        sum_error = unit * np.where(unit < 1, 0.5 + counts**0.5, 0.5) + 1e-4 * abs(sums)
        return sum_error, unit * 0.501 + 1e-4 * abs(sums) / counts + 1e-6 * abs(self._first[-1])


def _kind(is_sum: np.ndarray, is_mean: np.ndarray) -> str:
    return "sum" if is_sum.sum() >= is_mean.sum() else "mean"


def _last_place(values: np.ndarray) -> np.ndarray:
    """0.01 for 2.25, and 1 for whole numbers."""
    scales, values = 10.0 ** np.arange(10), values[..., None]
    return ((np.rint(values * scales) / scales == values) / scales).max(-1)
