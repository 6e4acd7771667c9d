"""Clusters the items' embeddings, and picks some clusters to show."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np

from jaxfront import embedding, kmeans
from jaxfront.runs._launch import Launch
from jaxfront.runs._train_options import TrainOptions
from jaxfront.runs._workdir import Workdir

_SHOWN_CLUSTERS, _SHOWN_ITEMS = 6, 7


class ItemRows:
    """The items' rows as a matrix that is read from the table one slice at a time."""

    dtype = np.dtype(np.float32)

    def __init__(self, table: embedding.Table, items: int) -> None:
        self._table = table
        self.shape = (items, table.dim)

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self._table.read({"item": np.arange(*rows.indices(self.shape[0]))})["item"]


def fit_items(rows: ItemRows, options: TrainOptions, workdir: Workdir, launch: Launch) -> kmeans.Result:
    """The fit, with the labels of all items on every process. The options are settled."""
    with contextlib.ExitStack() as stack:
        data: ItemRows | Path = rows
        if launch.processes.count > 1:
            data = stack.enter_context(_in_a_file(rows, options.chunk_rows, workdir))
        fit = kmeans.fit(
            data,
            cast(int, options.clusters),
            metric="cosine",
            seed=options.seed,
            chunk_rows=options.chunk_rows,
            implementation=options.implementation,
            seeding_version=workdir.seeding_version,
            mesh=launch.mesh,
        )
    return dataclasses.replace(fit, labels=launch.processes.joined(fit.labels)[0])


@contextlib.contextmanager
def _in_a_file(rows: ItemRows, chunk_rows: int, workdir: Workdir) -> Iterator[Path]:
    """Reading the table is a collective, which several processes' reader threads could not keep in step."""
    path, is_first = workdir.item_rows, workdir.processes.index == 0

    def append(chunk: np.ndarray) -> None:
        with path.open("ab") as file:
            file.write(chunk.tobytes())

    def write_header() -> None:
        with path.open("wb") as file:
            header = {"descr": rows.dtype.str, "fortran_order": False, "shape": rows.shape}
            np.lib.format.write_array_header_1_0(file, header)

    try:
        workdir.on_first(write_header)
        for start in range(0, rows.shape[0], chunk_rows):
            chunk = rows[start : start + chunk_rows if is_first else start]
            workdir.on_first(functools.partial(append, chunk))
        yield path
    finally:
        if is_first:
            path.unlink(missing_ok=True)


def examples(labels: np.ndarray, item_counts: np.ndarray, item_names: Any) -> list[dict[str, Any]]:
    """The clusters with the most interactions for each member, by their most frequent members."""
    sizes = np.bincount(labels)
    mean_counts = np.bincount(labels, item_counts) / np.maximum(sizes, _SHOWN_ITEMS)
    shown = []
    for cluster in np.argsort(-mean_counts, kind="stable")[: min(_SHOWN_CLUSTERS, np.count_nonzero(sizes))]:
        members = np.flatnonzero(labels == cluster)
        frequent = members[np.argsort(-item_counts[members], kind="stable")[:_SHOWN_ITEMS]]
        shown.append(
            {"cluster": int(cluster), "size": len(members), "items": item_names.take(frequent).to_pylist()}
        )
    return shown
