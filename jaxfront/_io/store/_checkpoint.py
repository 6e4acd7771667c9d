"""A folder of data files that commit together.

Each save writes its files under a new generation number, beside the previous save's. Replacing the
manifest commits them, and only then are the older files deleted, but for those that the save keeps. A file
is a save's only if it has a name that the format gives its files; all others are the user's.
"""

import contextlib
import hashlib
import os
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, TypedDict

from jaxfront._core._errors import InputError
from jaxfront._core._mesh import Processes
from jaxfront._core._types import Json
from jaxfront._io.store._atomic import sync_folder, writing_to
from jaxfront._io.store._document import Format, read_document, write_document
from jaxfront._io.store._lock import sole_writer

MANIFEST = "checkpoint.json"
_ALONE = Processes()

Manifest = dict[str, Json]
"""A format's own content, and under "files" a `FileEntry` for each name."""


class FileEntry(TypedDict):
    file: str
    nbytes: int
    sha256: str


Stamp = dict[str, tuple[FileEntry, int, int]]
"""Each file's entry, size and time. It changes when a checkpoint is replaced or its files are touched."""


def _data_files(folder: Path, names: str) -> dict[Path, int]:
    """Each one's generation."""
    pattern = re.compile(rf"generation-([0-9]{{6,}})-(?:{names})")
    return {path: int(match[1]) for path in folder.iterdir() if (match := pattern.fullmatch(path.name))}


def _write_file(path: Path, pieces: Iterable[bytes | memoryview]) -> FileEntry:
    checksum = hashlib.sha256()
    with writing_to(path), path.open("xb") as file:
        for piece in pieces:
            checksum.update(piece)
            file.write(piece)
        file.flush()
        os.fsync(file.fileno())
        return {"file": path.name, "nbytes": file.tell(), "sha256": checksum.hexdigest()}


def _committed(folder: Path, kind: Format) -> Manifest:
    """The manifest's content, or that of an empty checkpoint. Refuses a manifest that is not ours."""
    try:
        return read_document(folder / MANIFEST, kind) if (folder / MANIFEST).exists() else {"files": {}}
    except InputError as error:
        raise InputError(f"{error} To save, give another folder or delete this one.") from error


def _delete_uncommitted(folder: Path, kind: Format, names: str, generation: int) -> None:
    """Spares later generations, which can only be those of a writer that got past the lock."""
    committed = {folder / entry["file"] for entry in _committed(folder, kind)["files"].values()}
    for path, number in _data_files(folder, names).items():
        if number <= generation and path not in committed:
            path.unlink(missing_ok=True)


@contextlib.contextmanager
def _new_generation(folder: Path, kind: Format, names: str) -> Iterator[int]:
    """Gives an unused number. Before and after, it deletes the files that the manifest does not list."""
    generation = 1 + max(_data_files(folder, names).values(), default=0)
    _delete_uncommitted(folder, kind, names, generation - 1)
    try:
        yield generation
    finally:
        _delete_uncommitted(folder, kind, names, generation)


def _stamp(folder: Path, files: Mapping[str, FileEntry]) -> Stamp | None:
    try:
        status = {name: (folder / entry["file"]).stat() for name, entry in files.items()}
    except OSError:
        return None
    return {name: (files[name], each.st_size, each.st_mtime_ns) for name, each in status.items()}


def stamp(folder: Path, kind: Format) -> Stamp | None:
    """None if the checkpoint is not whole."""
    try:
        return Checkpoint(folder, kind).stamp
    except InputError:
        return None


class Written(NamedTuple):
    stamp: Stamp | None
    nbytes: int


