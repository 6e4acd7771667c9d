"""Streams rows to the devices, a chunk at a time.

A sweep is one pass over the rows. Each process takes one range of them, cuts it into chunks, and deals those
out to its devices in turn. Each device has a pipeline that reads, copies and computes three chunks at once.
An error or Ctrl-C ends all threads before it reaches the caller.

- `_row_stream`: `open_stream` and `RowStream.sweep`, through which all other code sees the data.
- `_placement`: the devices and processes that share the rows.
- `_schedule`: the options, none of which changes a result, the size of a chunk, and which chunks stay.
- `_pipeline`: one device's threads and buffers.
- `_timeline`, `_progress`: where the time went, and the progress bar.
"""

__all__: list[str] = []
