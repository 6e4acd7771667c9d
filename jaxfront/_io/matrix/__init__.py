"""Files of vectors, read a range of rows at a time."""

__all__: list[str] = []
