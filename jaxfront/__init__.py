"""JAX for data that does not fit on the device and results that must repeat."""

from jaxfront._version import __version__ as __version__

__all__ = ["cost", "determinism", "embedding", "kmeans"]
