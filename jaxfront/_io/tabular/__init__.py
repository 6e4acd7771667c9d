"""Delimited text and Parquet as named columns, read in blocks.

`_open` gives a file, or several shards, as a `_columns.Tabular`. The formats are `delimited` and `_parquet`;
a new one is a function that returns a `Tabular`, and a branch in `_open.open_content`. Cells of text stay
text, until the caller gives them to `_numbers` or `ids`. `_meanings` knows what the columns' names say.
"""

__all__: list[str] = []
