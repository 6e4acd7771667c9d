"""Moved."""

from jaxfront._io.matrix.decoded._decode import open_rows, read_column_names  # noqa: F401
