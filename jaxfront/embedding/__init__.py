"""A dynamic embedding table: a device cache over host memory, trained with an optax optimizer."""

from jaxfront.embedding._batch._batch import Batch
from jaxfront.embedding._cache._op import choose_implementation
from jaxfront.embedding._cache.policy._names import POLICIES
from jaxfront.embedding._cache.replay._compare import ReplayResult, replay
from jaxfront.embedding._checkpoint._arrays import ExportedArrays
from jaxfront.embedding._checkpoint._checkpoint import SaveResult
from jaxfront.embedding._rows._rowwise_adagrad import rowwise_adagrad
from jaxfront.embedding._sizing import (
    BUCKET_ROWS,
    MemoryEstimate,
    TrafficEstimate,
    estimate_memory,
    estimate_traffic,
)
from jaxfront.embedding._stats import Stats
from jaxfront.embedding._table import Table

__all__ = [
    "BUCKET_ROWS",
    "POLICIES",
    "Batch",
    "ExportedArrays",
    "MemoryEstimate",
    "ReplayResult",
    "SaveResult",
    "Stats",
    "Table",
    "TrafficEstimate",
    "choose_implementation",
    "estimate_memory",
    "estimate_traffic",
    "replay",
    "rowwise_adagrad",
]
