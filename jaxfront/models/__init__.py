"""Flax models. Nothing here is public."""

__all__: list[str] = []
