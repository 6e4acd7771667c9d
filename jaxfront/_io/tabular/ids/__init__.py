"""A column of ids as int32 codes, numbered by first appearance, and the name of each code.

`_vocabulary` encodes the column with the Numba kernels of `_hash_table`. `_checks` then looks for damage.
"""

__all__: list[str] = []
