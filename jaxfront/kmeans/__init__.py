"""Exact KMeans on data that is streamed in chunks."""

from jaxfront.io._matrix import open_matrix
from jaxfront.kmeans._assign import assign
from jaxfront.kmeans._fit import Result, fit
from jaxfront.kmeans._predict import predict

__all__ = ["Result", "assign", "fit", "open_matrix", "predict"]
