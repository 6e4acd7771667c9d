"""A folder of figures, which holds the last drawing of each and never loses a file of someone else's.

A file is ours while it has a checksum that the folder's manifest lists for its name. So one that a user has
edited is theirs.
"""

import contextlib
import hashlib
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from jaxfront._core._errors import InputError
from jaxfront._io.store._atomic import atomic_write
from jaxfront._io.store._document import Format, read_document, write_document
from jaxfront._io.store._lock import sole_writer

_MANIFEST = ".jaxfront-figures.json"
_FORMAT = Format("jaxfront.figures", 1)


class Earlier(NamedTuple):
    """The names of our earlier files that were not written anew."""

    kept: list[str]
    removed: list[str]


def replace_figures(folder: Path, figures: Collection[str], files: Mapping[str, bytes]) -> Earlier:
    """Makes `files` the only ones of these `figures`, each of which has NAME.*, NAME_2.* and so on."""
    if not files and not (figures and (folder / _MANIFEST).exists()):
        return Earlier([], [])
    new = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    with sole_writer(folder):
        old = _ours(folder)
        kept = {name: old[name] for name in old if re.sub(r"(_[0-9]+)?\.\w+$", "", name) not in figures}
        new = kept | new
        for name, checksum in new.items():
            path = folder / name
            if name not in old and (path.is_symlink() or path.exists()) and _checksum(path) != checksum:
                raise InputError(
                    f"{path} would be overwritten, and it is not a file as jaxfront drew it. Move it, or "
                    "draw into another folder with --out."
                )
        # Both versions are listed until all are written, so that a kill leaves no file of ours unclaimed.
        _list(folder, old, new)
        # The old go first, so that a kill cannot leave a new PDF beside an old CSV.
        for name in old:
            if old[name] != new.get(name):
                (folder / name).unlink()
        for name, content in files.items():
            if not (folder / name).exists():
                with atomic_write(folder / name) as file:
                    file.write(content)
        _list(folder, new)
    return Earlier(sorted(kept), sorted(old.keys() - new.keys()))


def _list(folder: Path, *versions: Mapping[str, str]) -> None:
    names = sorted({name for version in versions for name in version})
    files = {name: sorted({version[name] for version in versions if name in version}) for name in names}
    write_document(folder / _MANIFEST, _FORMAT, {"files": files})


def _ours(folder: Path) -> dict[str, str]:
    """The checksum of each file that is ours. Without a sound manifest, none is."""
    listed = {}
    with contextlib.suppress(InputError):
        listed = read_document(folder / _MANIFEST, _FORMAT)["files"]
    found = {path.name: _checksum(path) for path in folder.iterdir() if path.name in listed}
    return {name: checksum for name, checksum in found.items() if checksum and checksum in listed[name]}


def _checksum(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
