"""A profile as a file, which docs/formats.md describes."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from jaxfront._core._errors import InputError
from jaxfront._io.store._document import Format, read_document, write_document
from jaxfront.cost._collectives.fit._curve import Curve, Knots

_FORMAT = Format("jaxfront.collectives", 1)
# Its first key as it is written, or as a tool that sorts keys leaves it. By this a profile that is cut short
# is still refused as a profile.
_SIGNATURE = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"(format|curves)"')
_SCALARS = ("op", "devices", "devices_per_node", "origin", "interpolation_error", "extrapolation_error")


def write_curves(path: str | os.PathLike[str], curves: Iterable[Curve]) -> None:
    stored = [
        {
            **{name: getattr(curve, name) for name in _SCALARS},
            "points": {"nbytes": curve.nbytes, "seconds": curve.seconds},
            "knots": curve._knots._asdict(),
        }
        for curve in curves
    ]
    try:
        if Path(path).is_dir():
            raise InputError(f"{path} is a folder. Give the profile a file name, such as profile.json.")
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        write_document(Path(path), _FORMAT, {"curves": stored})
    except (FileExistsError, FileNotFoundError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Check the path.") from error


def read_curves(path: str | os.PathLike[str]) -> list[Curve]:
    return [
        Curve(
            **{name: curve[name] for name in _SCALARS},
            nbytes=tuple(curve["points"]["nbytes"]),
            seconds=tuple(curve["points"]["seconds"]),
            _knots=Knots(**{name: line and tuple(line) for name, line in curve["knots"].items()}),
        )
        for curve in read_document(Path(path), _FORMAT)["curves"]
    ]


def is_profile(path: str | os.PathLike[str]) -> bool:
    """Whether the file starts as a profile does. A pipe is left unread, and so counts as a table."""
    try:
        if not Path(path).is_file():
            return False
        with open(path, "rb") as file:
            return _SIGNATURE.match(file.read(64)) is not None
    except OSError:  # The reader of tables says why.
        return False
