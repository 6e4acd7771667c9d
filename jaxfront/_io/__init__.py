"""Users' files as text, tables and matrices, and the files that we store."""

__all__: list[str] = []
