"""Delimited text and Parquet as named columns, read in blocks.

`_open.open_tabular` gives one file as a `_columns.Tabular`, and `_dataset.open_dataset` gives several shards
as one. The formats are `delimited` and `_parquet`; a new one is a function that returns a `Tabular`, and a
branch in `_open.open_content`. Cells of text stay text, until the caller gives them to `_numbers` or `ids`.
`_meanings` keeps a reader from taking a column whose name says that it holds something else.
"""

__all__: list[str] = []
