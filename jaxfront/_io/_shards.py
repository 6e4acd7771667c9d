"""Finds the files behind a path: each file of the data once, or a refusal.

pyarrow's datasets are not asked, since they take no pattern and pass over a broken link in silence.
"""

import collections
import dataclasses
import fnmatch
import glob
import itertools
import os
import re
import urllib.parse
from collections.abc import Collection, Iterator
from pathlib import Path

from jaxfront._errors import InputError
from jaxfront._io._stream import open_stream
from jaxfront._io._table_logs import current_files

TABULAR_SUFFIXES = (".parquet", ".pq", ".csv", ".tsv")
_COMPRESSION = re.compile(r"\.(gz|gzip|xz|bz2|bzip2|zstd?)\Z")
_FORMAT = re.compile(r"(?i)(\.(snappy|gz|zstd))?\.(parquet|pq|[ct]sv|txt|npy|safetensors|.vecs|\w+bin)\Z")
_OTHER_DATA = (".xlsx", ".xls", ".ods", ".npz", ".arrow", ".feather", ".orc", ".avro", ".h5", ".hdf5")
_NO_DATA = re.compile(r"(?i)(readme|licen[cs]e)(\.(txt|rst))?|~\$.*|.*\.(crc|md5|sha\d+|dvc|md)")
_BACKUP = re.compile(r"(?i)(~|\.(bak|old|orig))\Z")
_COPY = re.compile(r"(?i)( ?\(\d+\)|( - |[ _-])copy( \(?\d+\)?)?)(?=\.|\Z)")
_ONE_OF = re.compile(r"(.*?)(\d+)[-_]of[-_](\d+)")
_HELD_OUT = {"test", "validation", "valid", "val", "dev", "eval"}
_WHOLE = {"all", "combined", "merged", "full"}


@dataclasses.dataclass(frozen=True)
class Shard:
    """A file, and the values of the Hive folders (`day=3`) above it, of which a null is ""."""

    path: str
    partition: dict[str, str] = dataclasses.field(default_factory=dict)


class DoubtfulShardsError(InputError):
    """The files may not be the whole data, once. `find_shards(checked=False)` takes them as they are."""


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
    root = Path(name if is_folder else os.path.dirname(name[: name.index("*")]))
    try:
        if is_folder:
            paths = _of_folder(root, suffixes, checked, [] if notes is None else notes)
        else:
            paths = _of_pattern(name, root, checked)
        paths.sort(key=_natural_order)
        if checked:
            paths = _without_copies(paths)
            _check_counts(paths)
            _check_one_split(paths, root)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}. Check the path.") from error
    return [Shard(str(path), _partition(_below(root, path))) for path in paths]


def shard_suffix(name: str) -> str:
    """The ending that tells the format: `.csv` for `a.CSV.gz`, `.fbin` for the cropped `a.fbin.crop_nb_9`."""
    return os.path.splitext(re.sub(r"\.crop_nb_\d+\Z", "", _COMPRESSION.sub("", name.lower())))[1]


def _of_pattern(pattern: str, root: Path, checked: bool) -> list[Path]:
    matches = glob.glob(_escaped(pattern), recursive=True)
    folders = {Path(match) for match in matches if os.path.isdir(match)}
    paths = list(set(map(Path, matches)) - folders)
    if checked:
        parts = Path(pattern).relative_to(root).parts
        paths = [path for path in paths if _is_meant(path, root, parts)]
        _check_entered(folders, paths, root, parts)
        paths = current_files(paths, below=None)
    if not paths:
        raise InputError(f"No file matches {pattern}. Check the pattern.")
    return paths


def _check_entered(folders: set[Path], paths: list[Path], root: Path, pattern: tuple[str, ...]) -> None:
    """Spark writes `a.parquet` as a folder, which a pattern would match and not read."""
    entered = {parent for folder in {path.parent for path in paths} for parent in (folder, *folder.parents)}
    for folder in sorted(folders - entered):
        is_data = "=" in folder.name or shard_suffix(folder.name) in TABULAR_SUFFIXES
        if (
            is_data
            and _is_meant(folder / "0", root, pattern)
            and not _is_workdir(folder)
            and pattern[-1] != "**"
        ):
            raise DoubtfulShardsError(
                f"{folder} matches the pattern, but is a folder. Give a pattern for the files, such as "
                f"'{root / '**' / '*.parquet'}'."
            )


def _escaped(pattern: str) -> str:
    """Only `*` is a wildcard."""
    return glob.escape(pattern).replace("[*]", "*")


