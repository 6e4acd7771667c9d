"""Reads a trace: ids in the order of their use.

`_read` tells the format from the content. `_table` reads text and Parquet, `_npy` reads .npy, and `_raw`
reads integers with no header.
"""

__all__: list[str] = []
