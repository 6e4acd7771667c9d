"""Finds a column of ids or timestamps that is not named as a key. It would decide every distance.

Such a column counts the rows, dwarfs the others with whole numbers, or has a name like `account_no`. Pixels
and counts pass, and so does a column that is named as a measurement.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxfront._io.tabular._meanings import name_words

_ID_NAME = re.compile(
    r"(.* )?(account|acct|number|num|no|nr|code|zip|zipcode|postcode|phone|serial|sku|isbn|ean|upc|hash|pk"
    r"|ids|user|customer|item|product|row|\w{3,}id)|id .*"
)
_TIME_NAME = re.compile(r"(.* )?(timestamp|datetime|date|epoch|unixtime|ts)( .*)?|.* at")
_MEASURE_NAME = re.compile(
    r"(.* )?(n|(num|number|no) \w+|counts?|total|sum|amount|value|price|cost|income|salary|revenue|sales"
    r"|spend|balance|paid|population|pop|gdp|area|size|volume|bytes|views|clicks"
    r"|visits|followers|duration)( .*)?"
)
_MOST_IDS = 4  # Columns of ids in one table, which hide each other's size.


class Suspect(NamedTuple):
    column: int
    reason: str


class _Column(NamedTuple):
    """What the first `rows` of a column show.

    Attributes:
        is_wide: Whether its spread is at least the median column's.
        is_even: Whether its values fill their range, as ids do. Amounts are mostly small, with a few large.
        is_only_whole: Whether it alone holds whole numbers.
        size_lead: How many times larger its values are than the other columns'.
        spread_lead: The same for their spread.
    """

    rows: int
    least: float
    most: float
    distinct: int
    is_whole: bool
    is_wide: bool
    is_even: bool
    is_only_whole: bool
    size_lead: float
    spread_lead: float

    @property
    def is_unique(self) -> bool:
        return self.is_whole and self.distinct == self.rows

    @property
    def is_counter(self) -> bool:
        """Whether it holds consecutive whole numbers, in any order."""
        return self.is_unique and self.most - self.least == self.rows - 1


def first_suspect(top: np.ndarray, names: Sequence[str] | None) -> Suspect | None:
    """A column of the `top` rows that may be no measurement, and why."""
    rows, width = top.shape
    if rows < 3 or width < 2:
        return None
    columns = _candidates(top)
    is_row_number = any(np.array_equal(top[:, 0], np.arange(rows) + first) for first in (0, 1))
    if is_row_number and (columns[0].is_only_whole or rows >= 8):
        return Suspect(0, "counts the rows")
    all_count = len(columns) == width and all(column.is_counter for column in columns.values())
    for index, column in columns.items():
        name = " ".join(name_words(names[index])) if names else ""
        if _MEASURE_NAME.fullmatch(name) and not _ID_NAME.fullmatch(name.replace("paid", "")):
            continue
        if column.is_counter and column.is_wide and rows >= 12 and not all_count:
            return Suspect(index, "counts the rows")
        if column.least >= 1e3 and column.most < 3 * column.least and column.size_lead >= 1000:
            return Suspect(index, "has the size of ids or timestamps")
        if _dwarfs_the_others(column, is_first=index == 0):
            return Suspect(index, "holds whole numbers that would decide every distance")
        if index == 0 and _is_like_a_primary_key(column, has_header=bool(names)):
            return Suspect(index, "holds distinct whole numbers, unlike the others")
        matters = column.is_counter or (column.is_wide and column.most >= 100 and column.distinct > 2)
        if matters and (_ID_NAME.fullmatch(name) or _TIME_NAME.fullmatch(name)):
            return Suspect(index, "is named like an id or a time")
    return None


def _dwarfs_the_others(column: _Column, *, is_first: bool) -> bool:
    """It takes less of a lead where ids are likely: in the first column, or the only one of whole numbers."""
    if not column.is_whole:
        return False
    if column.most >= 1e5 and column.spread_lead >= (1e4 if column.is_even else 1e5):
        return True
    is_likely = column.most >= 100 if is_first else column.is_only_whole and column.most >= 1e3
    return is_likely and column.is_even and column.spread_lead >= 100


def _is_like_a_primary_key(column: _Column, *, has_header: bool) -> bool:
    is_telling = column.rows >= 20 or column.least >= 100  # A few ages may well all differ.
    stands_out = column.is_only_whole and column.is_unique and column.is_wide
    return is_telling and stands_out and (column.is_even or not has_header)


@np.errstate(all="ignore")
def _candidates(top: np.ndarray) -> dict[int, _Column]:
    """The columns of whole numbers or of Unix times, by index."""
    top = top.astype(np.float64)
    least, most = top.min(0), top.max(0)
    is_whole = (top == np.rint(top)).all(0) & (least > -(2.0**64)) & (most < 2.0**64)
    # Seconds from 2001 to 2039, or their thousandths, millionths or billionths.
    is_time = np.any([(least > unit) & (most < 2.2 * unit) for unit in (1e9, 1e12, 1e15, 1e18)], axis=0)
    indices = np.flatnonzero(is_whole | is_time)
    if not len(indices):
        return {}
    spreads = top.std(0)
    facts = {
        "least": least,
        "most": most,
        "distinct": 1 + np.count_nonzero(np.diff(np.sort(top, axis=0), axis=0), axis=0),
        "is_whole": is_whole,
        "is_wide": spreads >= np.median(spreads),
        "is_even": (top.mean(0) - least > 0.3 * (most - least)) & (len(top) >= 8),
        "is_only_whole": is_whole & (is_whole.sum() == 1),
        "size_lead": _lead(abs(top).max(0)),
        "spread_lead": _lead(spreads),
    }
    lists = {name: values.tolist() for name, values in facts.items()}
    return {i: _Column(len(top), **{name: lists[name][i] for name in lists}) for i in indices.tolist()}


def _lead(sizes: np.ndarray) -> np.ndarray:
    """For each of the few largest, the greatest factor between two neighbours in size from there down."""
    order = np.argsort(-sizes)[: _MOST_IDS + 1]
    order = order[sizes[order] > 0]
    factors = sizes[order[:-1]] / sizes[order[1:]]
    leads = np.ones(len(sizes))
    leads[order[:-1]] = np.maximum.accumulate(factors[::-1])[::-1]
    return leads
