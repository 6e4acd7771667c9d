"""Reads timings of collectives from other programs' files, as `Measurement`s of full buffers in seconds.

Each format is one module with a `FORMAT`, and one entry of `FORMATS` in `_formats.py`. To add one:

- For rows and columns, describe the columns in a `TableFormat`, as `_vidur.py` does. `_table.py` does the
  reading, of CSV and Parquet alike.
- For any other text, give a `PrintedFormat` two functions, as `_nccl_json.py` does.

`_source.py` has what every reader is given, and `_nccl_run.py` what the two formats of nccl-tests share.
Users find the formats in docs/data.md, and their rules in the docstring of `read_measurements`.
"""

__all__: list[str] = []
