"""Run twice at once by test_sharding.py: each process records a batch that is sharded over both."""

import sys

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxfront import determinism
from tests import unoptimised

unoptimised.for_this_process()
sharding = NamedSharding(Mesh(np.array(jax.devices()), ("d",)), PartitionSpec("d"))
logits, tokens = (
    jax.make_array_from_callback(x.shape, sharding, x.__getitem__)
    for x in (np.eye(4, dtype=np.float32), np.arange(4, dtype=np.int32))
)
with determinism.Recorder(f"{sys.argv[1]}/") as log:
    slots = {"requests": list("abcd"), "positions": [0] * 4, "stage": "prefill"}
    log.record_batch(0, tokens, **slots)
    log.record(0, {"logits": logits}, **slots)
