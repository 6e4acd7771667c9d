"""The diff's fast path: two patterns cut up the lines that are spelled as a `Recorder` spells them.

A parser would be plainer, but parsing is most of a diff's time. With `json` and typed records, the diff of
two long logs that differ throughout takes nearly twice as long. `pyarrow.json` needs more memory than the
rest of the diff, and refuses our columns of mixed types, such as request ids.

Any other chunk of lines goes to the parser, which gives the same rows. The patterns pass some damage that it
would not; the checksum, or the lack of one, then reports the log.
"""

import collections
import itertools
import re
from typing import NamedTuple, TypeAlias

from jaxfront.determinism._diff._rows import RangeRow, Row
from jaxfront.determinism._log._format import KEY_PATTERN

# Classes that exclude one character are the fastest. A match across lines upsets the counts in `_scan`.
_TEXT = r'"[^"]*+"'
_WHOLE = r"[0-9]{1,18}+"
_ID = rf"{_TEXT}|-?[0-9]++"
# A group for each field of a `Row`.
_RECORD = re.compile(
    rf'\n\{{"step":({_WHOLE}),'
    rf'(?:"stage":({_TEXT}),)?+'
    rf'"tensor":({_TEXT}),'
    rf'("dtype":[^]]++\]),'
    rf'(?:"request":({_ID}),)?+'
    rf'(?:"position":({_WHOLE}),)?+'
    rf'"digest":({_TEXT}),'
    rf'("sum":[^,]++,"max":[^,]++|"figures":{_TEXT}),'
    rf'"argmax":({_WHOLE}|{_TEXT})'
    rf'(?:,"key":"({KEY_PATTERN})")?+'
    rf'(?:,"md5":{_TEXT})?+\}}(?=\n)'
)
# A group for each field of a `RangeRow`.
_RANGE = re.compile(
    rf'\{{"request":({_ID}),"stage":{_TEXT},"start":({_WHOLE}),"stop":({_WHOLE}),"digest":"([0-9a-f]{{16}})"'
    rf'(?:,"key":"({KEY_PATTERN})"|,"tokens":(\[[^]]*+\]))?+\}}'
)
# How many chunks one log may be ahead of the other and still save it the work.
_REMEMBERED_CHUNKS = 2


class Block(NamedTuple):
    """What a chunk of a log holds."""

    rows: list[Row]
    ranges: list[RangeRow]


# A block, and its number of lines.
_Scanned: TypeAlias = tuple[Block, int]


class Scanner:
    """Serves both logs of a diff. Where they have the same bytes, those are scanned once."""

    def __init__(self) -> None:
        self._recent: collections.deque[tuple[bytes, _Scanned | None]] = collections.deque(
            maxlen=_REMEMBERED_CHUNKS
        )

    def scan(self, chunk: bytes) -> _Scanned | None:
        """None unless each line is a record or a batch line that the patterns match."""
        for earlier, scanned in self._recent:
            if chunk == earlier:
                return scanned
        scanned = _scan(chunk)
        self._recent.append((chunk, scanned))
        return scanned


def _scan(chunk: bytes) -> _Scanned | None:
    if not (chunk.isascii() and chunk.endswith(b"\n")):
        return None
    text = "\n" + chunk.decode()
    records = _RECORD.findall(text)
    ranges = []
    line_count = chunk.count(b"\n")
    if other_lines := line_count - len(records):
        ranges = _RANGE.findall(text)
        if other_lines != text.count('\n{"kind":"batch",') or len(ranges) != text.count('{"request":'):
            return None
    # As `Row._make`, without a call of Python code for each.
    return Block(list(map(tuple.__new__, itertools.repeat(Row), records)), ranges), line_count
