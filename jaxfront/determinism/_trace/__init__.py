"""Looks inside a traced function: taps its flax layers, or watches its operations.

Both rest on one interpreter (`_interpreter`), which evaluates a jaxpr again under the caller's trace. It
keeps loops, branches, `shard_map` and custom derivatives intact, and shows an observer each equation's
results.

- `tap` traces a model with an identity after each layer (`_layers`). Its observer fingerprints those values,
  which leave the program as extra outputs.
- A `Probe` sends the results of chosen operations to the host through callbacks. `_graph` says which
  operations feed which, and `_source_lines` where each was called. The checks use these to find an operation
  at fault.
"""

__all__: list[str] = []
