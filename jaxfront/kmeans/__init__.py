"""Exact KMeans on data that is streamed in chunks."""

from jaxfront._io.matrix._open import open_matrix
from jaxfront.kmeans._assign import assign
from jaxfront.kmeans._engines._op import choose_implementation
from jaxfront.kmeans._fit import fit
from jaxfront.kmeans._predict import predict
from jaxfront.kmeans._residual import fit_residual, predict_residual
from jaxfront.kmeans._results import ResidualResult, Result, Step
from jaxfront.kmeans._stream._timeline import Timings

__all__ = [
    "ResidualResult",
    "Result",
    "Step",
    "Timings",
    "assign",
    "choose_implementation",
    "fit",
    "fit_residual",
    "open_matrix",
    "predict",
    "predict_residual",
]
