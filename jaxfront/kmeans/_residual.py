"""Residual levels: each clusters what the levels before it leave of the rows."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from jaxfront._core._errors import InputError, whole_number
from jaxfront._core._mesh import Processes, checked_shards
from jaxfront._io.matrix._open import Matrix, MatrixLike, open_matrix
from jaxfront.kmeans._fit import fit
from jaxfront.kmeans._lloyd._checkpoint import checked_folder, digest
from jaxfront.kmeans._points._metric import metric_of, refuse_if_perhaps_cosine
from jaxfront.kmeans._points._rows import Metric, given_centroids, is_cosine, unit_rows
from jaxfront.kmeans._points._source import Source
from jaxfront.kmeans._predict import checked_out, predict
from jaxfront.kmeans._results import ResidualResult, Result, Step
from jaxfront.kmeans._stream._lanes import own_rows, processes_of

_BLOCK_VALUES = 1 << 16


class _Residuals:
    """The rows less the centroids that `codes` name, worked out as they are read. Only `own` can be read."""

    def __init__(
        self, source: Source, own: range, cosine: bool, centroids: Sequence[np.ndarray], codes: Any
    ) -> None:
        self._own = own
        self.shape, self.dtype = (source.rows, source.columns), source.dtype
        self.name = f"the residuals of {source.name}"
        self._source, self._cosine, self._codes = source, cosine, codes
        self._centroids = [level.astype(source.dtype) for level in centroids]

    def read_into(self, start: int, out: np.ndarray) -> None:
        self._source.read_into(start, out)
        first = self._own.index(start)
        codes = np.asarray(self._codes[first : first + len(out)])
        step = max(1, _BLOCK_VALUES // self.shape[1])
        for at in range(0, len(out), step):
            block = out[at : at + step]
            if self._cosine:
                block[:] = unit_rows(block)
            with np.errstate(over="ignore"):  # An overflow is refused later, by its row.
                for level, centroids in enumerate(self._centroids):
                    block -= centroids[codes[at : at + step, level]]

    def __getitem__(self, rows: slice, /) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        out = np.empty((stop - start, self.shape[1]), self.dtype)
        self.read_into(start, out)
        return out


@contextlib.contextmanager
def _open(
    data: MatrixLike, mesh: Mesh | None, axis_name: str | None
) -> Iterator[tuple[Source, range, Processes]]:
    """The rows, this process's range of them, and the processes that take part."""
    shards = checked_shards(mesh, axis_name)
    processes = processes_of(shards)
    with contextlib.ExitStack() as stack:
        with processes.together():
            source = Source(stack.enter_context(open_matrix(data)))
        yield source, own_rows(source.rows, shards), processes


def _level(
    source: Source, own: range, metric: Metric, earlier: Sequence[np.ndarray], codes: Any
) -> tuple[Matrix, Metric]:
    """The data and the metric of the level that follows the centroids `earlier`."""
    if not earlier:
        return source.matrix, metric
    return _Residuals(source, own, is_cosine(metric), earlier, codes), "euclidean"


def fit_residual(
    data: MatrixLike,
    ks: Sequence[int],
    *,
    init: str = "k-means++",
    metric: Metric = "euclidean",
    checkpoint: str | os.PathLike[str] | None = None,
    callback: Callable[[Step], object] | None = None,
    **options: Any,
) -> ResidualResult:
    """Gives each row a short code, a semantic id, with one level of clusters for each of `ks`.

        codes = kmeans.fit_residual("items.npy", [256, 256, 256]).codes

    Residuals are worked out as the rows are read, and are stored nowhere.

    Args:
      data, checkpoint, callback, options: As for `fit`. More levels can be added to a checkpoint later.
      ks: The number of clusters at each level.
      init: "k-means++" or "random".
      metric: Under "cosine" the first level is cosine, and the others are Euclidean on what it leaves of the
        rows at length one.
    """
    levels: list[Result] = []
    with _open(data, options.get("mesh"), options.get("axis_name")) as (source, own, processes):
        with processes.together():
            sizes = _checked_ks(ks, source)
            folder = None if checkpoint is None else checked_folder(checkpoint)
            if not isinstance(init, str):
                raise InputError(
                    "init is an array, which cannot serve every level; give 'k-means++' or 'random'."
                )
        processes.agree({"ks": sizes})
        codes = np.zeros((len(own), len(sizes)), np.int32)
        for level, k in enumerate(sizes):
            earlier = [result.centroids for result in levels]
            first = sum(result.steps for result in levels)
            if folder is not None:
                # A level that takes more steps changes the later ones' data and numbers: they start anew.
                suffix = f"-{digest(np.append(np.concatenate(earlier), first))[:12]}" if earlier else ""
                options["checkpoint"] = folder / f"level-{level}{suffix}"
            relay = functools.partial(_relay, callback, level, first) if callable(callback) else callback
            rows, level_metric = _level(source, own, metric, earlier, codes)
            result = fit(rows, k, init=init, metric=level_metric, callback=relay, **options)
            codes[:, level] = result.labels
            levels.append(dataclasses.replace(result, labels=codes[:, level]))
    return ResidualResult(codes=codes, levels=tuple(levels))


