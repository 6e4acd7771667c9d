"""Moved."""

from jaxfront._io.matrix._saved_table import TableRows  # noqa: F401
