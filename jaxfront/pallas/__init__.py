"""Mosaic GPU kernels, written in Pallas. Nothing here is public."""

__all__: list[str] = []
