"""Clusters the items' embeddings, and picks some clusters to show."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import numpy as np
import pyarrow as pa

from jaxfront import embedding, kmeans
from jaxfront._io.store._atomic import writing_to
from jaxfront._jobs.train._files import ITEM_ROWS
from jaxfront._jobs.train._options import TrainOptions
from jaxfront._run._outcome import Results
from jaxfront._run.launch._launch import Launch
from jaxfront._run.workdir._workdir import Workdir

_SHOWN_CLUSTERS, _SHOWN_ITEMS = 6, 7


@contextlib.contextmanager
def item_rows(table: embedding.Table, items: int, chunk_rows: int, workdir: Workdir) -> Iterator[Path]:
    """Collective: the items' rows in a temporary file, which needs the table no more.

    KMeans could read the table itself, but not with several processes: reading it is a collective, which
    their reader threads could not keep in step.
    """
    path = workdir.path / ITEM_ROWS
    is_first = workdir.processes.index == 0
    header = {"descr": np.dtype(np.float32).str, "fortran_order": False, "shape": (items, table.dim)}

    def append(chunk: np.ndarray) -> None:
        with writing_to(path), path.open("ab") as file:
            file.write(chunk.tobytes())

    def write_header() -> None:
        with writing_to(path), path.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, header)

    try:
        workdir.on_first(write_header)
        for start in range(0, items, chunk_rows):
            ids = np.arange(start, min(start + chunk_rows, items) if is_first else start)
            workdir.on_first(functools.partial(append, table.read({"item": ids})["item"]))
        del table
        yield path
    finally:
        if is_first:
            path.unlink(missing_ok=True)


def fit_items(rows: Path, options: TrainOptions, launch: Launch) -> kmeans.Result:
    """The fit, with the labels of all items on every process. The options are settled."""
    fit = kmeans.fit(
        rows,
        cast(int, options.clusters),
        metric="cosine",
        seed=options.seed,
        chunk_rows=options.chunk_rows,
        implementation=options.implementation,
        mesh=launch.mesh,
    )
    return dataclasses.replace(fit, labels=launch.processes.joined(fit.labels)[0])


def example_clusters(labels: np.ndarray, item_counts: np.ndarray, item_names: pa.Array) -> list[Results]:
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
