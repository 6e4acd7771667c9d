"""Moved."""

from jaxfront._io.matrix._files import load_npy  # noqa: F401
