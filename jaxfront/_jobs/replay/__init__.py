"""The traces that `replay` runs through a cache."""

__all__: list[str] = []
