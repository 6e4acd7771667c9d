"""A run's log, in one file or in one for each process, as the stream of records that `diff` pairs up."""

import bisect
import contextlib
import heapq
import io
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from jaxfront._core._errors import InputError
from jaxfront.determinism._diff._fastdeploy import FastDeployReader, comparable_batches, fastdeploy_basis
from jaxfront.determinism._diff._inputs import Inputs
from jaxfront.determinism._diff._pairing import Labelled
from jaxfront.determinism._diff._results import Basis
from jaxfront.determinism._diff._rows import Row, range_row_of, row_of
from jaxfront.determinism._diff._scanner import Block, Scanner
from jaxfront.determinism._log._file import find_logs, log_name
from jaxfront.determinism._log._format import BatchLine, Environment, EnvironmentLine, Record, role
from jaxfront.determinism._log._reader import LogReader
from jaxfront.determinism._log._secret import Key


class Source(contextlib.ExitStack):
    """Open until its `with` block ends. What it says of the log is complete once its records are used up.

    Attributes:
        basis: "digest" for our own logs, and what a file of FastDeploy's holds otherwise.
        count: the number of records yielded.
        environments: each environment that the run has had, in order.
        inputs: what its batch lines say.
    """

    def __init__(self, path: Path, scanner: Scanner) -> None:
        super().__init__()
        self.path = path
        self.basis: Basis = "digest"
        self.count = 0
        self.environments: list[Environment] = []
        self.inputs = Inputs()
        self._scanner = scanner
        self._readers: dict[Path, LogReader] = {}
        self._fastdeploy: FastDeployReader | None = None
        # Each record that is of another process than the one before: its number, and its process.
        self._process_changes: list[tuple[int, int]] = []
        paths = _files_of(path)
        self.file_count = len(paths)
        self._is_by_process = paths[0] not in (path, path / log_name())
        try:
            for member in paths:
                file = self._open(member)
                if member == path and (basis := fastdeploy_basis(file.peek())):
                    self.basis = basis
                    self._fastdeploy = FastDeployReader(file, basis)
                else:
                    self._readers[member] = LogReader(file, member)
        except BaseException:
            self.close()
            raise

    def records(self, other_file_count: int) -> Iterator[Labelled]:
        """The records by step, to be paired with those of a log of so many files.

        Every process records a global array alike. So against a run of more processes, this one's records of
        whole tensors come again for each further process, unless files of its own run are missing.
        """
        parts = [
            self._own_blocks(reader, _process_of(path) if self._is_by_process else 0)
            for path, reader in self._readers.items()
        ]
        headers = [reader.header for reader in self._readers.values()]
        if headers and all(header and header.processes == self.file_count for header in headers):
            parts += [self._repeated_blocks(process) for process in range(self.file_count, other_file_count)]
        streams = [itertools.chain.from_iterable(blocks) for blocks in parts]
        return streams[0] if len(streams) == 1 else heapq.merge(*streams, key=lambda each: int(each[2].step))

    def batches(self, basis: Basis, key: Key | None) -> Iterator[Labelled]:
        """For a comparison with FastDeploy: a record for each batch's tensor. `key` decrypts our argmax."""
        if self.file_count > 1:
            raise InputError(
                f"{self.path} holds a log for each process; give one to compare with FastDeploy's."
            )
        if self._fastdeploy:
            batches = self._fastdeploy.batches()
        else:
            (reader,) = self._readers.values()
            batches = comparable_batches(reader, self.path, basis, key)
        for number, record in batches:
            self.count += 1
            yield f"{number} {role(record.tensor)}", self.count, row_of(record)

    def process_of(self, number: int) -> int:
        """The process whose record has this number."""
        change = bisect.bisect(self._process_changes, number, key=lambda each: each[0]) - 1
        return self._process_changes[change][1]

    def flaw(self) -> str | None:
        """The first thing that is wrong with the log, as words that follow "the log"."""
        if self._fastdeploy and self._fastdeploy.flaw:
            return self._fastdeploy.flaw
        for path, reader in self._readers.items():
            if reader.flaw:
                return f"{reader.flaw} ({path.name})" if self._is_by_process else reader.flaw
        if self._is_by_process and (flaw := self._flaw_of_the_set()):
            return flaw
        return None if self.count else "is empty: it holds no records"

    def _flaw_of_the_set(self) -> str | None:
        """Whether the files, each of which is sound, are those of all processes of one run."""
        for number, (path, reader) in enumerate(self._readers.items()):
            assert reader.header is not None
            if reader.header.processes != self.file_count:
                return (
                    f"has the files of {self.file_count} processes, and its run had {reader.header.processes}"
                )
            if path.name != log_name(number):
                return f"lacks {log_name(number)}"
            if reader.header.process != number:
                return f"has the file of process {reader.header.process} as {path.name}"
        return None

    def _open(self, path: Path) -> io.BufferedReader:
        try:
            return self.enter_context(path.open("rb"))
        except OSError as error:
            raise InputError(f"{path} cannot be read ({error.strerror}); give the path of a log.") from error

    def _own_blocks(self, reader: LogReader, process: int) -> Iterator[list[Labelled]]:
        if reader.header is None:
            return
        # The first process speaks for the run.
        environments = self.environments if process == 0 else []
        environments.append(reader.header.environment)
        for rows, ranges in self._blocks(reader, environments):
            self.inputs.add(ranges)
            yield self._labelled(rows, process)

    def _repeated_blocks(self, process: int) -> Iterator[list[Labelled]]:
        """The records of whole tensors from one of the files, as if `process` had written them."""
        path = list(self._readers)[process % self.file_count]
        for rows, _ in self._blocks(LogReader(self._open(path), path), []):
            yield self._labelled([row for row in rows if not row.request], process)

    def _blocks(self, reader: LogReader, environments: list[Environment]) -> Iterator[Block]:
        """What each chunk of the file holds. The environments in which the run resumed go into the list."""
        for chunk in reader.chunks():
            if not reader.has_ended and (scanned := self._scanner.scan(chunk)):
                block, line_count = scanned
                reader.skip(chunk, lines=line_count, records=len(block.rows))
                yield block
                continue
            block = Block([], [])
            for _, line in reader.parse(chunk):
                if isinstance(line, Record):
                    block.rows.append(row_of(line))
                elif isinstance(line, BatchLine):
                    block.ranges.extend(map(range_row_of, line.inputs))
                elif isinstance(line, EnvironmentLine):
                    environments.append(line.environment)
            yield block

    def _labelled(self, rows: list[Row], process: int) -> list[Labelled]:
        start = self.count
        self.count += len(rows)
        if not self._process_changes or self._process_changes[-1][1] != process:
            self._process_changes.append((start, process))
        # A request's step, stage and process depend on its batch, so they are no part of its label.
        return [
            (f"{row.request} {row.position} {row.tensor}", number, row)
            if row.request
            else (f"@{process} {row.step} {row.stage} {row.tensor}", number, row)
            for number, row in enumerate(rows, start)
        ]


@contextlib.contextmanager
def open_both(
    path_a: str | os.PathLike[str], path_b: str | os.PathLike[str]
) -> Iterator[tuple[Source, Source]]:
    scanner = Scanner()
    with Source(Path(path_a), scanner) as a, Source(Path(path_b), scanner) as b:
        yield a, b


def _process_of(path: Path) -> int:
    number = path.stem.rpartition("-")[2]
    return int(number) if number.isdecimal() else 0


def _files_of(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    paths = find_logs(path)
    if len(paths) > 1 and paths[0].name == log_name():
        raise InputError(f"{path} holds both {paths[0].name} and {paths[1].name}; give the path of one log.")
    return paths or [path / log_name()]
