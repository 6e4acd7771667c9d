"""The cache: a directory of keys, and a record for each of its slots.

It is 128-way set-associative: a key hashes to one bucket, and one vector comparison finds it there. A miss
takes the slot with the least score, but never one that the same batch uses. `jaxfront.pallas.cache._layout`
defines the directory and its ops, on which all implementations agree bit for bit.

- `_interface` is what a shard asks of a cache, and `_op` picks the implementation.
- `cpu` keeps the cache in host memory, and `device` on a JAX device, with XLA or the Pallas kernels.
- `policy` gives the scores, and so decides what is evicted.
- `replay` runs a trace through the directory alone.
"""

__all__: list[str] = []
