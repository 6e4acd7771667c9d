"""Refuses shards that may not be the whole data, once.

A folder, unlike a pattern, does not say which files are meant, so it gets `check_folder` besides.
"""

import collections
import hashlib
import os
import re

from jaxfront._core._errors import InputError
from jaxfront._io.files._stream import open_stream, suffix_of

_ENDINGS = re.compile(
    r"(?i)(\.(gz|gzip|xz|bz2|bzip2|zstd?|snappy|parquet|pq|[ct]sv|txt|npy|safetensors|.vecs|\w+bin"
    r"|bak|old|orig|tmp|part|crdownload)|~)+\Z"
)
_COPY = re.compile(r"(?i)( ?\(\d+\)|( - |[ _-])(copy|backup|bak|old)( \(?\d+\)?)?)\Z")
_ONE_OF = re.compile(r"(.*?)(\d+)[-_]of[-_](\d+)")
_OTHER_DATA = (".xlsx", ".xls", ".ods", ".npz", ".arrow", ".feather", ".orc", ".avro", ".h5", ".hdf5")
_TRAIN = re.compile(r"(?i)(?<![a-z])(train|training)(?![a-z])")
_HELD_OUT = re.compile(r"(?i)(?<![a-z])(test|validation|valid|val|dev|eval)(?![a-z])")
_WHOLE = re.compile(r"(?i)(data[\W_])?(all|combined|merged|full)([\W_]data)?\..*")


class DoubtfulShardsError(InputError):
    """`find_shards(checked=False)` takes the files as they are."""


def check_folder(folder: str, shards: list[str], others: list[str], pattern: str) -> None:
    """`others` are its files that are no `shards`. `pattern` matches the first shard, as advice."""
    places = {re.sub(r"=[^/]*", "=", os.path.dirname(name)): name for name in shards}
    train, held_out = (set(filter(split.search, shards)) for split in (_TRAIN, _HELD_OUT))
    if len(places) > 1:
        doubt = "{!r} and {!r} lie in different folders".format(*places.values())
    elif train - held_out and held_out - train:
        doubt = f"{min(train - held_out)!r} and {min(held_out - train)!r} are different splits"
    elif shards[1:] and (whole := next(filter(_WHOLE.fullmatch, shards), None)):
        doubt = f"{whole!r}, by its name, holds the rows of the other shards"
    elif other := _like_a_shard(shards, others):
        doubt = (
            f"{other!r} looks like data, but is not named as {shards[0]!r} is: convert it if it is a shard"
        )
    else:
        return
    every = f"**/{os.path.basename(pattern)}" if len(places) > 1 else pattern
    raise DoubtfulShardsError(
        f"In {folder}, {doubt}. Pick the shards with a pattern: '{folder}{every}' takes all of their kind."
    )


def _like_a_shard(shards: list[str], others: list[str]) -> str | None:
    """One of `others` that lies beside the shards and looks like data, but is no sidecar of one."""

    def shape(name: str) -> str:
        return re.sub(r"\d+", "0", os.path.basename(name).lower().partition(".")[0])

    if not others:
        return None
    home = re.sub(r"[^/]*(=.*)?\Z", "", shards[0], count=1)  # The folder above any partitions.
    kind = suffix_of(shards[0])
    stems = set(map(_stem, shards))
    shapes = set(map(shape, shards))
    for name in others:
        is_beside = re.fullmatch(rf"{re.escape(home)}([^/]*=[^/]*/)*[^/]*", name)
        is_sidecar = any(name[: dot.start()] in stems for dot in re.finditer(r"\.", name))
        is_alike = shape(name) in shapes or f"{kind}." in f"{name.lower()}." or suffix_of(name) in _OTHER_DATA
        if is_beside and is_alike and not is_sidecar:
            return name
    return None


def whole_and_once(paths: list[str]) -> list[str]:
    """Takes a file once, though it is there as a link, a compressed copy or a second download too."""
    by_file: dict[tuple[int, int], str] = {}
    for path in sorted(paths, key=lambda path: (os.path.islink(path), len(path), path)):
        status = os.stat(path)
        by_file.setdefault((status.st_dev, status.st_ino), path)
    by_stem: dict[str, str] = {}
    kept = []
    for path in by_file.values():
        first = by_stem.setdefault(_COPY.sub("", _stem(path)), path)
        if first != path and _same_content(first, path):
            continue
        if first != path and _stem(first) == _stem(path):
            raise DoubtfulShardsError(
                f"{first} and {path} look like two versions of one shard. Move one of them away, or rename "
                "one if both count."
            )
        kept.append(path)
    _check_counts(kept)
    return kept


def _stem(path: str) -> str:
    return _ENDINGS.sub("", path)


def _same_content(one: str, other: str) -> bool:
    def digest(path: str) -> bytes:
        with open_stream(path) as (stream, _):
            return hashlib.file_digest(stream, "sha256").digest()

    return digest(one) == digest(other)


def _check_counts(paths: list[str]) -> None:
    """Names such as `train-00002-of-00010` say how many shards there are."""
    series = collections.defaultdict(set)
    for folder, name in map(os.path.split, paths):
        if "of" in name and (match := _ONE_OF.match(name)):
            series[folder, match[1], suffix_of(name)].add(int(match[3]))
    for (folder, prefix, kind), totals in series.items():
        total, *more = sorted(totals)
        if more:
            raise DoubtfulShardsError(
                f"{os.path.join(folder, prefix)}* is there as {total} shards and as {more[0]}, so rows would "
                "count twice. Move one set away."
            )
        # A pattern may pick some shards, but not from a set that is itself incomplete.
        present = [_ONE_OF.match(name) for name in os.listdir(folder or ".") if suffix_of(name) == kind]
        numbers = {int(m[2]) for m in present if m and m[1] == prefix and int(m[3]) == total}
        if len(numbers) < total:
            raise DoubtfulShardsError(
                f"{folder or '.'} has {len(numbers)} of the {total} shards that their names promise. Add the "
                "rest or, to take these alone, remove 'of' and the count from their names."
            )
