"""A table's calls, over all its shards and processes. `Table` documents them.

`_state` holds the shards and what they share, and `_options` checks what they are made from. `_training` has
`lookup`, `prefetch` and `update`, and `_bulk` the calls that read and write keys by hand. On a mesh,
`_sharded_lookup` and `_owners` get each key to its shard.

With several processes, a call checks its arguments inside `Store.together`, so bad input on one raises on
all.
"""

__all__: list[str] = []
