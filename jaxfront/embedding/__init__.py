"""A dynamic embedding table: a device cache over host memory, trained with an optax optimizer."""

from jaxfront.embedding._batch._batch import Batch
from jaxfront.embedding._rows._rowwise_adagrad import rowwise_adagrad
from jaxfront.embedding._table import Table

__all__ = ["Batch", "Table", "rowwise_adagrad"]
