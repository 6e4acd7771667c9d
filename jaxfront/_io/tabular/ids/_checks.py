"""Refuses a column of ids that shows damage, which would merge ids, split them or add one."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spell
from jaxfront._io._messages import shown
from jaxfront._io.tabular._cells import matching

if TYPE_CHECKING:
    import pyarrow as pa

# As a spreadsheet shows a long integer, and as a float that is too long for its digits is printed.
_ROUNDED = (
    r"^-?([0-9]([.,][0-9]{1,5}E\+(0[6-9]|10)|[.,][0-9]{1,9}[eE]\+1[1-5]|"
    r"([eE]\+|[.,][0-9]+[eE]\+?)(1[6-9]|[2-9][0-9]))|[0-9]{17,}\.0+)$"
)
_MISSING = r"(?i)^(#+|#?n/?a|#[a-z]+[!?]|nan|null|none|\\n|<na>)$"
_SPREADSHEET_DIGITS = 15
_FEWEST_ZEROS = 12
_TOTAL = re.compile(r"(?i)\W*(grand |sub-?)?(totale?s?|sum(me|a)?|gesamt|count|all|average|mean)\W*")
_INTEGER = r"^-?[0-9]+(\.0)?$"
_FEWEST_TO_JUDGE = 10
SPACES = " \t\u00a0\ufeff"


def refuse_damaged_ids(codes: np.ndarray, names: pa.Array, label: str) -> None:
    """`names[codes]` is the column."""
    if damage := next(_damage(codes, names, label), None):
        raise InputError(f"{damage}, or take the ids as they are with {spell('ids', 'as_written')}.")


def _damage(codes: np.ndarray, names: pa.Array, label: str) -> Iterator[str]:
    """Yields each sign of damage, with its remedy."""
    import pyarrow.compute as pc

    def is_alone(row: int) -> bool:
        return bool(np.count_nonzero(codes == codes[row]) == 1)

    if rounded := _rounded(names):
        yield (
            f"{label} holds ids such as {shown(rounded)}, which have been rounded as floats, so some may "
            "have merged; export them as integers or text"
        )
    if spaced := _duplicate(names, pc.utf8_trim(names, SPACES)):
        yield (
            f"{label} holds both {shown(spaced)} and {shown(spaced.strip(SPACES))}; count them as one with "
            f"{spell('ids', 'trimmed')}"
        )
    first, last = (names[codes[row]].as_py() for row in (0, -1))
    if _TOTAL.fullmatch(last) and is_alone(-1):
        yield f"the last row has {shown(last)} in {label}; remove that row of totals"
    words = names.filter(~matching(names, _INTEGER))
    are_numbers = len(names) > _FEWEST_TO_JUDGE and len(words) <= 1
    if are_numbers and matching(words, _MISSING).any():
        yield (
            f"{label} holds {shown(str(words[0]))} among numbers, which may stand for many missing ids; "
            "remove those rows"
        )
    if are_numbers and (as_float := _duplicate(names, pc.replace_substring(names, ".0", ""))):
        yield f"{label} holds both {shown(as_float)} and {shown(as_float[:-2])}; export them as integers"
    is_underline = re.fullmatch(r"\s*:?[-=]{3,}:?\s*", first)
    if (is_underline or (are_numbers and not re.search("[0-9]", first))) and is_alone(0):
        yield f"the first row has {shown(first)} in {label}, unlike all others; remove that row of headings"


def _rounded(names: pa.Array) -> str | None:
    import pyarrow.compute as pc

    if (are_rounded := matching(names, _ROUNDED)).any():
        return str(names[are_rounded.argmax()])
    # A spreadsheet that shows all of a long integer's digits has zeros for those that it lost.
    long = names.filter(pc.greater(pc.binary_length(names), _SPREADSHEET_DIGITS))
    if not len(long) or not matching(long, rf"^-?[1-9][0-9]{{{_SPREADSHEET_DIGITS - 1}}}0+$").all():
        return None
    # Round numbers, such as 10^17, end in zeros sooner.
    are_full = matching(long, rf"^-?[0-9]{{{_SPREADSHEET_DIGITS - 1}}}[1-9]0+$")
    zeros = (pc.binary_length(long).to_numpy() - _SPREADSHEET_DIGITS)[are_full].sum()
    return str(long[are_full.argmax()]) if zeros >= _FEWEST_ZEROS else None


def _duplicate(names: pa.Array, cleaned: pa.Array) -> str | None:
    """A name whose `cleaned` form is another of the names."""
    import pyarrow.compute as pc

    differ = pc.not_equal(names, cleaned)
    if not pc.any(differ).as_py():
        return None
    bare = cleaned.filter(differ)  # Only these go into a hash table, and not all the names.
    duplicates = names.filter(differ).filter(pc.is_in(bare, names.filter(pc.is_in(names, bare))))
    return str(duplicates[0]) if len(duplicates) else None
