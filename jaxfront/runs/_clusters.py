"""Clusters the items' embeddings, and picks some clusters to show."""

from typing import Any

import numpy as np

from jaxfront import embedding

_SHOWN_CLUSTERS, _SHOWN_ITEMS = 6, 7


class ItemRows:
    """The items' rows as a matrix that is read from the table one slice at a time."""

    dtype = np.dtype(np.float32)

    def __init__(self, table: embedding.Table, items: int) -> None:
        self._table = table
        self.shape = (items, table.dim)

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self._table.read({"item": np.arange(*rows.indices(self.shape[0]))})["item"]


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
