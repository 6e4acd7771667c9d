"""How ids and rows travel between the devices of a mesh. A hash of each key picks the shard that owns it.

`_placement` says where the shards are. On the host, `_routing` works out which shard requests which key of
which owner. In the user's step, `_exchange` sends the rows by one all-to-all, and their gradients come back
by another. A row crosses to a device once, however often that device's ids repeat it.
"""

__all__: list[str] = []
