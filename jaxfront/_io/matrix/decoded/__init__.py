"""Parquet and text as matrices.

Neither can be read from a given row on, and decoding is slower than a pass of KMeans. So `_decode` writes
them once, block by block, into a temporary file.

`_dimensions` chooses the columns. `_columns` and `_vectors` turn their cells into numbers, and `_words` reads
word vectors, which are no CSV. Unless `strict` is off, `_unnamed_keys` looks for a column of ids and
`_totals` for a row of sums, since either would ruin a clustering without an error.
"""

__all__: list[str] = []
