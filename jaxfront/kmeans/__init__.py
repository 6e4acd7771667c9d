"""Exact KMeans on data that is streamed in chunks.

`fit` finds centroids, and `predict` labels rows with them. Both read the data a chunk at a time, so it need
not fit in memory. `assign` labels an array inside traced code. `fit_residual` and `predict_residual` stack
levels of clusters, which gives each row a short code.

Every row gets its true nearest centroid. For one implementation, a result has the same bits for any chunk
size, memory budget, thread count and mesh, and after a resume.
"""

from jaxfront._io.matrix._open import Matrix, open_matrix
from jaxfront.kmeans._assign import assign
from jaxfront.kmeans._engines._choice import choose_implementation
from jaxfront.kmeans._fit import fit
from jaxfront.kmeans._predict import predict
from jaxfront.kmeans._residual import fit_residual, predict_residual
from jaxfront.kmeans._results import ResidualResult, Result, Step
from jaxfront.kmeans._stream._timeline import Event, Timings

__all__ = [
    "Event",
    "Matrix",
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
