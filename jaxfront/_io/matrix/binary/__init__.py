"""Formats whose rows are read where they lie. Only the header needs code, which is a `_formats.Opener`."""

__all__: list[str] = []
