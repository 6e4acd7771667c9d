"""Matrices that are read a range of rows at a time."""

import contextlib
import dataclasses
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from jaxfront._errors import InputError
from jaxfront._io.matrix._files import open_stored
from jaxfront._io.matrix._rows import Reading, check_matrix

_FLAG = re.compile(rf"(?<= )--({'|'.join(field.name for field in dataclasses.fields(Reading))})\b=?")


class Matrix(Protocol):
    """Anything with a shape, a dtype and `[start:stop]`."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> Any: ...

    def __getitem__(self, rows: slice, /) -> Any: ...


MatrixLike = Matrix | str | os.PathLike[str]


@contextlib.contextmanager
def open_matrix(
    data: MatrixLike,
    *,
    select: str | Sequence[str] | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    header: bool | None = None,
    decimal: str | None = None,
) -> Iterator[Matrix]:
    """Opens a file as a matrix with `shape`, `dtype` and `[start:stop]`, for the length of a `with` block.

        with kmeans.open_matrix("model.safetensors", select="wte.weight") as rows:
            result = kmeans.fit(rows, 1024)

    `fit` and `predict` open a plain path themselves. Call this to give options, or to decode Parquet or text
    once for several calls. It warns of what it leaves out or guesses.

    Args:
      data: A file, a folder of shards, a pattern with `*`, or a saved table. An array passes through.
      select: A safetensors file's tensor, a table's features, or columns by name, by position from 1 or as
        `first:last`. Several are a list, or are joined by commas.
      delimiter, encoding, header, decimal: How text is written, if not as inferred. `decimal` is "." or ",".
    """
    reading = Reading(select, delimiter, encoding, header, decimal)
    if not isinstance(data, str | os.PathLike):
        if not all(hasattr(data, name) for name in ("shape", "dtype", "__getitem__")):
            raise InputError(
                f"data is a {type(data).__name__}; give a path, or an array or anything else with "
                "shape, dtype and row slicing."
            )
        if reading != Reading():
            raise InputError("data is not a path, and the options describe a file; leave them out.")
        check_matrix("data", data.shape, data.dtype)
        yield data
        return
    with contextlib.ExitStack() as stack:
        notes: list[str] = []
        try:
            matrix = stack.enter_context(open_stored(data, reading, notes))
        except InputError as error:
            raise InputError(_with_keywords(str(error))) from None
        for note in notes:
            warnings.warn(_with_keywords(f"{data}: {note}"), stacklevel=3)
        yield matrix


def _with_keywords(message: str) -> str:
    """The readers name the command's flags, where a Python caller has keywords."""
    message = message.replace(" --header or --noheader", " --header=True or False")
    message = message.replace(" --noheader", " --header=False")
    return _FLAG.sub(r"open_matrix's \1=", message)