def write_checkpoint(
    folder: Path,
    kind: Format,
    content: Mapping[str, Json],
    files: Mapping[str, Iterable[bytes | memoryview]],
    *,
    names: str,
    kept: Mapping[str, FileEntry] | None = None,
    claim: Callable[[Manifest, Manifest], Manifest] = lambda old, new: new,
    processes: Processes = _ALONE,
) -> Written:
    """Streams each of `files` into `folder` and commits them with `content`, or changes nothing.

    Each of several `processes` gives its own `files`. The first commits them, with its `content` and `kept`,
    once all are synced, and it alone gets a stamp.

    Args:
        names: A regular expression for every name that this format's `files` can have.
        kept: Those of the present manifest's `files` that are part of the new checkpoint too.
        claim: Given the old manifest and the new, it returns the one to commit, or raises to keep the old.
    """
    kept = kept or {}
    is_first = processes.index == 0
    with contextlib.ExitStack() as stack:
        with processes.together("the start of a save") as start:
            if is_first:
                stack.enter_context(sole_writer(folder))
                before = _committed(folder, kind)
                if any(before["files"].get(name) != entry for name, entry in kept.items()):
                    raise _overtaken(folder)
                start.note["generation"] = stack.enter_context(_new_generation(folder, kind, names))
        with processes.together("the middle of a save") as middle:
            folder.mkdir(parents=True, exist_ok=True)  # NFS may remember that it was not there.
            prefix = f"generation-{start.notes[0]['generation']:06d}-"
            middle.note = {name: _write_file(folder / (prefix + name), files[name]) for name in files}
            sync_folder(folder)
        written = {name: entry for note in middle.notes for name, entry in note.items()}
        listed = {**kept, **written}
        with processes.together("the end of a save") as end:
            # Some file systems' locks hold only within one machine.
            if is_first and _committed(folder, kind) != before:
                raise _overtaken(folder)
            end.note["is_whole"] = is_first and all((folder / e["file"]).exists() for e in written.values())
            if end.note["is_whole"]:
                write_document(folder / MANIFEST, kind, claim(before, {**content, "files": listed}))
        if not end.notes[0]["is_whole"]:
            for entry in middle.note.values():
                (folder / entry["file"]).unlink(missing_ok=True)
            raise _overtaken(folder) if processes.count == 1 else _not_shared(folder)
        nbytes = sum(entry["nbytes"] for entry in written.values())
        return Written(_stamp(folder, listed) if is_first else None, nbytes)


def _overtaken(folder: Path) -> InputError:
    return InputError(f"{folder} has another writer, so this save was given up. Give another path.")


def _not_shared(folder: Path) -> InputError:
    return InputError(
        f"{folder} lacks files that were just written, so it is not one folder for all processes. "
        "Give all a path on a shared file system."
    )


class Checkpoint:
    """A committed checkpoint. Its files are open from the start, so a later save cannot take them away."""

    def __init__(self, folder: Path, kind: Format) -> None:
        if not (folder / MANIFEST).exists():
            raise InputError(f"There is no checkpoint at {folder}: {MANIFEST} is missing. Check the path.")
        self.folder = folder
        self.content: Manifest = read_document(folder / MANIFEST, kind)
        self._descriptors: dict[str, int] = {}
        weakref.finalize(self, _close, self._descriptors)
        while error := self._open():  # A save may have deleted a file since the manifest was read.
            tried, self.content = self.content, read_document(folder / MANIFEST, kind)
            if tried == self.content:
                raise InputError(
                    f"Cannot read {error.filename}: {error.strerror}. Use an intact copy."
                ) from error
        for name in self.content["files"]:
            self._check_size(name)
        self.stamp = _stamp(folder, self.content["files"])

    def _open(self) -> OSError | None:
        _close(self._descriptors)
        try:
            for name, entry in self.content["files"].items():
                self._descriptors[name] = os.open(self.folder / entry["file"], os.O_RDONLY)
        except OSError as error:
            return error.with_traceback(None)
        return None

    def _check_size(self, name: str) -> None:
        entry = self.content["files"][name]
        if (nbytes := os.fstat(self._descriptors[name]).st_size) != entry["nbytes"]:
            raise InputError(
                f"{self.folder / entry['file']} has {nbytes:,} bytes, not {entry['nbytes']:,}: it is "
                "truncated or was altered. Use an intact copy."
            )

    def read(self, name: str, *, skip: int = 0, piece_nbytes: int = 1 << 24) -> Iterator[bytes]:
        """Yields a file in pieces from byte `skip` on. A wrong checksum raises after the last piece."""
        self._check_size(name)
        entry = self.content["files"][name]
        descriptor = self._descriptors[name]
        path = self.folder / entry["file"]
        checksum = hashlib.sha256(os.pread(descriptor, skip, 0))
        while piece := os.pread(descriptor, piece_nbytes, skip):
            checksum.update(piece)
            skip += len(piece)
            yield piece
        if checksum.hexdigest() != entry["sha256"]:
            raise InputError(f"{path} does not match its checksum: it was altered. Use an intact copy.")


def _close(descriptors: dict[str, int]) -> None:
    while descriptors:
        os.close(descriptors.popitem()[1])
