"""Invariant attention, on blocks of one fixed shape.

A query block is a fixed number of consecutive queries of one request, and a tile holds a fixed number of
query blocks. A tile meets the keys in blocks that start at multiples of the block size, in rising order, with
an online softmax. A key block that a query does not see leaves its running result as it was, bit for bit. So
it does not matter which blocks are visited for the sake of its neighbours, nor how long the cache is.

`_op` checks the arguments and turns the options into a range of keys for each query. `_forward` and
`_backward` hold the arithmetic, and `_tile` reads keys, masks and biases for both.

The letters in shapes are: B requests, T queries and S keys of each, N query heads, K key heads, H the width
of a key and V that of a value; L query blocks in a tile, Q queries in such a block, G = N / K, R = Q * G, and
C keys in a key block.
"""

__all__: list[str] = []
