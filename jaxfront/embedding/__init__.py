"""A dynamic embedding table: a device cache over host memory, trained with an optax optimizer.

A key is a feature and an id. Features are separate id spaces that share the cache and `dim`. Ids are a
dictionary of integer arrays by feature name, or one bare array, which belongs to the feature "". Keep 64-bit
ids in NumPy arrays: a 32-bit JAX array is refused if it shows signs of having been cut, which are an id below
-2**20 or from 2**31 on, or a feature that has 64-bit ids.

A call that inserts nothing refuses a feature that the table has never had, unless it has had none.
`lookup({"name": []})` adds one.

With several processes, all make the same calls in the same order, from one thread. Bad input, a full disk or
a call out of turn on one raises on all, and leaves the table usable.

- `Table`, `restore` and `expire`: all give the same arguments.
- `lookup` and `prefetch`: each gives its own ids, of the same features, and as many examples. The batch joins
  them along the first axis in the mesh's order, ragged ids with their padding. Unless each feature's first
  axis divides evenly among the devices, every process is sent all the ids, so pad and mask a large batch.
- `update`: each gives the global gradient.
- `read`, `write`, `delete`, `export_arrays` and `import_arrays`: each gives any ids, or none, and gets its
  own results. Of two writes to one key, the later process's in the mesh wins. `delete` counts globally.
- `save`: all give one folder on a shared file system. All give the same `extra`, whose global arrays are
  stored whole, or all but process 0 give None.
- `len`, `stats` and `step` are no collectives, and are global but for `stalled_seconds`.
- `ids` and `scan` are no collectives, and cover this process's shards, as `export_arrays()` does.

Attributes:
    POLICIES: The names of the eviction policies: "lru", "lfu" and "decay".
"""

from jaxfront.embedding._batch._batch import Batch
from jaxfront.embedding._cache._op import choose_implementation
from jaxfront.embedding._cache.policy._names import POLICIES
from jaxfront.embedding._cache.replay._compare import ReplayResult, replay
from jaxfront.embedding._checkpoint._save import SaveResult
from jaxfront.embedding._rows._rowwise_adagrad import rowwise_adagrad
from jaxfront.embedding._shard._stats import Stats
from jaxfront.embedding._sizing import MemoryEstimate, TrafficEstimate, estimate_memory, estimate_traffic
from jaxfront.embedding._store._arrays import ExportedArrays
from jaxfront.embedding._table import Table

__all__ = [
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
