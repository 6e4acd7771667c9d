"""Digests of arrays, and the statistics that say how large a difference is. Arrays in, arrays out.

A digest is a sum of integer hashes, each of one element and its position. So it comes out the same in any
order of summation and on any sharding. All of this runs on NumPy arrays and, under jit, on JAX's.

`_mixing` has the arithmetic, and `_leaves` turns a pytree's leaves into the words that it takes. `_digest`
gives the digest of a whole, `_fingerprint` one for each row with its sum, maximum and argmax, and `_summary`
the same for a tensor or for its slices, as the log records them. `_one_pass` is the fast path for float32 on
a device.
"""

__all__: list[str] = []
