"""Finds a column of ids or timestamps that is not named as a key. It would decide every distance."""

import re
from collections.abc import Sequence

import numpy as np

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


def first_id(top: np.ndarray, names: Sequence[str] | None) -> tuple[int, str] | None:
    """A column of the `top` rows that may be no measurement, and why. Pixels and counts pass."""
    rows, width = top.shape
    if rows < 3 or width < 2:
        return None
    with np.errstate(all="ignore"):
        top = top.astype(np.float64)
        least, most, spreads = top.min(0), top.max(0), top.std(0)
        whole = (top == np.rint(top)).all(0) & (least > -(2.0**64)) & (most < 2.0**64)
        # Seconds from 2001 to 2039, or their thousandths, millionths or billionths.
        is_time = np.any([(least > unit) & (most < 2.2 * unit) for unit in (1e9, 1e12, 1e15, 1e18)], axis=0)
        if not (whole | is_time).any():
            return None
        distinct = 1 + np.count_nonzero(np.diff(np.sort(top, axis=0), axis=0), axis=0)
        is_unique = whole & (distinct == rows)
        is_wide = spreads >= np.median(spreads)
        is_first = np.arange(width) == 0
        is_alone = whole & (whole.sum() == 1)
        counts = is_unique & (most - least == rows - 1)
        # Amounts are mostly small, with a few large ones. Ids fill their range.
        is_even = (top.mean(0) - least > 0.3 * (most - least)) & (rows >= 8)
        is_telling = (rows >= 20) | (least >= 100)  # A few ages may well all differ.
        leads = _lead(spreads)
        reasons = {
            "counts the rows": counts & is_wide & (rows >= 12) & (not counts.all()),
            "has the size of ids or timestamps": (
                (whole | is_time) & (least >= 1e3) & (most < 3 * least) & (_lead(abs(top).max(0)) >= 1000)
            ),
            "holds whole numbers that would decide every distance": (
                (
                    whole
                    & is_even
                    & (leads >= 100)
                    & (most >= np.where(is_first, 100, 1e3))
                    & (is_first | is_alone)
                )
                | (whole & (most >= 1e5) & (leads >= np.where(is_even, 1e4, 1e5)))
            ),
            "holds distinct whole numbers, unlike the others": (
                is_first & is_alone & is_unique & is_wide & (is_even | (not names)) & is_telling
            ),
        }
    if any(np.array_equal(top[:, 0], np.arange(rows) + first) for first in (0, 1)) and (
        is_alone[0] or rows >= 8
    ):
        return 0, "counts the rows"
    for index in map(int, np.flatnonzero(whole | is_time)):
        name = _words(names[index]) if names else ""
        if _MEASURE_NAME.fullmatch(name) and not _ID_NAME.fullmatch(name.replace("paid", "")):
            continue
        if reason := next((reason for reason, columns in reasons.items() if columns[index]), None):
            return index, reason
        is_named = _ID_NAME.fullmatch(name) or _TIME_NAME.fullmatch(name)
        if is_named and (counts[index] or (is_wide[index] and most[index] >= 100 and distinct[index] > 2)):
            return index, "is named like an id or a time"
    return None


def _lead(sizes: np.ndarray) -> np.ndarray:
    """For each of the few largest, the greatest factor between two neighbours in size from there down."""
    order = np.argsort(-sizes)[: _MOST_IDS + 1]
    order = order[sizes[order] > 0]
    factors = sizes[order[:-1]] / sizes[order[1:]]
    leads = np.ones(len(sizes))
    leads[order[:-1]] = np.maximum.accumulate(factors[::-1])[::-1]
    return leads


def _words(name: str) -> str:
    """`account no` for `AccountNo.`"""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))
