"""Refuses a column of ids that shows damage, which would merge ids, split them or add one."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import numpy as np

from jaxfront._errors import InputError
from jaxfront._io.tabular._columns import shown
from jaxfront._spelling import spell

if TYPE_CHECKING:
    import pyarrow as pa

# As a spreadsheet shows a long integer, and as a float that is too long for its digits is printed.
_ROUNDED = r"^-?([0-9]([.,][0-9]{1,9}[eE]\+1[1-5]|([.,][0-9]+)?[eE]\+(1[6-9]|[2-9][0-9]))|[0-9]{17,}\.0+)$"
_SPREADSHEET_DIGITS, _FEWEST_ZEROS = 15, 12
_TOTAL = re.compile(r"(?i)\W*(grand |sub-?)?(totale?s?|sum(me|a)?|gesamt|count|all|average|mean)\W*")
_INTEGER = r"^-?[0-9]+$"
SPACES = " \t\u00a0\ufeff"


def matching(names: pa.Array, pattern: str) -> np.ndarray:
    import pyarrow.compute as pc

    return pc.match_substring_regex(names, pattern).to_numpy(zero_copy_only=False)


def refuse_damaged_ids(codes: np.ndarray, names: pa.Array, label: str) -> None:
    """`names[codes]` is the column."""
    as_written = f"or take the ids as they are with {spell('ids', 'as_written')}."
    if (rounded := _rounded(names)) is not None:
        raise InputError(
            f"{label} holds ids such as {shown(rounded)}, which have been rounded as floats, so some may "
            f"have merged; export them as integers or text, {as_written}"
        )
    if (spaced := _spaced_twin(names)) is not None:
        raise InputError(
            f"{label} holds both {shown(spaced)} and {shown(spaced.strip(SPACES))}; count them as one with "
            f"{spell('ids', 'trimmed')}, {as_written}"
        )
    first, last = (names[codes[row]].as_py() for row in (0, -1))
    if _TOTAL.fullmatch(last) and np.count_nonzero(codes == codes[-1]) == 1:
        raise InputError(
            f"the last row has {shown(last)} in {label}; remove that row of totals, {as_written}"
        )
    is_lone_word = not re.search("[0-9]", first) and np.count_nonzero(codes == codes[0]) == 1
    if is_lone_word and len(names) > 10 and matching(names[1:], _INTEGER).all():
        raise InputError(
            f"the first row has {shown(first)} in {label}, and all others have numbers; remove that row of "
            f"headings, {as_written}"
        )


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


def _spaced_twin(names: pa.Array) -> str | None:
    import pyarrow.compute as pc

    trimmed = pc.utf8_trim(names, SPACES)
    are_spaced = pc.not_equal(names, trimmed)
    if not pc.any(are_spaced).as_py():
        return None
    bare = trimmed.filter(are_spaced)  # Only these go into a hash table, and not all the names.
    twins = names.filter(are_spaced).filter(pc.is_in(bare, names.filter(pc.is_in(names, bare))))
    return str(twins[0]) if len(twins) else None
