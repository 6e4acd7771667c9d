"""Folders of Parquet files in which a log says which files count. The others hold deleted or older rows."""

import glob
import json
import os
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

from jaxfront._core._errors import InputError
from jaxfront._core._types import Json

_OTHER_LOGS = {
    "metadata/[v0-9]*.metadata.json": "an Iceberg table",
    ".hoodie": "a Hudi table",
    "_spark_metadata": "the output of a Spark stream",
}
_EXPORT = "Export its rows to plain Parquet files, and give those."


def current_files(paths: list[str], *, below: str | None) -> list[str]:
    """`paths` without the files that a log does not count. All that count `below` a folder must be there."""
    parquet = {os.path.abspath(path): path for path in paths if path.endswith(".parquet")}
    homes = map(Path, set(map(os.path.dirname, parquet)))
    stale: set[str] = set()
    for folder in sorted({folder for home in homes for folder in (home, *home.parents)}):
        for mark, what in _OTHER_LOGS.items():
            if glob.glob(mark, root_dir=folder):
                raise InputError(f"{folder} is {what}, whose files may hold deleted rows. {_EXPORT}")
        if not (folder / "_delta_log").is_dir():
            continue
        if not (current := _delta_files(folder)):
            raise InputError(f"The Delta table {folder} has no rows. Give one that has some.")
        stale |= {parquet[path] for path in parquet.keys() - current if path.startswith(f"{folder}/")}
        for path in sorted(current - parquet.keys()):
            if below and Path(path).is_relative_to(os.path.abspath(below)):
                raise InputError(f"{path} is in the Delta log, and is missing. Copy the whole table again.")
    return [path for path in paths if path not in stale]


def _delta_files(table: Path) -> set[str]:
    files: dict[str, Json] = {}
    try:
        for actions in _delta_commits(table):
            # A commit may remove a file and add it again, in either order.
            for action in actions:
                if removed := action.get("remove"):
                    files.pop(removed["path"], None)
            files |= {added["path"]: added for action in actions if (added := action.get("add"))}
            for action in actions:
                settings = dict((action.get("metaData") or {}).get("configuration") or {})
                if action.get("sidecar") or settings.get("delta.columnMapping.mode", "none") != "none":
                    raise InputError(f"{table} is a Delta table with mapped columns or sidecars. {_EXPORT}")
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, OSError):
        raise InputError(f"The Delta log of {table} is damaged or incomplete. {_EXPORT}") from None
    if any(added.get("deletionVector") or ":/" in name or name[:1] == "/" for name, added in files.items()):
        raise InputError(f"{table} is a Delta table with deletion vectors or files elsewhere. {_EXPORT}")
    return {str(table / urllib.parse.unquote(name)) for name in files}


def _delta_commits(table: Path) -> Iterator[list[dict[str, Json]]]:
    """The actions of the last checkpoint, and of each commit since."""
    import pyarrow.parquet as pq

    log = table / "_delta_log"
    version = "[0-9]" * 20
    first = 0
    if checkpoint := max(log.glob(f"{version}.checkpoint.parquet"), default=None):
        first = int(checkpoint.name[:20]) + 1
        yield pq.ParquetFile(checkpoint).read().to_pylist()
    last = max((int(path.stem) for path in log.glob(f"{version}.json")), default=0)
    for number in range(first, last + 1):
        yield [json.loads(line) for line in (log / f"{number:020}.json").read_bytes().splitlines() if line]
