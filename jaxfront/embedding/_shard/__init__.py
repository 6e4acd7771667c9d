"""A shard: one device's part of a table, or all of a table that has no mesh.

`_shard` says what a lookup, an update or a write does to a key: its frequency, version, admission and row.
Under it, `_tiers` knows where the key's record is, and moves it. `_blocks` applies both to any number of
keys.
"""

__all__: list[str] = []
