"""A run's log, in one file or in one for each process, as the stream of records that `diff` pairs up."""

import bisect
import contextlib
import heapq
import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, TypeAlias

from jaxfront._core._errors import InputError
from jaxfront.determinism._diff._fastdeploy import FastDeployReader, fastdeploy_basis
from jaxfront.determinism._diff._inputs import Inputs
from jaxfront.determinism._diff._rows import POSITION, REQUEST, STAGE, STEP, TENSOR, Row, blocks, row_of
from jaxfront.determinism._diff._size import as_float32
from jaxfront.determinism._log._format import Line, LogReader, log_name, role
from jaxfront.determinism._log._secret import Key

# What decides whether two records agree.
Basis: TypeAlias = Literal["digest", "md5", "figures", "results"]
# The key that a record shares with its partner in the other log, its number in its own log, and its row.
Keyed: TypeAlias = tuple[str, int, Row]


class Source(contextlib.ExitStack):
    """Open until its `with` block ends. What it says of the log is complete once `records` is used up.

    Attributes:
        basis: "digest" for our own logs, and what a file of FastDeploy's holds otherwise.
        count: the number of records yielded.
        environments: each environment that the run has had, in order.
        inputs: what its batch lines say.
    """

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path, self.count = path, 0
        self.basis: Basis = "digest"
        self.environments: list[Line] = []
        self.inputs = Inputs()
        self._readers: list[Any] = []
        self._paths = _log_paths(path)
        self._block_starts: list[tuple[int, int]] = []  # Each with its process.
        try:
            for member in self._paths:
                self._open(member)
        except BaseException:
            self.close()
            raise

    @property
    def files(self) -> int:
        return len(self._paths)

    def records(self, basis: Basis, other_files: int = 1, key: Key | None = None) -> Iterator[Keyed]:
        """The records, by step. For a comparison with FastDeploy, there is one for each batch's tensor.

        Every process records a global array alike. So against a run of more processes, this one's records of
        whole tensors come again for each further process, unless files of its own run are missing. `key` is
        the user's own, which decrypts the argmax of a batch.
        """
        if basis != "digest":
            return self._batches(basis, key)
        numbers = [_process_of(path) if path != self.path else 0 for path in self._paths]
        parts = [self._blocks(reader, n) for n, reader in zip(numbers, self._readers, strict=True)]
        if all(reader.header and reader.header.get("processes") == self.files for reader in self._readers):
            parts += [self._stand_in(process) for process in range(self.files, other_files)]
        streams = list(map(itertools.chain.from_iterable, parts))
        return (
            streams[0] if len(streams) == 1 else heapq.merge(*streams, key=lambda keyed: int(keyed[2][STEP]))
        )

    def process_of(self, number: int) -> int:
        """The process whose record has this number."""
        return self._block_starts[bisect.bisect(self._block_starts, number, key=lambda each: each[0]) - 1][1]

    def flaw(self) -> str | None:
        """The first thing that is wrong with the log, as words that follow "the log"."""
        by_process = self._paths[0].name != log_name() and self._paths != [self.path]
        for path, reader in zip(self._paths, self._readers, strict=True):
            if reader.flaw:
                return f"{reader.flaw} ({path.name})" if by_process else reader.flaw
        for number, (path, reader) in enumerate(zip(self._paths, self._readers, strict=True)):
            if not by_process:
                break
            if (processes := reader.header.get("processes")) != self.files:
                return f"has the files of {self.files} processes, and its run had {processes}"
            if path.name != log_name(number):
                return f"lacks {log_name(number)}"
            if (writer := reader.header.get("process")) != number:
                return f"has the file of process {writer} as {path.name}"
        return None if self.count else "is empty: it holds no records"

    def _open(self, path: Path) -> None:
        try:
            file: io.BufferedReader = self.enter_context(path.open("rb"))
        except OSError as error:
            raise InputError(f"{path} cannot be read ({error.strerror}); give the path of a log.") from error
        if path == self.path and (basis := fastdeploy_basis(file.peek())):
            self.basis = basis
            self._readers.append(FastDeployReader(file, basis))
        else:
            self._readers.append(LogReader(file, path))

    def _blocks(self, reader: LogReader, process: int) -> Iterator[list[Keyed]]:
        if reader.header is None:
            return
        environments = [] if process else self.environments
        environments.append(reader.header["environment"])
        for rows, inputs, resumed in blocks(reader):
            self.inputs.add(inputs)
            environments += resumed
            yield self._keyed(rows, process)

    def _stand_in(self, process: int) -> Iterator[list[Keyed]]:
        path = self._paths[process % self.files]
        for rows, _, _ in blocks(LogReader(self.enter_context(path.open("rb")), path)):
            yield self._keyed([row for row in rows if not row[REQUEST]], process)

    def _keyed(self, rows: list[Row], process: int) -> list[Keyed]:
        start = self.count
        self.count += len(rows)
        self._block_starts.append((start, process))
        # A request's step, stage and process depend on its batch, so they are no part of its key.
        return [
            (f"{row[REQUEST]} {row[POSITION]} {row[TENSOR]}", number, row)
            if row[REQUEST]
            else (f"@{process} {row[STEP]} {row[STAGE]} {row[TENSOR]}", number, row)
            for number, row in enumerate(rows, start)
        ]

    def _batches(self, basis: Basis, key: Key | None) -> Iterator[Keyed]:
        """FastDeploy numbers nothing, so the nth logits of one log go with the nth of the other."""
        if len(self._readers) > 1:
            raise InputError(
                f"{self.path} holds a log for each process; give one to compare with FastDeploy's."
            )
        reader, batches = self._readers[0], 0
        is_ours = self.basis == "digest"
        if is_ours and reader.header is None:
            return
        for line in _md5_lines(reader) if is_ours else reader:
            name, get = role(line["tensor"]), line.get
            # A line of FastDeploy's that cannot be read still takes up its step.
            batches = batches + (name == "logits") if is_ours else line["step"] + 1
            if key and get("key") == key.id:
                line["argmax"] = key.mask(line["md5"], int(line["argmax"], 16))
            if basis == "md5":
                digest = line["md5"]
            elif name == "logits":
                digest = repr((get("batch"), as_float32(get("sum")), as_float32(get("max"))))
            else:
                continue
            self.count += 1
            yield f"{batches} {name}", self.count, row_of({**line, "digest": digest, "shape": get("batch")})
        if is_ours and reader.tally.records and not batches:
            raise InputError(
                f"{self.path} holds no MD5 of logits to compare with FastDeploy's; write it with "
                "record(step, {'logits': logits}, md5=True)."
            )


def _md5_lines(reader: LogReader) -> Iterator[Line]:
    """Within a step, a dict's sorted keys put "logits" before "probs", as FastDeploy does."""
    return (
        line for line in reader if line.get("kind") == "md5" and role(line["tensor"]) in ("logits", "probs")
    )


def _process_of(path: Path) -> int:
    number = path.stem.rpartition("-")[2]
    return int(number) if number.isdecimal() else 0


def _log_paths(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    # Shorter names first, so that process 10 follows process 9.
    several = sorted(path.glob(log_name("*")), key=lambda member: (len(member.name), member.name))
    one = path / log_name()
    if several and one.exists():
        raise InputError(f"{path} holds both {one.name} and {several[0].name}; give the path of one log.")
    return several or [one]
