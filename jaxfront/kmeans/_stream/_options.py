"""The options that say how rows are streamed."""

import dataclasses

import numpy as np

from jaxfront._core._errors import InputError, whole_number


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
