"""A saved embedding table as a matrix.

Where a key's row lies in a checkpoint depends on the history of its saves, and KMeans depends on the order of
its rows. So the rows are copied to a temporary file in order of feature name and id.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spell
from jaxfront._io._messages import listed
from jaxfront._io.files._data_file import DataFile
from jaxfront._io.files._scratch import Scratch, open_scratch
from jaxfront._io.matrix._options import Reading
from jaxfront._io.matrix._rows import RowMajor
from jaxfront._io.store._table_file import ROWS, TableFile

_BUCKET_NBYTES = 1 << 25
_ROW = np.dtype("<f4")


class TableRows(RowMajor):
    """Row i belongs to the key (`feature_names[features[i]]`, `ids[i]`)."""

    def __init__(
        self, file: DataFile, dim: int, feature_names: list[str], features: np.ndarray, ids: np.ndarray
    ) -> None:
        super().__init__(file, 0, (len(ids), dim), _ROW)
        self.feature_names = feature_names
        self.features = features
        self.ids = ids


@contextlib.contextmanager
def open_table(folder: str, reading: Reading) -> Iterator[TableRows]:
    """Yields the rows of the selected features. Later saves to `folder` do not disturb them."""
    reading.refuse_all_but("select", what=f"{folder} is a saved table")
    table = TableFile(Path(folder))
    tags = table.content["features"]
    names = sorted(tags if reading.select is None else set(reading.selected(list(tags))))
    if unknown := [name for name in names if name not in tags]:
        raise InputError(
            f"{folder} has no feature {unknown[0]!r}; set {spell('select')} to some of these: "
            f"{listed(list(map(repr, tags)))}."
        )
    places, features, ids = _present_rows(table, [tags[name] for name in names])
    with open_scratch(folder) as scratch:
        _copy_in_order(table, places, scratch)
        yield TableRows(scratch.written(), table.content["dim"], names, features, ids)


def _present_rows(table: TableFile, tags: list[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each key that has a row now: its place among all elements, its index in `tags`, and its id."""
    lengths = [part.length for part in table.parts]
    all_ids = np.empty(sum(lengths), np.int64)
    all_tags = np.empty(sum(lengths), np.uint32)
    end = 0
    for part in table.parts:
        for block in table.blocks(part):
            start, end = end, end + len(block)
            all_ids[start:end] = block["id"]
            all_tags[start:end] = block["feature"]
    is_row = np.repeat(np.array([part.kind == ROWS for part in table.parts], bool), lengths)
    by_feature = [np.empty(0, np.intp)]
    for tag in tags:
        places = np.flatnonzero(all_tags == tag)[::-1]  # So that a key's last appearance is found first.
        places = places[np.unique(all_ids[places], return_index=True)[1]]
        by_feature.append(places[is_row[places]])
    places = np.concatenate(by_feature)
    features = np.repeat(np.arange(len(tags), dtype=np.int32), list(map(len, by_feature[1:])))
    return places, features, all_ids[places]


def _copy_in_order(table: TableFile, places: np.ndarray, scratch: Scratch) -> None:
    """Writes the element at `places[i]` as row i, with no random access to either file.

    Each row is first added to the stretch of the file, or bucket, in which it belongs. Then each bucket is
    put in order in memory.
    """
    dim = table.content["dim"]
    row_nbytes = dim * _ROW.itemsize
    bucket_rows = max(1, _BUCKET_NBYTES // row_nbytes)
    starts = np.arange(0, len(places), bucket_rows)
    buckets = np.full(sum(part.length for part in table.parts), -1, np.int32)
    buckets[places] = np.arange(len(places)) // bucket_rows
    ends = starts.tolist()  # The row at which each bucket goes on.
    done = 0
    for part in table.parts:
        if not (buckets[done : done + part.length] >= 0).any():
            done += part.length
            continue
        for block in table.blocks(part):
            of_block = buckets[done : done + len(block)]
            done += len(block)
            order = np.argsort(of_block, kind="stable")
            for group in np.split(order, np.flatnonzero(np.diff(of_block[order])) + 1):
                if (bucket := of_block[group[0]]) >= 0:
                    scratch.write(ends[bucket] * row_nbytes, block["row"][group])
                    ends[bucket] += len(group)
    for start, end in zip(starts.tolist(), ends, strict=True):
        arrived = np.empty((end - start, dim), _ROW)
        scratch.written().read_into(start * row_nbytes, arrived)
        # They arrived in the order of their places.
        scratch.write(start * row_nbytes, arrived[np.argsort(np.argsort(places[start:end]))])
