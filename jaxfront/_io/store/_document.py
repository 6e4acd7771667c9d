"""JSON files that carry a format name, a format version and a checksum."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from jaxfront._core._errors import InputError
from jaxfront._core._types import Json
from jaxfront._io.store._atomic import atomic_write


class Format(NamedTuple):
    """A stored format's name, and the version that this release writes."""

    name: str
    version: int


def checksum(document: Mapping[str, Json]) -> str:
    """The SHA-256 of the document as compact JSON with sorted keys."""
    return hashlib.sha256(json.dumps(document, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def write_document(path: Path, kind: Format, content: Mapping[str, Json]) -> None:
    """Writes `content` atomically. Its keys must be strings, and its numbers finite."""
    document = {"format": kind.name, "version": kind.version, **content}
    text = json.dumps({**document, "sha256": checksum(document)}, indent=1, allow_nan=False)
    with atomic_write(path) as file:
        file.write(text.encode() + b"\n")


def read_document(path: Path, kind: Format) -> dict[str, Json]:
    """Returns the content that `write_document` was given, or refuses a file that is not that."""
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}): it is truncated or was altered.") from error
    if not isinstance(document, dict) or document.get("format") != kind.name:
        raise InputError(f"{path} is not a {kind.name} file. Check the path.")
    if document.get("version") not in range(1, kind.version + 1):
        raise InputError(
            f"{path} has format version {document.get('version')!r}, and this release reads up to "
            f"{kind.version}. Upgrade jaxfront."
        )
    if document.pop("sha256", None) != checksum(document):
        raise InputError(f"{path} does not match its checksum: it was altered. Use an intact copy.")
    del document["format"], document["version"]
    return document
