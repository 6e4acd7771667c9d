"""Finds the files behind a path, and the reader for each."""

import contextlib
import glob
import os
import re
import stat
from collections.abc import Callable, Iterator

from jaxfront._errors import InputError
from jaxfront._io._stream import suffix_of
from jaxfront._io.matrix._binary import OPENERS, open_binary
from jaxfront._io.matrix._rows import Reading, Stacked, StoredMatrix
from jaxfront._io.matrix._table import open_table
from jaxfront._io.matrix._tabular import decoded_tables
from jaxfront._io.store._checkpoint import MANIFEST
from jaxfront._io.tabular._columns import listed

_TABULAR_SUFFIXES = (".parquet", ".pq", ".csv", ".tsv")
_OTHER_ARRAYS = (
    (rb"(?s)PK\x03\x04.{26}[^\0]*\.npy", "a .npz archive; unzip it, and give one of its .npy files"),
    (rb"(?s)PK\x03\x04.{26}[^\0]*data\.pkl|\x80[\x02-\x05]", "a pickle; save it as .npy or safetensors"),
    (rb"\x89HDF", "HDF5; save it as .npy or, from Python, give an h5py dataset as the data"),
)
_ONE_OF = re.compile(r"\d+-of-(\d+)\.")


@contextlib.contextmanager
def open_stored(
    path: str | os.PathLike[str],
    reading: Reading,
    notes: list[str],
    advance: Callable[[int], object] = lambda rows: None,
) -> Iterator[StoredMatrix]:
    """Opens a file, a folder of shards, a pattern or a saved table.

    `notes` gets what was left out or guessed. `advance` is told of rows that are decoded while it opens.
    """
    name = os.fspath(path)
    with contextlib.ExitStack() as stack:
        try:
            if os.path.isfile(os.path.join(name, MANIFEST)):
                matrix: StoredMatrix = stack.enter_context(open_table(name, reading))
            else:
                shards = _open_shards(stack, _shard_paths(name, notes), reading, notes, advance)
                matrix = Stacked(shards) if len(shards) > 1 else shards.popitem()[1]
        except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}. Check the path.") from error
        notes[:] = dict.fromkeys(notes)  # Shards are alike.
        matrix.name = name
        yield matrix


def _open_shards(
    stack: contextlib.ExitStack,
    paths: list[str],
    reading: Reading,
    notes: list[str],
    advance: Callable[[int], object],
) -> dict[str, StoredMatrix]:
    shards: dict[str, StoredMatrix] = {}
    for path in paths:
        if not stat.S_ISREG(os.stat(path).st_mode):
            continue  # Looking into a pipe would use up its start.
        file, opener = stack.enter_context(open_binary(path))
        if opener:
            shards[path] = opener(file, reading, notes)
        else:
            _refuse_other_arrays(path, file.read(512))
        if len(paths) > 1 and os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
            file.close()  # Unlike an unpacked copy, it can be opened again.
    if tabular := [path for path in paths if path not in shards]:
        shards |= stack.enter_context(decoded_tables(tabular, reading, notes, advance))
    return {path: shards[path] for path in paths if path in shards}


def _refuse_other_arrays(name: str, start: bytes) -> None:
    for signature, problem in _OTHER_ARRAYS:
        if re.match(signature, start):
            raise InputError(f"{name} is {problem}.")


def _shard_paths(name: str, notes: list[str]) -> list[str]:
    if os.path.isdir(name):
        paths = _files_of_folder(name, notes)
    elif "*" in name and not os.path.exists(name):
        pattern = glob.escape(name).replace("[*]", "*")
        if not (paths := [path for path in glob.glob(pattern, recursive=True) if not os.path.isdir(path)]):
            raise InputError(f"No file matches {name}. Check the pattern.")
    else:
        return [name]
    return sorted(set(paths), key=_natural_order)


def _files_of_folder(folder: str, notes: list[str]) -> list[str]:
    # Spark and its kin keep their own records under names that start like this.
    names = sorted(name for name in os.listdir(folder) if not name.startswith((".", "_")))
    kinds = {name: suffix_of(name) for name in names}
    shards = [name for name in names if kinds[name] in (*OPENERS, *_TABULAR_SUFFIXES)]
    # Beside shards that are plain or gzipped, others are most likely copies of them.
    shards = [name for name in shards if name.lower().endswith((kinds[name], ".gz"))] or shards
    suffixes = sorted({kinds[name] for name in shards})
    if not shards:
        raise InputError(
            f"{folder} has no shards: no name in it ends in {', '.join([*OPENERS, *_TABULAR_SUFFIXES])}. "
            f"Give a file, or a pattern such as '{os.path.join(folder, '*', 'part-*')}'."
        )
    if len(suffixes) > 1:
        raise InputError(
            f"{folder} has files of several kinds ({', '.join(suffixes)}); pick the shards with a pattern "
            f"such as '{os.path.join(folder, '*' + suffixes[0])}'."
        )
    totals = [int(match[1]) for name in shards if (match := _ONE_OF.search(name))]
    if totals and len(totals) < max(totals):
        raise InputError(
            f"{folder} has {len(totals)} of the {max(totals)} shards that their names promise; add the rest, "
            f"or take these alone with the pattern '{os.path.join(folder, '*' + suffixes[0])}'."
        )
    if others := sorted(set(names) - set(shards)):
        notes.append(f"Left out what is no {suffixes[0]} file: {listed(list(map(repr, others)))}.")
    return [os.path.join(folder, name) for name in shards]


def _natural_order(path: str) -> tuple[list[str | int], str]:
    """Puts `part-2` before `part-10`."""
    parts = re.split(r"([0-9]+)", path)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path
