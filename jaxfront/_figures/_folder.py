"""A folder of figures, which holds the last drawing of each and never loses a file of someone else's.

The folder is often a paper's, with the user's own `training.pdf` or an edited CSV in it. So a manifest lists
the checksum of each file that we drew, and only a file that still has it is overwritten or removed.
"""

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
_PAGE_AND_SUFFIX = re.compile(r"(_[0-9]+)?\.\w+$")


class Earlier(NamedTuple):
    """The names of our earlier files that were not written anew."""

    kept: list[str]
    removed: list[str]


def replace_figures(folder: Path, figures: Collection[str], files: Mapping[str, bytes]) -> Earlier:
    """Makes `files` the only ones of these `figures`, each of which has NAME.*, NAME_2.* and so on.

    The old files go, then the manifest changes, then the new files come. So a kill leaves no file of ours
    unlisted, and no new PDF beside an old CSV.
    """
    if not files and not (figures and (folder / _MANIFEST).exists()):
        return Earlier([], [])
    drawn = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    with sole_writer(folder):
        old = _our_files(folder)
        for name in drawn:
            if name not in old:
                _refuse_to_overwrite(folder / name, drawn[name])
        kept = {name: old[name] for name in old if _PAGE_AND_SUFFIX.sub("", name) not in figures}
        new = kept | drawn
        for name in old:
            if old[name] != new.get(name):
                (folder / name).unlink()
        write_document(folder / _MANIFEST, _FORMAT, {"files": {name: [new[name]] for name in sorted(new)}})
        for name, content in files.items():
            if not (folder / name).exists():
                with atomic_write(folder / name) as file:
                    file.write(content)
    return Earlier(sorted(kept), sorted(old.keys() - new.keys()))


def remove_figures(folder: Path, figures: Collection[str]) -> None:
    """Removes our files of these `figures`, if any were ever drawn in the folder."""
    replace_figures(folder, figures, {})


def _our_files(folder: Path) -> dict[str, str]:
    """The checksum of each file that is as we drew it. Without a sound manifest, none is."""
    try:
        listed = read_document(folder / _MANIFEST, _FORMAT)["files"]
    except InputError:
        return {}
    found = {path.name: _checksum(path) for path in folder.iterdir() if path.name in listed}
    return {name: checksum for name, checksum in found.items() if checksum and checksum in listed[name]}


def _refuse_to_overwrite(path: Path, checksum: str) -> None:
    if (path.is_symlink() or path.exists()) and _checksum(path) != checksum:
        raise InputError(
            f"{path} would be overwritten, and it is not a file as jaxfront drew it. Move it, or "
            "draw into another folder with --out."
        )


def _checksum(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
