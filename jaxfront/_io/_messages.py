"""A user's text, cut to fit a message of one line."""

from collections.abc import Sequence

_MOST_LISTED = 20
_SHOWN_CHARACTERS = 40


def shown(text: str) -> str:
    """The start of `text`, in quotes."""
    return repr(text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "...")


def listed(items: Sequence[str]) -> str:
    """The first of `items`, and how many more there are."""
    rest = f" and {len(items) - _MOST_LISTED} more" if len(items) > _MOST_LISTED else ""
    return ", ".join(items[:_MOST_LISTED]) + rest
