"""Readers of users' files, and our stored formats. Nothing here is public."""

__all__: list[str] = []
