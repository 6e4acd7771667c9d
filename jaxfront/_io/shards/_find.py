"""Lists the files behind a folder or a pattern.

pyarrow parses the partitions, but does not list the files: it would leave out a broken link, or a partition
whose key starts with `_`, in silence.
"""

import fnmatch
import glob
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from jaxfront._core._errors import InputError
from jaxfront._io.files._stream import suffix_of
from jaxfront._io.shards._checks import check_folder, whole_and_once
from jaxfront._io.shards._table_logs import current_files

TABULAR_SUFFIXES = (".parquet", ".pq", ".csv", ".tsv")
_NO_DATA = re.compile(
    r"(?i)(readme|licen[cs]e)(\.(txt|rst))?|(\.|~\$).*|_[^.]*(\.json)?|.*\.(crc|md5|sha\d+|dvc|md)"
)
_SPARK_PART = re.compile(r"part-[^.]*(\.[ct]sv)?")  # It has no bytes if it has no rows.


class Shard(NamedTuple):
    """A file, and the folder from which on its path may name Hive partitions (`day=3`)."""

    path: str
    root: str | None = None


def find_shards(
    path: str | os.PathLike[str],
    suffixes: Collection[str] = TABULAR_SUFFIXES,
    *,
    checked: bool = True,
    notes: list[str] | None = None,
) -> list[Shard]:
    """The files of a folder or of a pattern with `*` and `**`, with `part-2` before `part-10`.

    Args:
      path: Anything else, such as a file or a pipe, is its own only shard, and is not opened.
      suffixes: How the names of a folder's shards end, before the ending of a compression.
      checked: If not, the shards are all that the pattern matches, or the files right in the folder.
      notes: Gets the names of a folder's files that are no data.
    """
    name = os.fspath(path)
    is_folder = os.path.isdir(name)
    if not is_folder and ("*" not in name or os.path.exists(name)):
        return [Shard(name)]
    root = os.path.join(name if is_folder else os.path.dirname(name.partition("*")[0]), "")
    try:
        if is_folder:
            paths = _of_folder(root, suffixes, checked, [] if notes is None else notes)
        else:
            paths = _of_pattern(root, name[len(root) :].lstrip("/"), checked)
        if checked:
            paths = whole_and_once(current_files(paths, below=root if is_folder else None))
        if not paths:
            raise InputError(f"No file matches {name}. Check the pattern.")
        paths = [path for path in paths if not _is_empty_part(path)] or paths
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}. Check the path.") from error
    return [Shard(path, root) for path in sorted(paths, key=_natural_order)]


def _of_folder(folder: str, suffixes: Collection[str], checked: bool, notes: list[str]) -> list[str]:
    names = sorted(_names_below(folder) if checked else os.listdir(folder))
    kinds = {name: suffix_of(name) for name in names if _may_be_data(name)}
    shards = [name for name, kind in kinds.items() if kind in suffixes and not _is_hidden(name)]
    if not checked:
        shards = [name for name in shards if name.lower().endswith((kinds[name], ".gz"))] or shards
    if not shards:
        raise InputError(
            f"{folder} has no shards: no name in it ends in {', '.join(suffixes)}. "
            f"Give a file, or a pattern such as '{folder}**/part-*'."
        )
    # Beside shards, a subfolder with files of another kind holds something else, unless it is a partition.
    found = {kinds[name] for name in shards if "/" not in name or "=" in name.partition("/")[0]}
    kind, *more = sorted(found or {kinds[name] for name in shards})
    shards = [name for name in shards if kinds[name] == kind]
    if more:
        raise InputError(
            f"{folder} has files of several kinds ({', '.join([kind, *more])}); pick the shards with a "
            f"pattern such as '{folder}{_pattern_like(shards[0])}'."
        )
    others = sorted(kinds.keys() - shards)
    if checked:
        check_folder(folder, shards, others, _pattern_like(shards[0]))
    if others:
        listed = ", ".join(map(repr, others[:5])) + (" and more" if others[5:] else "")
        notes.append(f"Left out what is no {kind} file: {listed}.")
    return [folder + name for name in shards]


def _pattern_like(name: str) -> str:
    """`data/day=*/*.csv.gz` for `data/day=1/a.csv.gz`."""
    ending = name[name.lower().rindex(suffix_of(name)) :]
    return os.path.join(re.sub(r"=[^/]*", "=*", os.path.dirname(name)), "*" + ending)


def _of_pattern(root: str, pattern: str, checked: bool) -> list[str]:
    pattern = glob.escape(pattern).replace("[*]", "*")  # Only `*` is a wildcard.
    matches = {os.path.normpath(name) for name in glob.glob(pattern, root_dir=root or None, recursive=True)}
    folders = {name for name in matches if os.path.isdir(root + name)}
    names = matches - folders
    if not checked:
        return [root + name for name in names]
    if pattern.endswith("*"):
        names = set(filter(_may_be_data, names))
    for folder in folders:
        if "=" in os.path.basename(folder) or suffix_of(folder) in TABULAR_SUFFIXES:
            names.update(filter(_may_be_data, _names_below(root, folder)))
    unmeant = {folder for folder in set(map(os.path.dirname, names)) if _is_unmeant(root, folder, pattern)}
    return [root + name for name in names if os.path.dirname(name) not in unmeant]


def _is_unmeant(root: str, folder: str, pattern: str) -> bool:
    """Whether only a wildcard led into a hidden folder or a workdir on the way from `root` to `folder`."""
    if not folder:
        return False
    parts = pattern.split("/")
    parent, name = os.path.split(folder)
    if _is_hidden(name) and not any(_is_hidden(part) and fnmatch.fnmatchcase(name, part) for part in parts):
        return True
    if "**" in pattern and "*" in parts[-1] and _is_workdir(root + folder):
        return True
    return _is_unmeant(root, parent, pattern)


def _names_below(root: str, folder: str = "") -> Iterator[str]:
    """The paths of all files from `root` on. Unlike `glob`, it does not pass over a folder it cannot read."""
    for entry in list(os.scandir(root + folder)):
        name = os.path.join(folder, entry.name)
        if not entry.is_dir():
            yield name
        elif not (_is_hidden(name) or _is_workdir(entry.path) or _leads_back(entry.path)):
            yield from _names_below(root, name)


def _may_be_data(path: str) -> bool:
    return not _NO_DATA.fullmatch(os.path.basename(path))


def _is_hidden(path: str) -> bool:
    """Spark and its kin keep their records and their unfinished work under such names."""
    name = os.path.basename(path)
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def _is_workdir(folder: str) -> bool:
    return os.path.exists(f"{folder}/environment.json") and os.path.exists(f"{folder}/flags.txt")


def _leads_back(folder: str) -> bool:
    """Whether it is a link to a folder above it, which would be listed without end."""
    return os.path.islink(folder) and any(map(Path(folder).samefile, Path(folder).absolute().parents))


def _is_empty_part(path: str) -> bool:
    return bool(_SPARK_PART.fullmatch(os.path.basename(path))) and not os.path.getsize(path)


def _natural_order(path: str) -> tuple[list[str | int], str]:
    parts = re.split(r"([0-9]+)", path)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path
