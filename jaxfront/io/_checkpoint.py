"""A folder of data files that commit together.

Each save writes its files under a new generation number, beside the previous save's. Replacing the
manifest commits them, and only then are the older files deleted.
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxfront._errors import InputError
from jaxfront.io._atomic import sync_folder
from jaxfront.io._document import Format, read_document, write_document
from jaxfront.io._lock import sole_writer

MANIFEST = "checkpoint.json"
_DATA_FILE = re.compile(r"generation-(\d{6,})-[\w.-]+")


def _data_files(folder: Path) -> dict[Path, int]:
    return {path: int(match[1]) for path in folder.iterdir() if (match := _DATA_FILE.fullmatch(path.name))}


def _write_file(path: Path, pieces: Iterable[bytes | memoryview]) -> dict[str, Any]:
    checksum = hashlib.sha256()
    with path.open("xb") as file:
        for piece in pieces:
            checksum.update(piece)
            file.write(piece)
        file.flush()
        os.fsync(file.fileno())
        return {"file": path.name, "nbytes": file.tell(), "sha256": checksum.hexdigest()}


def _delete_uncommitted(folder: Path, kind: Format) -> None:
    """Deletes the data files that the manifest does not name. Refuses a manifest that is not ours."""
    files = read_document(folder / MANIFEST, kind)["files"] if (folder / MANIFEST).exists() else {}
    for path in _data_files(folder).keys() - {folder / entry["file"] for entry in files.values()}:
        path.unlink()


def write_checkpoint(
    folder: Path, kind: Format, content: Mapping[str, Any], files: Mapping[str, Iterable[bytes | memoryview]]
) -> None:
    """Streams each of `files` into `folder` and commits them with `content`, or changes nothing."""
    with sole_writer(folder):
        try:
            _delete_uncommitted(folder, kind)
        except InputError as error:
            raise InputError(f"{error} To save, give another folder or delete this one.") from error
        generation = max(_data_files(folder).values(), default=0) + 1
        try:
            written = {
                name: _write_file(folder / f"generation-{generation:06d}-{name}", pieces)
                for name, pieces in files.items()
            }
            sync_folder(folder)
            write_document(folder / MANIFEST, kind, {**content, "files": written})
        finally:
            _delete_uncommitted(folder, kind)


class Checkpoint:
    """A committed checkpoint, open for reading."""

    def __init__(self, folder: Path, kind: Format) -> None:
        if not (folder / MANIFEST).exists():
            raise InputError(f"There is no checkpoint at {folder}: {MANIFEST} is missing. Check the path.")
        self._folder = folder
        self.content = read_document(folder / MANIFEST, kind)

    def read(self, name: str, *, skip: int = 0, piece_nbytes: int = 1 << 24) -> Iterator[bytes]:
        """Yields a file in pieces from byte `skip` on. A wrong checksum raises after the last piece."""
        entry = self.content["files"][name]
        path = self._folder / entry["file"]
        with contextlib.ExitStack() as stack:
            try:
                file = stack.enter_context(path.open("rb"))
            except OSError as error:
                raise InputError(f"Cannot read {path}: {error.strerror}. Use an intact copy.") from error
            if (nbytes := os.fstat(file.fileno()).st_size) != entry["nbytes"]:
                raise InputError(
                    f"{path} has {nbytes:,} bytes, not {entry['nbytes']:,}: it is truncated or was altered. "
                    "Use an intact copy."
                )
            checksum = hashlib.sha256(file.read(skip))
            while piece := file.read(piece_nbytes):
                checksum.update(piece)
                yield piece
        if checksum.hexdigest() != entry["sha256"]:
            raise InputError(f"{path} does not match its checksum: it was altered. Use an intact copy.")
