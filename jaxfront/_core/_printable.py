"""Text as a terminal may be given it."""

import re

# C0, DEL and C1; Unicode's line breaks and its controls of direction; and undecodable bytes of a file's name.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(line: str) -> str:
    r"""Spells out each control character, so that a name can neither steer the terminal nor start a line.

    >>> print(printable("é\x1b[2J\n"))
    é\x1b[2J\n
    """
    return _CONTROL.sub(lambda control: ascii(control[0])[1:-1], line)
