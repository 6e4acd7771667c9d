"""Reads `--weights`, and checks that they are those of the data's rows."""

import dataclasses
import hashlib
import os

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._io._messages import shown
from jaxfront._io.matrix._options import Reading
from jaxfront._io.matrix._rows import StoredMatrix
from jaxfront._io.matrix.decoded._decode import open_rows
from jaxfront._io.tabular._columns import name_key
from jaxfront._jobs.cluster._options import ClusterOptions
from jaxfront._jobs.cluster._side_files import read_side_file, read_whole


def read_weights(options: ClusterOptions, data: StoredMatrix) -> np.ndarray | None:
    path = options.weights
    select = options.weights_select
    rows = data.shape[0]
    if path is None:
        return None
    if path == options.data:
        reading = dataclasses.replace(options.reading, select=select, footer=options.footer or 0)
        weights = read_whole(path, "--weights", reading).array
        matrix = None
    else:
        weights, matrix, reading = read_side_file(path, "--weights", options.reading, select, rows)
    if weights.shape not in ((rows,), (rows, 1)):
        raise InputError(
            f"--weights has shape {weights.shape}, and --data has {rows:,} rows. Give one number a row; "
            "--weights_select picks a column, and --delimiter=';' keeps decimal commas in theirs."
        )
    if matrix and options.strict:
        _check_same_keys(data, options.reading, matrix, reading)
    weights = weights.reshape(rows).astype(np.float64)
    if (bad := np.flatnonzero(~np.isfinite(weights) | (weights < 0))).size:
        raise InputError(
            f"In --weights, row {bad[0]} is {weights[bad[0]]}. Give finite numbers of at least 0."
        )
    return weights


def _check_same_keys(
    rows: StoredMatrix, of_rows: Reading, weights: StoredMatrix, of_weights: Reading
) -> None:
    """Refuses weights that share a column with the data, such as `id`, and differ in its cells."""
    theirs = {name_key(name): name for name in weights.key_names}
    if not all(map(os.path.isfile, [*rows.paths, *weights.paths])):  # A pipe can be read only once.
        return
    for name in rows.key_names:
        other = theirs.get(name_key(name)) if name_key(name) else None
        if other and _column_digest(rows, of_rows, name) != _column_digest(weights, of_weights, other):
            raise InputError(
                f"The column {shown(name)} of --weights differs from that of --data, so the weights may be "
                "those of other rows. Sort them as the data is, or give --nostrict to take them in order."
            )


def _column_digest(matrix: StoredMatrix, reading: Reading, name: str) -> bytes:
    """Of a column's cells as text, however they are split into shards."""
    digest = hashlib.sha256()
    index = 0  # A shard without a header has the column where the last had it.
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
