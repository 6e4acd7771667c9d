"""Figures for a paper, drawn from workdirs alone. Nothing here is public."""

__all__: list[str] = []
