"""Formats whose rows are read where they lie, so that only the header needs code.

Each module has functions of the type `_formats.Opener`.
"""

__all__: list[str] = []
