"""Reads a log into typed lines, and notes what is wrong with it."""

import io
from collections.abc import Iterator
from pathlib import Path

from jaxfront._core._errors import InputError
from jaxfront.determinism._log._format import (
    FORMAT,
    VERSION,
    Checksum,
    EndLine,
    Header,
    Line,
    Record,
    parse_lines,
    parse_object,
)

# Small enough for the records of a chunk to stay in the processor's caches.
_CHUNK_NBYTES = 2**14
# Keeps a large file that is not a log from being read whole in search of a newline.
_MAX_HEADER_NBYTES = 2**20
_HEADER_START = f'{{"format":"{FORMAT}"'.encode()


class LogReader:
    """Reads a log once, from its start. It notes a flaw instead of giving up.

    Attributes:
        header: None if the file is empty or stops inside its header.
        header_data: the bytes of that line.
        flaw: the first thing found wrong, as words that follow "the log"; None for a sound, finished log.
        is_altered: whether the end line disagrees with the rest of the file.
        has_ended: whether the end line has been read.
        checksum: of the lines read so far.
    """

    def __init__(self, file: io.BufferedReader | io.BufferedRandom, path: Path) -> None:
        self.flaw: str | None = None
        self.is_altered = False
        self.checksum = Checksum()
        self.header_data = file.readline(_MAX_HEADER_NBYTES)
        self.header = self._parse_header(self.header_data, path)
        self._file = file
        self._line_count = 1
        self.has_ended = False

    def lines(self) -> Iterator[tuple[bytes, Line]]:
        """Each sound line between the header and the end line, after its bytes."""
        for chunk in self.chunks():
            yield from self.parse(chunk)

    def chunks(self) -> Iterator[bytes]:
        """The rest of the file, some whole lines at a time. Hand each chunk to `parse` or `skip`."""
        while not self.is_altered and (chunk := self._file.read(_CHUNK_NBYTES) + self._file.readline()):
            # The last line comes alone, since it is the end line, or torn.
            last_line = len(chunk) if self._file.peek(1) else chunk.rfind(b"\n", 0, -1) + 1
            yield from filter(None, (chunk[:last_line], chunk[last_line:]))
        if not self.has_ended:
            self._note("is unfinished: it has no end record")

    def parse(self, chunk: bytes) -> Iterator[tuple[bytes, Line]]:
        """Each sound line of `chunk`. While the caller has one, `checksum` covers all that precedes it."""
        lines = io.BytesIO(chunk).readlines()
        for data, line in zip(lines, parse_lines(lines), strict=True):
            self._line_count += 1
            if self.has_ended:
                self._note_alteration("it goes on after its end record")
            elif not data.endswith(b"\n"):
                self._note(f"is unfinished: its last line, {self._line_count}, is torn")
            elif line is None:
                self._note(f"is damaged: line {self._line_count} cannot be read")
                self.checksum.add(data)
            elif isinstance(line, EndLine):
                self.has_ended = True
                if line != self.checksum.end_line():
                    self._note_alteration("its checksum or record count is wrong")
            else:
                yield data, line
                self.checksum.add(data, type(line) is Record)

    def skip(self, chunk: bytes, *, lines: int, records: int) -> None:
        """Moves past so many whole `lines` before the end line, of which so many are `records`."""
        self._line_count += lines
        self.checksum.add(chunk, records)

    def _note(self, flaw: str) -> None:
        self.flaw = self.flaw or flaw

    def _note_alteration(self, sign: str) -> None:
        self._note(f"was changed after it was written: {sign}")
        self.is_altered = True

    def _parse_header(self, data: bytes, path: Path) -> Header | None:
        if not data.endswith(b"\n") and _HEADER_START.startswith(data[: len(_HEADER_START)]):
            self._note("is torn in its header" if data else "is empty")
            return None
        fields = parse_object(data) or {}
        version = fields.get("version") if fields.get("format") == FORMAT else None
        if isinstance(version, int) and version > VERSION:
            raise InputError(
                f"{path} has log format version {version}, and this jaxfront reads up to {VERSION}; "
                "upgrade jaxfront."
            )
        if version not in range(1, VERSION + 1) or type(fields.get("environment")) is not dict:
            raise InputError(
                f"{path} is not a fingerprint log; give the JSON Lines as the logger wrote them."
            )
        self.checksum.add(data)
        return Header(fields.get("process"), fields.get("processes"), fields["environment"])
