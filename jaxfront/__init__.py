"""JAX for data that does not fit on the device and results that must repeat."""

__all__ = ["cost", "determinism", "embedding", "kmeans"]
