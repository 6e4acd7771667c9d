"""Lines up the files that `jaxfront cluster` reads beside its data: centroids by column, weights by row."""

import hashlib
import os
import re
from collections.abc import Sequence

from jaxfront._core._errors import InputError
from jaxfront._io._messages import listed, shown
from jaxfront._io.matrix._options import Reading
from jaxfront._io.matrix._rows import StoredMatrix
from jaxfront._io.matrix.decoded._decode import open_rows
from jaxfront._io.tabular._columns import name_key


def column_order(fitted: Sequence[str] | None, names: Sequence[str] | None) -> list[int] | None:
    """For each column of the data, the centroids' column of that name. None if positions are all there is."""
    if not fitted or not names or list(fitted) == list(names):
        return None
    for key in (str, name_key):
        places = {key(name): index for index, name in enumerate(fitted)}
        if len(places) == len(fitted) and sorted(places) == sorted(map(key, names)):
            return [places[key(name)] for name in names]
    if _only_count(fitted) or _only_count(names):
        return None
    raise InputError(
        f"The centroids have the columns {listed(list(map(shown, fitted)))}, and --data has "
        f"{listed(list(map(shown, names)))}. Choose the same ones with --select, or give --nostrict to match "
        "the columns by position."
    )


def _only_count(names: Sequence[str]) -> bool:
    """Whether these are what pandas, R or Spark call columns that have no names."""
    numbers = [re.sub(r"\A(V|X|_c|column_?)", "", name) for name in names]
    return any(numbers == list(map(str, range(first, first + len(names)))) for first in (0, 1))


def check_same_keys(rows: StoredMatrix, of_rows: Reading, weights: StoredMatrix, of_weights: Reading) -> None:
    """Refuses weights that share a column with the data, such as `id`, and differ in its cells."""
    theirs = {name_key(name): name for name in weights.key_names}
    if not all(map(os.path.isfile, [*rows.paths, *weights.paths])):  # A pipe can be read only once.
        return
    for name in rows.key_names:
        other = theirs.get(name_key(name)) if name_key(name) else None
        if other and _digest(rows, of_rows, name) != _digest(weights, of_weights, other):
            raise InputError(
                f"The column {shown(name)} of --weights differs from that of --data, so the weights may be "
                "those of other rows. Sort them as the data is, or give --nostrict to take them in order."
            )


def _digest(matrix: StoredMatrix, reading: Reading, name: str) -> bytes:
    """Of a column's cells as text, however they are split into shards."""
    digest, index = hashlib.sha256(), 0
    for path in matrix.paths:
        with open_rows(path, reading) as (table, _):
            index = table.names.index(name) if table.names and name in table.names else index
            held: list[object] = []
            for block in table.blocks([index]):
                held += block.columns[0].to_pylist()
                end = max(0, len(held) - (reading.footer or 0))
                digest.update("".join(f"{str(cell).strip()}\0" for cell in held[:end]).encode())
                del held[:end]
    return digest.digest()
