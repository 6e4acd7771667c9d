"""Moved."""

from jaxfront._io.files._text import split_lines, text_chunks, whole_text  # noqa: F401
