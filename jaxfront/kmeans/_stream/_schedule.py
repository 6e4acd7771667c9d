"""Cuts a process's rows into chunks that fit each device's budget."""

import dataclasses

from jaxfront._core._errors import InputError
from jaxfront.kmeans._stream._options import StreamOptions

IN_FLIGHT = 3
"""One chunk is read while a second is copied and a third is computed."""

_MOST_CHUNK_NBYTES = 32 << 20
_MOST_CHUNK_ROWS = 1 << 20  # Labels and distances of a chunk outweigh its rows if those are narrow.
_ROW_MULTIPLE = 1024  # Whole tiles need no padding.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule:
    """Which chunks each device takes. Chunk i goes to device i % devices.

    Attributes:
        rows: This process's rows.
        chunk_rows: The rows in every chunk but the last.
        devices: How many devices share the chunks.
        resident_chunks: How many chunks each device has room to keep between sweeps.
        read_ahead: How many chunks a device may have read and not finished.
        cyclic: Whether there may be more than one sweep.
    """

    rows: range
    chunk_rows: int
    devices: int
    resident_chunks: int
    read_ahead: int
    cyclic: bool

    def chunks_of(self, device: int) -> range:
        """The numbers of a device's chunks."""
        return range(device, -(-len(self.rows) // self.chunk_rows), self.devices)

    def rows_of(self, chunk: int) -> range:
        """The numbers of a chunk's rows in the whole source."""
        first = chunk * self.chunk_rows
        return self.rows[first : first + self.chunk_rows]

    def resident_of(self, device: int) -> set[int]:
        """The chunks that stay on a device. Spread evenly, they give the reader time for those between."""
        if not self.cyclic:
            return set()
        chunks = self.chunks_of(device)
        share = [i * self.resident_chunks // max(len(chunks), 1) for i in range(len(chunks) + 1)]
        return {chunk for i, chunk in enumerate(chunks) if share[i + 1] > share[i]}


def fit_to_budget(
    device_rows: int, row_nbytes: int, options: StreamOptions, spare_nbytes: int, *, shared: bool
) -> tuple[int, int]:
    """The rows in a chunk, and how many chunks can stay on a device.

    Args:
        device_rows: The most rows that a device takes in a sweep.
        row_nbytes: The size of a row.
        options: The user's limits.
        spare_nbytes: The budget, if the user gives none.
        shared: Whether the rows are shared among several devices.
    """
    budget_rows = (options.memory_nbytes or spare_nbytes) // row_nbytes
    chunk_rows = options.chunk_rows or _default_chunk_rows(budget_rows, row_nbytes)
    chunk_rows = max(1, min(chunk_rows, device_rows))
    chunks = -(-device_rows // chunk_rows)
    if shared and chunks:  # As many chunks, but of one size, so that no device idles in the last.
        chunk_rows = -(-device_rows // chunks)
    if budget_rows >= device_rows:
        return chunk_rows, chunks
    if options.memory_nbytes and budget_rows < IN_FLIGHT * chunk_rows:
        needed_nbytes = min(IN_FLIGHT * chunk_rows, device_rows) * row_nbytes
        alternative = ", or a smaller chunk_rows" if chunk_rows > 1 else ""
        raise InputError(
            f"memory_nbytes is {options.memory_nbytes:,}, but {IN_FLIGHT} chunks of {chunk_rows:,} rows must "
            f"fit in it; give at least {needed_nbytes:,}{alternative}."
        )
    return chunk_rows, max(0, budget_rows // chunk_rows - IN_FLIGHT)


def _default_chunk_rows(budget_rows: int, row_nbytes: int) -> int:
    rows = min(budget_rows // IN_FLIGHT, _MOST_CHUNK_NBYTES // row_nbytes, _MOST_CHUNK_ROWS)
    return rows - rows % _ROW_MULTIPLE if rows > _ROW_MULTIPLE else rows
