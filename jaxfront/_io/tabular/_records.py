"""The grammar of delimited text: RFC 4180, with any delimiter and any line end."""

import re
from collections.abc import Iterator
from typing import NamedTuple

# Atomic groups stand in for possessive ones, which lose their place before Python 3.11.5.
_QUOTED_TEXT = r'(?>[^"]*+(?:""[^"]*+)*)'
_LINE_END = r"\r\n?|\n"


class Record(NamedTuple):
    """One row's cells, and the span of the text that it takes up with its line end."""

    cells: list[str]
    start: int
    end: int


class Grammar:
    """Splits text into records. With `padded`, spaces round a cell are layout and not part of it."""

    def __init__(self, delimiter: str, *, padded: bool = False) -> None:
        self.delimiter = delimiter
        self.padded = padded
        self.padding = "".join(c for c in " \t" if padded and c not in delimiter)
        between = re.escape(delimiter)
        bare = rf"[^{between}\r\n]*+" if len(delimiter) == 1 else rf"(?>(?:(?!{between})[^\r\n])*)"
        pad = f"[{self.padding}]*+" if self.padding else ""
        # Files that never quote still hold cells like `"Weird Al" Live`. A quote that closes on its own
        # line cannot swallow a row, so such a cell is safe to take as it stands.
        harmless = r'(?!")|(?="(?>[^"\r\n]*+(?:""[^"\r\n]*+)*)")'
        self._cell = re.compile(
            rf'{pad}(?:"({_QUOTED_TEXT})"{pad}|(?:{harmless})({bare}))(?:({between})|{_LINE_END})'
        )
        strict = rf'(?:"{_QUOTED_TEXT}"|(?!"){bare})'
        self._strict = re.compile(rf"(?>{strict}(?:{between}{strict})*(?:{_LINE_END}))*")

    def records(self, text: str) -> Iterator[Record]:
        """Yields the records of `text`, up to the first that has an open quote or no line end."""
        cells: list[str] = []
        start = position = 0
        while match := self._cell.match(text, position):
            quoted, bare, more = match.groups()
            cells.append(bare.rstrip(self.padding) if quoted is None else quoted.replace('""', '"'))
            position = match.end()
            if more is None:
                yield Record(cells, start, position)
                cells, start = [], position

    def strict_end(self, text: str) -> int:
        """Returns the length of the leading whole records whose quotes every CSV parser reads alike."""
        if '"' not in text:
            return max(text.rfind("\n"), text.rfind("\r")) + 1
        match = None if self.padded else self._strict.match(text)
        return match.end() if match else 0


def is_blank(cells: list[str]) -> bool:
    """Says whether a row holds nothing but spaces."""
    return not "".join(cells).strip(" \t")
