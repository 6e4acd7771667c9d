"""Finds a row that sums or averages the others, as in a spreadsheet. It would be a cluster of its own."""

from collections.abc import Iterator

import numpy as np

LABEL = r"(?i)^\W*((grand|sub)\W?)?(totals?|sum|summe|gesamt|mean|average|avg|all)\b|\b(total|average)\W*$"
_FOOTER_ROWS = 6  # A sum may have a mean, a median and so on beneath it.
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

    @np.errstate(all="ignore")
    def add(self, rows: np.ndarray, labelled: np.ndarray) -> None:
        """`labelled` are the indices of rows that have a cell of text that matches `LABEL`."""
        if not self._rows:
            self._first = rows[:200].astype(np.float64)
        done, sums = 0, self._sums
        for index in map(int, labelled[:_MOST_LABELLED]):
            sums = sums + rows[done:index].sum(0, dtype=np.float64)
            done, row = index, rows[index].astype(np.float64)
            for start, before in (self._group, (0, 0.0)):
                if kind := self._kind(row, sums - before, self._rows + index - start, is_labelled=True):
                    self._labelled.append((self._rows + index, kind))
            self._group = (self._rows + index + 1, sums + row)
        self._rows += len(rows)
        self._sums = self._sums + rows.sum(0, dtype=np.float64)
        self._last = np.concatenate([self._last, rows[-_FOOTER_ROWS:]])[-_FOOTER_ROWS:]

    @np.errstate(all="ignore")
    def found(self) -> tuple[int, str] | None:
        """The first such row's index, and "sum" or "mean"."""
        return min([*self._labelled, *self._unlabelled()], default=None)

    def _unlabelled(self) -> Iterator[tuple[int, str]]:
        if kind := self._kind(self._first[0], self._sums - self._first[0], self._rows - 1):
            yield 0, kind
        sums = self._sums
        for count, row in zip(range(self._rows - 1, 0, -1), self._last[::-1], strict=False):
            sums = sums - row
            if kind := self._kind(row, sums, count):
                yield count, kind

    def _kind(
        self, row: np.ndarray, sums: np.ndarray, count: int, *, is_labelled: bool = False
    ) -> str | None:
        """What `row` is to the `count` rows that have these `sums`. Each column may be either."""
        if count < (1 if is_labelled else 3):
            return None
        # The row may be rounded, and so may the values of which it is the sum.
        unit = _last_place(row)
        sum_error = unit * np.where(unit < 1, 0.5 + count**0.5, 0.5) + 1e-4 * abs(sums)
        mean_error = unit * 0.501 + 1e-4 * abs(sums) / count + 1e-6 * abs(self._first[-1])
        is_sum = abs(row - sums) <= sum_error
        is_mean = abs(row - sums / count) <= mean_error
        kind = "sum" if is_sum.sum() >= is_mean.sum() else "mean"
        fits = is_sum | is_mean
        if is_labelled:
            return kind if 2 * (fits & (row != 0)).sum() > np.count_nonzero(row) else None
        if not fits.all():
            return None
        spread = self._first.std(0)
        chances = np.where(
            is_mean, 2 * mean_error / spread, 2 * sum_error / np.maximum(spread, abs(sums - sums / count))
        )
        # In sparse data zeros agree as a rule, and so do the values of a column that hardly varies.
        return kind if np.fmin(chances, 1)[row != 0].prod() < _CHANCES[kind] else None


def _last_place(values: np.ndarray) -> np.ndarray:
    """0.01 for 2.25, and 1 for whole numbers."""
    places = np.zeros(len(values))
    for decimals in range(9, -1, -1):
        places[np.round(values, decimals) == values] = 10.0**-decimals
    return places
