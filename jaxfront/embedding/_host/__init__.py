"""What a shard keeps on the host: the index of all its keys, and the records that are not cached.

The index holds each key's frequency, version and whereabouts. A key's handle is the number of its entry
there, which it keeps until it is removed. A handle of -1 is no key.
"""

__all__: list[str] = []