def _checked_ks(ks: Any, source: Source) -> list[int]:
    if not isinstance(ks, Sequence | np.ndarray) or np.ndim(np.array(ks, object)) != 1 or not len(ks):
        raise InputError(f"ks is {ks!r}; give the number of clusters at each level, such as [256, 256].")
    sizes = [whole_number(f"ks[{i}]", k, minimum=1) for i, k in enumerate(ks)]
    if max(sizes) > source.rows:
        raise InputError(
            f"ks has {max(sizes)}, but the data has only {source.rows} rows; give fewer clusters."
        )
    return sizes


def _each_level(centroids: Any) -> list[Any]:
    levels = list(centroids) if np.iterable(centroids) else []
    if not levels:
        raise InputError(f"centroids is {centroids!r}; give one array [k, d] for each level.")
    return levels


def _checked_codebooks(levels: list[Any], source: Source, cosine: bool) -> list[np.ndarray]:
    return [
        given_centroids(f"centroids[{level}]", values, source.columns, cosine and not level)
        for level, values in enumerate(levels)
    ]


def _relay(callback: Callable[[Step], object], level: int, first: int, step: Step) -> None:
    callback(dataclasses.replace(step, level=level, number=first + step.number))


def predict_residual(
    data: MatrixLike,
    centroids: Sequence[ArrayLike] | np.ndarray,
    *,
    metric: Metric | None = None,
    out: Any = None,
    return_distances: bool = False,
    memory_nbytes: int | None = None,
    chunk_rows: int | None = None,
    overlap: bool = True,
    progress: bool = False,
    mesh: Mesh | None = None,
    axis_name: str | None = None,
    implementation: str | None = None,
) -> Any:
    """The codes of the rows of `data`, [n, levels], in one pass for each level.

    Args:
      data, memory_nbytes, chunk_rows, overlap, progress, mesh, axis_name, implementation: As for `predict`.
      centroids: Each level's, [k, d], as in `ResidualResult.centroids`.
      metric: By default that of the fit that returned `centroids`, and "euclidean" for any other arrays. It
        must be named if their first level has length one, and the rows do not.
      out: Where to write the codes: an integer array of shape [n, levels], a memory map for instance.
      return_distances: Whether to return (codes, squared distances from the sums of the codes' centroids).
    """
    tuning: dict[str, Any] = {"memory_nbytes": memory_nbytes, "chunk_rows": chunk_rows, "progress": progress}
    tuning |= {"overlap": overlap, "mesh": mesh, "axis_name": axis_name, "implementation": implementation}
    with _open(data, mesh, axis_name) as (source, own, processes):
        with processes.together():
            given = _each_level(centroids)
            chosen = metric_of(given[0], metric)
            books = _checked_codebooks(given, source, is_cosine(chosen))
            out = checked_out(out, (len(own), len(books)), max(map(len, books)))
            if metric is None and chosen == "euclidean" and (len(books) > 1 or return_distances):
                refuse_if_perhaps_cosine(books[0], source, own)
        processes.agree({"The number of levels": len(books)})
        for level, book in enumerate(books):
            rows, level_metric = _level(source, own, chosen, books[:level], out)
            out[:, level], distances = predict(
                rows, book, metric=level_metric, return_distances=True, **tuning
            )
    return (out, distances) if return_distances else out
