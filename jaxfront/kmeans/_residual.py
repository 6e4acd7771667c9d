"""Residual levels: each clusters what the levels before it leave of the rows."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, overload

import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from jaxfront._core._errors import InputError, whole_number
from jaxfront._io.matrix._open import Matrix, MatrixLike, open_matrix
from jaxfront.kmeans._fit import fit
from jaxfront.kmeans._lloyd._checkpoint import CheckpointFolder, checked_folder
from jaxfront.kmeans._points._metric import Metric, metric_of, refuse_if_perhaps_cosine
from jaxfront.kmeans._points._rows import checked_centroids, digest, unit_rows
from jaxfront.kmeans._points._source import Source
from jaxfront.kmeans._predict import checked_out, predict
from jaxfront.kmeans._results import ResidualResult, Result, Step
from jaxfront.kmeans._stream._placement import Placement

_BLOCK_VALUES = 1 << 16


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

    Each level clusters the rows less their centroids of the levels before it. These residuals are worked out
    as the rows are read, and are stored nowhere.

    Args:
        data: As for `fit`.
        ks: The number of clusters at each level.
        init: "k-means++" or "random".
        metric: Under "cosine" the first level is cosine, and the others are Euclidean on what it leaves of
            the rows at length one.
        checkpoint: As for `fit`. More levels can be added later. A level starts anew if those before it take
            more steps.
        callback: As for `fit`.
        **options: The other options of `fit`, for every level.

    Returns:
        The codes, and each level's `Result`.

    Raises:
        InputError: As for `fit`.

    Example:
        >>> import numpy as np
        >>> from jaxfront import kmeans
        >>> x = np.float32([[0, 0], [0, 2], [9, 0], [9, 2]])
        >>> levels = kmeans.fit_residual(x, [2, 2])
        >>> levels.codes.shape, levels.inertia
        ((4, 2), 0.0)
    """
    placement = Placement(options.get("mesh"), options.get("axis_name"))
    with _open_rows(data, placement) as rows:
        with placement.processes.together():
            ks = _checked_ks(ks, rows.source)
            folder = checked_folder(checkpoint)
            if not isinstance(init, str):
                raise InputError(
                    "init is an array, which cannot serve every level; give 'k-means++' or 'random'."
                )
        placement.processes.agree({"ks": ks})
        codes = np.zeros((len(rows.own), len(ks)), np.int32)
        levels: list[Result] = []
        for level, k in enumerate(ks):
            matrix, level_metric = rows.level(metric, [result.centroids for result in levels], codes)
            result = fit(
                matrix,
                k,
                init=init,
                metric=level_metric,
                checkpoint=_level_folder(folder.path, levels) if folder else None,
                callback=functools.partial(_renumber, callback, levels) if callable(callback) else callback,
                **options,
            )
            codes[:, level] = result.labels
            levels.append(dataclasses.replace(result, labels=codes[:, level]))
    return ResidualResult(codes=codes, levels=tuple(levels))


@overload
def predict_residual(
    data: MatrixLike,
    centroids: Sequence[ArrayLike] | np.ndarray,
    *,
    return_distances: Literal[False] = False,
    **options: Any,
) -> np.ndarray: ...


@overload
def predict_residual(
    data: MatrixLike,
    centroids: Sequence[ArrayLike] | np.ndarray,
    *,
    return_distances: Literal[True],
    **options: Any,
) -> tuple[np.ndarray, np.ndarray]: ...


def predict_residual(  # type: ignore[misc]
    data: MatrixLike,
    centroids: Sequence[ArrayLike] | np.ndarray,
    *,
    metric: Metric | None = None,
    out: np.ndarray | None = None,
    return_distances: bool = False,
    memory_nbytes: int | None = None,
    chunk_rows: int | None = None,
    overlap: bool = True,
    progress: bool = False,
    mesh: Mesh | None = None,
    axis_name: str | None = None,
    implementation: str | None = None,
) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
    """Gives each row of `data` its code, in one pass for each level.

    Args:
        data: As for `fit`.
        centroids: Each level's, [k, d], as in `ResidualResult.centroids`.
        metric: By default that of the fit that returned `centroids`, and "euclidean" for any other arrays. It
            must be named if their first level has length one, and the rows do not.
        out: Where to write the codes: an integer array of shape [n, levels], a memory map for instance.
        return_distances: Whether to return each row's squared distance from the sum of its centroids too.
        memory_nbytes, chunk_rows, overlap, progress, mesh, axis_name, implementation: As for `predict`.

    Returns:
        The codes [n, levels], in `out` or a new int32 array. With `return_distances`, `(codes, distances)`.

    Raises:
        InputError: As for `predict`.
    """
    predict_level = functools.partial(
        predict,
        return_distances=True,
        memory_nbytes=memory_nbytes,
        chunk_rows=chunk_rows,
        overlap=overlap,
        progress=progress,
        mesh=mesh,
        axis_name=axis_name,
        implementation=implementation,
    )
    placement = Placement(mesh, axis_name)
    with _open_rows(data, placement) as rows:
        with placement.processes.together():
            codebooks, chosen_metric = _checked_codebooks(centroids, metric, rows.source)
            codes = checked_out(out, (len(rows.own), len(codebooks)), max(map(len, codebooks)))
            metric_matters = len(codebooks) > 1 or return_distances
            if metric is None and chosen_metric == "euclidean" and metric_matters:
                refuse_if_perhaps_cosine(codebooks[0], rows.source, rows.own)
        placement.processes.agree({"The number of levels": len(codebooks)})
        for level, codebook in enumerate(codebooks):
            matrix, level_metric = rows.level(chosen_metric, codebooks[:level], codes)
            codes[:, level], distances = predict_level(matrix, codebook, metric=level_metric)
    return (codes, distances) if return_distances else codes


