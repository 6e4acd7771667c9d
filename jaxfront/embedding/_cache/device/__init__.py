"""The cache on a JAX device, where its keys, scores and records stay.

The index tells the host which keys will miss, so a lookup sends the ids and the missed records, and waits for
nothing. The slots and the victims are on their way back while the device runs the user's step, and `update`
waits for them once. A batch that overflows a bucket costs a second wait.

`_cache` drives the programs of `_directory` and `_records`. The directory's ops are `_xla`, the reference, or
the kernels of `jaxfront.pallas.cache`, which must first pass `_self_check`.
"""

__all__: list[str] = []