def _is_meant(path: Path, root: Path, pattern: tuple[str, ...]) -> bool:
    """Whether a match is data, and not something that a wildcard caught on the way."""
    *folders, name = path.relative_to(root).parts
    named = [_escaped(part) for part in pattern if _is_hidden(part)]
    for depth, folder in enumerate(folders, 1):
        if _is_hidden(folder) and not any(fnmatch.fnmatchcase(folder, part) for part in named):
            return False
        if "**" in pattern and "*" in pattern[-1] and _is_workdir(root.joinpath(*folders[:depth])):
            return False
    is_record = name.startswith("_") and shard_suffix(name) in ("", ".json")
    return not (pattern[-1].endswith("*") and (is_record or _NO_DATA.fullmatch(name)))


def _is_hidden(name: str) -> bool:
    """Spark and its kin keep their records and their unfinished work under such names."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def _is_workdir(folder: Path) -> bool:
    return (folder / "environment.json").exists() and (folder / "flags.txt").exists()


def _files_below(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir():
        if not path.is_dir():
            yield path
        elif not (_is_hidden(path.name) or _is_workdir(path) or _leads_back(path)):
            yield from _files_below(path)


def _leads_back(folder: Path) -> bool:
    return folder.is_symlink() and any(map(folder.samefile, folder.absolute().parents))


def _of_folder(folder: Path, suffixes: Collection[str], checked: bool, notes: list[str]) -> list[Path]:
    files = sorted(_files_below(folder) if checked else folder.iterdir(), key=str)
    files = [path for path in files if not path.name.startswith(".") and not _NO_DATA.fullmatch(path.name)]
    shards = [path for path in files if shard_suffix(path.name) in suffixes and not _is_hidden(path.name)]
    if not checked:
        plain = [path for path in shards if path.suffix.lower() in (*suffixes, ".gz")]
        shards = plain or shards
    if not shards:
        raise InputError(
            f"{folder} has no shards: no name in it ends in {', '.join(suffixes)}. "
            f"Give a file, or a pattern such as '{folder / '**' / 'part-*'}'."
        )
    if checked:
        shards = _in_one_place(folder, shards)
    others = sorted(set(files) - set(shards))
    if len(kinds := sorted({shard_suffix(path.name) for path in shards})) > 1:
        raise InputError(
            f"{folder} has files of several kinds ({', '.join(kinds)}); pick the shards with a pattern "
            f"such as '{shards[0].parent / ('*' + _ending(shards[0]))}'."
        )
    if checked:
        home = Path(
            *itertools.takewhile(lambda part: "=" not in part, shards[0].relative_to(folder).parts[:-1])
        )
        if beside := [path for path in others if _is_part_of(folder / home, path)]:
            _check_others(shards, beside)
        if not (shards := current_files(shards, below=folder)):
            raise InputError(f"The Delta table {folder} has no rows. Give one that has some.")
    if names := [repr(str(path.relative_to(folder))) for path in others if not _is_hidden(path.name)]:
        more = " and more" if names[5:] else ""
        notes.append(f"Left out what is no {kinds[0]} file: {', '.join(names[:5])}{more}.")
    return shards


def _ending(path: Path) -> str:
    return path.name[path.name.lower().rindex(shard_suffix(path.name)) :]


def _in_one_place(folder: Path, shards: list[Path]) -> list[Path]:
    """Subfolders that are no partitions may hold further shards, older versions or other data."""
    if kinds := {shard_suffix(path.name) for path in shards if len(path.parts) == len(folder.parts) + 1}:
        shards = [path for path in shards if shard_suffix(path.name) in kinds or _is_part_of(folder, path)]
    places = {tuple(part.partition("=")[0] for part in path.parts[:-1]): path for path in shards}
    if len(places) > 1:
        one, other = sorted(places.values(), key=lambda path: len(path.parts))[:2]
        every = "*" + _ending(one)
        raise DoubtfulShardsError(
            f"{one} and {other} lie in different folders, so they may not be shards of the same data. Give "
            f"'{one.parent / every}' for one folder, or '{folder / '**' / every}' for all."
        )
    return shards


def _is_part_of(folder: Path, path: Path) -> bool:
    """Whether a file lies right in the folder, or in its partitions."""
    return all("=" in part for part in path.parts[len(folder.parts) : -1])


def _check_others(shards: list[Path], others: list[Path]) -> None:
    """Refuses a file that looks like a shard and would be left out."""

    def shape(path: Path) -> tuple[Path, str]:
        return path.parent, re.sub(r"\d+", "0", path.name.lower().partition(".")[0])

    kind = shard_suffix(shards[0].name)
    bare = {path.parent / _without_format(path.name) for path in shards}
    shapes = set(map(shape, shards))
    for path in others:
        if any(path.parent / path.name[: dot.start()] in bare for dot in re.finditer(r"\.", path.name)):
            continue  # A shard's description, or its backup.
        endings = [ending.lower() for ending in path.suffixes]
        if shape(path) in shapes or kind in endings or shard_suffix(path.name) in _OTHER_DATA:
            raise DoubtfulShardsError(
                f"{path} looks like data, but is not named as the shards are ({shards[0].name}). "
                "Convert or rename it if it is one of them, and otherwise move it away."
            )


def _without_copies(paths: list[Path]) -> list[Path]:
    """Takes a file once, though it is there as a link, a compressed copy or a second download too."""
    by_file: dict[tuple[int, int], Path] = {}
    for path in sorted(paths, key=lambda path: (path.is_symlink(), len(path.parts))):
        status = path.stat()
        by_file.setdefault((status.st_dev, status.st_ino), path)
    kept = set(by_file.values())
    by_name = collections.defaultdict(list)
    for path in sorted(kept, key=lambda path: (len(path.name), path.name)):
        by_name[path.parent, _COPY.sub("", _without_format(path.name))].append(path)
    for first, *others in by_name.values():
        for other in others:
            if _same_content(first, other):
                kept.remove(other)
            elif _without_format(first.name) == _without_format(other.name):
                raise DoubtfulShardsError(
                    f"{first} and {other} look like two versions of one shard. Move one of them away, or "
                    "rename one if both count."
                )
    return [path for path in paths if path in kept]


def _without_format(name: str) -> str:
    name = _COMPRESSION.sub("", _BACKUP.sub("", name))
    return _FORMAT.sub("", name)


def _same_content(one: Path, other: Path) -> bool:
    def pieces(path: Path) -> Iterator[bytes]:
        with open_stream(path) as (stream, _):
            while piece := stream.read(1 << 20):
                yield piece
        yield b""

    return all(ours == theirs for ours, theirs in zip(pieces(one), pieces(other), strict=False))


def _check_counts(paths: list[Path]) -> None:
    """Names such as `train-00002-of-00010` say how many shards there are."""
    series = collections.defaultdict(list)
    for path in paths:
        if match := _ONE_OF.match(path.name):
            series[path.parent, match[1]].append(match)
    for (folder, prefix), matches in series.items():
        if len(totals := sorted({int(match[3]) for match in matches})) > 1:
            raise DoubtfulShardsError(
                f"{folder / prefix}* is there as {totals[0]} shards and as {totals[1]}, so rows would count "
                "twice. Move one set away."
            )
        # A pattern may pick some shards, but not from a set that is itself incomplete.
        endings = {shard_suffix(match.string) for match in matches}
        present = [_ONE_OF.match(name) for name in os.listdir(folder) if shard_suffix(name) in endings]
        numbers = {int(m[2]) for m in present if m and m[1] == prefix and int(m[3]) == totals[0]}
        if len(numbers) < totals[0]:
            raise DoubtfulShardsError(
                f"{folder} has {len(numbers)} of the {totals[0]} shards that their names promise. Add the "
                "rest or, to take these alone, remove 'of' and the count from their names."
            )


def _check_one_split(paths: list[Path], root: Path) -> None:
    words = {path: set(re.findall("[a-z]+", _below(root, path).lower())) for path in paths}
    shared = set.intersection(*words.values())
    own = {path: some - shared for path, some in words.items()}
    train = [path for path in paths if own[path] & {"train", "training"}]
    held_out = [path for path in paths if own[path] & _HELD_OUT and path not in train]
    whole = [path for path in paths if own[path] & _WHOLE and own[path] <= {*_WHOLE, "data"}]
    remedy = "Pick the shards with a pattern, or move the others away."
    if train and held_out:
        raise DoubtfulShardsError(f"{train[0]} and {held_out[0]} are different splits of the data. {remedy}")
    if whole:
        raise DoubtfulShardsError(f"By its name, {whole[0]} holds the rows of the other shards. {remedy}")


def _below(root: Path, path: Path) -> str:
    return "/".join(path.parts[len(root.parts) :])


def _partition(path: str) -> dict[str, str]:
    pairs = (map(urllib.parse.unquote, part.split("=", 1)) for part in path.split("/")[:-1] if "=" in part)
    return {key: "" if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in pairs}


def _natural_order(path: Path) -> tuple[list[str | int], str]:
    parts = re.split(r"([0-9]+)", str(path))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)
