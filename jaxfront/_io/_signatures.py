"""Moved."""

from jaxfront._io.files._signatures import is_parquet, refuse_other_formats  # noqa: F401
