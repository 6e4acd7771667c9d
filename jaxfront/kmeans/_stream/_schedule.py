"""The options of a stream, and the chunks that they cut a process's rows into."""

import dataclasses

import numpy as np

from jaxfront._core._errors import InputError, whole_number

IN_FLIGHT = 3
"""One chunk is read while a second is copied and a third is computed."""

_MOST_CHUNK_NBYTES = 32 << 20
_MOST_CHUNK_ROWS = 1 << 20  # Labels and distances of a chunk outweigh its rows if those are narrow.
_ROW_MULTIPLE = 1024  # Whole tiles need no padding.


@dataclasses.dataclass
class StreamOptions:
    """The keywords that `fit` and `predict` share, checked. Their mesh is in a `Placement`."""

    memory_nbytes: int | None
    chunk_rows: int | None
    overlap: bool
    progress: bool
    implementation: str | None

    def __post_init__(self) -> None:
        if self.memory_nbytes is not None:
            self.memory_nbytes = whole_number("memory_nbytes", self.memory_nbytes, minimum=1)
        if self.chunk_rows is not None:
            self.chunk_rows = whole_number("chunk_rows", self.chunk_rows, minimum=1)
        if not isinstance(self.overlap, bool | np.bool_):
            raise InputError(f"overlap is {self.overlap!r}; give True or False.")


class Schedule:
    """Which chunks each device takes. Chunk i goes to device i % devices.

    Attributes:
        rows: This process's rows.
        chunk_rows: The rows in every chunk but the last.
        read_ahead: How many chunks a device may have read and not finished.
        cyclic: Whether there may be more than one sweep.
    """

    def __init__(
        self,
        rows: range,
        row_nbytes: int,
        devices: int,
        options: StreamOptions,
        spare_nbytes: int,
        cyclic: bool,
    ) -> None:
        self.rows = rows
        self.read_ahead = IN_FLIGHT if options.overlap else 1
        self.cyclic = cyclic
        self._devices = devices

        device_rows = -(-len(rows) // devices)
        budget_rows = (options.memory_nbytes or spare_nbytes) // row_nbytes
        chunk_rows = options.chunk_rows or _default_chunk_rows(budget_rows, row_nbytes)
        chunk_rows = max(1, min(chunk_rows, device_rows))
        chunks = -(-device_rows // chunk_rows)
        if devices > 1 and chunks:  # As many chunks, but of one size, so that no device idles in the last.
            chunk_rows = -(-device_rows // chunks)
        self.chunk_rows = chunk_rows

        all_fit = budget_rows >= device_rows
        self._resident_chunks = chunks if all_fit else max(0, budget_rows // chunk_rows - IN_FLIGHT)
        if options.memory_nbytes and budget_rows < (needed_rows := min(IN_FLIGHT * chunk_rows, device_rows)):
            alternative = ", or a smaller chunk_rows" if chunk_rows > 1 else ""
            raise InputError(
                f"memory_nbytes is {options.memory_nbytes:,}, but {IN_FLIGHT} chunks of {chunk_rows:,} rows "
                f"must fit in it; give at least {needed_rows * row_nbytes:,}{alternative}."
            )

    def chunks_of(self, device: int) -> range:
        """The numbers of a device's chunks."""
        return range(device, -(-len(self.rows) // self.chunk_rows), self._devices)

    def rows_of(self, chunk: int) -> range:
        """The numbers of a chunk's rows in the whole source."""
        first = chunk * self.chunk_rows
        return self.rows[first : first + self.chunk_rows]

    def resident_of(self, device: int) -> set[int]:
        """The chunks that stay on a device. Spread evenly, they give the reader time for those between."""
        if not self.cyclic:
            return set()
        chunks = self.chunks_of(device)
        share = [i * self._resident_chunks // max(len(chunks), 1) for i in range(len(chunks) + 1)]
        return {chunk for i, chunk in enumerate(chunks) if share[i + 1] > share[i]}


def _default_chunk_rows(budget_rows: int, row_nbytes: int) -> int:
    rows = min(budget_rows // IN_FLIGHT, _MOST_CHUNK_NBYTES // row_nbytes, _MOST_CHUNK_ROWS)
    return rows - rows % _ROW_MULTIPLE if rows > _ROW_MULTIPLE else rows
