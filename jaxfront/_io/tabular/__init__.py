"""Delimited text and Parquet as named columns, read in blocks."""

__all__: list[str] = []
