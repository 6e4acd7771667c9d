"""The cache in host memory. `_kernels` has its ops, whose vector searches of one bucket are in `_bucket`."""

__all__: list[str] = []
