"""Workdirs, and the jobs that join the libraries. Nothing here is public."""

__all__: list[str] = []
