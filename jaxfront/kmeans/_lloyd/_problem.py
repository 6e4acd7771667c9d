"""The arguments of `fit`, checked: first those that need no data, and then the others."""

import dataclasses
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from jaxfront._core._errors import InputError, finite_number, whole_number
from jaxfront._core._memory import require_memory
from jaxfront.kmeans._points._rows import as_array, check_rows, checked_centroids, digest
from jaxfront.kmeans._points._weights import Weights
from jaxfront.kmeans._results import Step
from jaxfront.kmeans._stream._row_stream import RowStream


@dataclasses.dataclass
class LloydOptions:
    """The options of `fit` that steer its starts."""

    k: int
    n_init: int
    max_iter: int
    tol: float
    seed: int
    callback: Callable[[Step], object] | None

    def __post_init__(self) -> None:
        self.k = whole_number("k", self.k, minimum=1, maximum=2**31 - 1)
        self.n_init = whole_number("n_init", self.n_init, minimum=1)
        self.max_iter = whole_number("max_iter", self.max_iter, minimum=0)
        self.seed = whole_number("seed", self.seed, minimum=0, maximum=2**64 - 1)
        self.tol = float(finite_number("tol", self.tol))
        if self.callback is not None and not callable(self.callback):
            raise InputError(f"callback is {self.callback!r}; give a function of one Step, or None.")


@dataclasses.dataclass(frozen=True)
class Problem:
    """Rows to cluster, and how. `sample_rows` is None also where a sample would leave no row out."""

    stream: RowStream
    weights: Weights
    init: str | np.ndarray
    sample_rows: int | None
    options: LloydOptions

    @classmethod
    def checked(
        cls,
        stream: RowStream,
        weights: ArrayLike | None,
        init: str | ArrayLike,
        sample_rows: int | None,
        options: LloydOptions,
    ) -> "Problem":
        """Refuses arguments that do not suit the data, and sizes that cannot fit in memory."""
        checked_weights = Weights.checked(weights, stream.source.rows, stream.rows, stream.processes)
        _require_enough_rows(options.k, checked_weights)
        if sample_rows is not None:
            sample_rows = whole_number("sample_rows", sample_rows, minimum=options.k)
            if sample_rows >= checked_weights.nonzero:
                sample_rows = None
        _require_memory(stream, options.k, sample_rows or 0)
        return cls(stream, checked_weights, _checked_init(init, stream, options), sample_rows, options)

    def description(self, given_weights: ArrayLike | None) -> dict[str, object]:
        """What all processes must share, and a resumed fit with the saved one. Checkpoints store it."""
        source = self.stream.source
        return {
            "shape": [source.rows, source.columns],
            "dtype": source.dtype.name,
            "k": self.options.k,
            "init": self.init if isinstance(self.init, str) else digest(self.init),
            "seed": self.options.seed,
            "tol": self.options.tol,
            "metric": "cosine" if self.stream.cosine else "euclidean",
            "weights": None if given_weights is None else digest(as_array("weights", given_weights)),
            "sample_rows": self.sample_rows,
        }


def _require_enough_rows(k: int, weights: Weights) -> None:
    if k > weights.rows:
        raise InputError(
            f"k is {k}, but the data has only {weights.rows} rows; give a smaller k or more rows."
        )
    if k > weights.nonzero:
        raise InputError(
            f"k is {k}, but only {weights.nonzero} rows have weights above zero; give a smaller k."
        )


def _require_memory(stream: RowStream, k: int, sample_rows: int) -> None:
    columns = stream.source.columns
    value_nbytes = 4 + 8  # A float32 centroid and its int64 sum.
    require_memory(value_nbytes * k * columns, f"{k:,} centroids of {columns:,} columns", "give a smaller k")
    require_memory(4 * len(stream.rows), "The labels", "share the rows among more processes")
    require_memory(sample_rows * stream.source.row_nbytes, "The sample", "give fewer sample_rows")


def _checked_init(init: str | ArrayLike, stream: RowStream, options: LloydOptions) -> str | np.ndarray:
    if isinstance(init, str):
        if init not in ("k-means++", "random"):
            raise InputError(f"init is {init!r}; give 'k-means++', 'random' or an array of centroids.")
        return init
    centroids = checked_centroids("init", init, stream.source.columns, stream.cosine)
    if len(centroids) != options.k:
        raise InputError(f"init has {len(centroids)} centroids, but k is {options.k}; make them agree.")
    if options.n_init > 1:
        raise InputError(
            f"n_init is {options.n_init}, but given centroids make every start the same; give 1."
        )
    if not stream.cosine:
        dtype = stream.source.dtype
        with np.errstate(over="ignore"):
            check_rows(f"init as {dtype}", centroids.astype(dtype), cosine=False)
    return centroids
