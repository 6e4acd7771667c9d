"""What we store. docs/formats.md describes the files.

`_atomic` replaces a file in one step, and `_lock` keeps a second writer out. On these, `_document` is JSON
with a version and a checksum, and `_checkpoint` is a folder of files that one document commits. `_tree`
encodes pytrees for a checkpoint, and `_csv_output` writes results for people. `_table_file` is the embedding
table's checkpoint, which lies here because `kmeans` reads it too.
"""

__all__: list[str] = []
