"""Readers of measured times of collectives."""

__all__: list[str] = []