class _Rows(NamedTuple):
    """The data, which stays open for all levels, and this process's range of it."""

    source: Source
    own: range

    def level(
        self, metric: Metric, earlier: Sequence[np.ndarray], codes: np.ndarray
    ) -> tuple[Matrix, Metric]:
        """The data and the metric of the level that follows the centroids `earlier`."""
        if not earlier:
            return self.source.matrix, metric
        return _Residuals(self, metric == "cosine", earlier, codes), "euclidean"


@contextlib.contextmanager
def _open_rows(data: MatrixLike, placement: Placement) -> Iterator[_Rows]:
    with contextlib.ExitStack() as stack:
        with placement.processes.together():
            source = Source(stack.enter_context(open_matrix(data)))
        yield _Rows(source, placement.own_rows(source.rows))


class _Residuals:
    """A `Matrix` of the rows less the centroids that `codes` name. Only this process's rows can be read."""

    def __init__(self, rows: _Rows, cosine: bool, codebooks: Sequence[np.ndarray], codes: np.ndarray) -> None:
        self.shape = (rows.source.rows, rows.source.columns)
        self.dtype = rows.source.dtype
        self.name = f"the residuals of {rows.source.name}"
        self._rows = rows
        self._cosine = cosine
        self._codebooks = [codebook.astype(self.dtype) for codebook in codebooks]
        self._codes = codes

    def read_into(self, start: int, out: np.ndarray) -> None:
        self._rows.source.read_into(start, out)
        first = self._rows.own.index(start)
        codes = np.asarray(self._codes[first : first + len(out)])
        step = max(1, _BLOCK_VALUES // self.shape[1])
        for at in range(0, len(out), step):
            block = out[at : at + step]
            if self._cosine:
                block[:] = unit_rows(block)
            with np.errstate(over="ignore"):  # An overflow is refused later, by its row.
                for level, codebook in enumerate(self._codebooks):
                    block -= codebook[codes[at : at + step, level]]

    def __getitem__(self, rows: slice, /) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        out = np.empty((stop - start, self.shape[1]), self.dtype)
        self.read_into(start, out)
        return out


def _level_folder(root: Path, earlier: Sequence[Result]) -> CheckpointFolder:
    """The checkpoint of the level that follows those `earlier`.

    A level that takes more steps changes the later ones' data and numbers. So their folders are named for
    what came before, and they start anew.
    """
    if not earlier:
        return CheckpointFolder(root / "level-0")
    history = np.append(np.concatenate([result.centroids for result in earlier]), _steps(earlier))
    path = root / f"level-{len(earlier)}-{digest(history)[:12]}"
    return CheckpointFolder(path, previous_level=_level_folder(root, earlier[:-1]).path)


def _steps(levels: Sequence[Result]) -> int:
    return sum(result.steps for result in levels)


def _renumber(callback: Callable[[Step], object], earlier: Sequence[Result], step: Step) -> None:
    callback(dataclasses.replace(step, level=len(earlier), number=_steps(earlier) + step.number))


def _checked_ks(ks: object, source: Source) -> list[int]:
    if not isinstance(ks, Sequence | np.ndarray) or np.ndim(np.array(ks, object)) != 1 or not len(ks):
        raise InputError(f"ks is {ks!r}; give the number of clusters at each level, such as [256, 256].")
    sizes = [whole_number(f"ks[{i}]", k, minimum=1) for i, k in enumerate(ks)]
    if max(sizes) > source.rows:
        raise InputError(
            f"ks has {max(sizes)}, but the data has only {source.rows} rows; give fewer clusters."
        )
    return sizes


def _checked_codebooks(
    centroids: Sequence[ArrayLike] | np.ndarray, metric: Metric | None, source: Source
) -> tuple[list[np.ndarray], Metric]:
    """Each level's centroids, and the metric of the first."""
    levels = list(centroids) if np.iterable(centroids) else []
    if not levels:
        raise InputError(f"centroids is {centroids!r}; give one array [k, d] for each level.")
    metric = metric_of(levels[0], metric)
    codebooks = [
        checked_centroids(f"centroids[{level}]", values, source.columns, metric == "cosine" and level == 0)
        for level, values in enumerate(levels)
    ]
    return codebooks, metric
