"""The figure of `replay`: hit rate against cache size."""

__all__: list[str] = []
