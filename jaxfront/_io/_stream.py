"""Moved."""

from jaxfront._io.files._stream import open_stream, suffix_of  # noqa: F401
