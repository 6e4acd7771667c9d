"""The embedding cache's kernels, and the layout that all its implementations share."""

__all__: list[str] = []
