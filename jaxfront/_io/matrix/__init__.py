"""Files of vectors, read a range of rows at a time.

`_open.open_matrix` is the public way in. It passes an array through `_in_memory`, and gives a path to
`_files.open_stored`, which opens each shard as `_formats` says. Every format ends as a `_rows.StoredMatrix`,
whose rows lie at known places in a file:

    binary/       .npy, safetensors, .fvecs, .fbin and their kin, read where they lie
    decoded/      Parquet and text, decoded once into a temporary file
    _saved_table  an embedding table's checkpoint, sorted into a temporary file
"""

__all__: list[str] = []
