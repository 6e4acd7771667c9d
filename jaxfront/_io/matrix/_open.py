"""The public way to open a matrix."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Sequence

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spelling
from jaxfront._io.matrix._files import open_stored
from jaxfront._io.matrix._in_memory import in_memory_matrix
from jaxfront._io.matrix._options import Reading
from jaxfront._io.matrix._rows import Matrix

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
    footer: int | None = None,
    strict: bool = True,
) -> Iterator[Matrix]:
    r"""Opens a file as a matrix, for the length of a `with` block.

    `fit` and `predict` open a plain path themselves. Call this to give options, or to decode Parquet or text
    once for several calls. It warns of what it leaves out.

    Without `select`, a table's dimensions are its only column of vectors, or else all columns of numbers but
    the keys. Keys are index columns, and those whose name ends in the word `id`, `idx`, `uid`, `key`,
    `label`, `class`, `target` or `cluster`. A vector is a Parquet list, a dense or sparse vector of Spark's,
    or text: `[0.5, 1]`, `{0.5,1}`, `(0.5, 1)`, or what NumPy and torch print in full.

    Values keep their type, from float8 and bfloat16 to 64 bits, and text gives float64. Shards of different
    types are widened. A `.npy` file may be in C or Fortran order, and a `.fbin` file cropped as
    `.crop_nb_N`. A file that holds less than its header claims, or changes while it is read, is refused.

    Args:
        data: A file, a folder of shards, a pattern with `*`, or a saved table. An array passes through.
        select: A safetensors file's tensor, a saved table's features, or columns by name, by position from 1
            or as `first:last`, which includes both. Several are a list, or are joined by commas.
        delimiter: What separates the cells of text, if not as inferred.
        encoding: That of text, if it is not UTF-8.
        header: Whether the first row of text names the columns, if not as inferred.
        decimal: The decimal mark of text, "." or ",", if not as inferred.
        footer: How many rows at the end of each table are no data. By default, a row of totals is refused.
        strict: Whether to refuse what may be no plain data, such as a column of ids, a shard that is there
            twice, or a quantized tensor that has scales beside it. If not, it is read as it stands.

    Yields:
        The matrix, whose `[start:stop]` reads those rows.

    Raises:
        InputError: The file cannot be read, or could mean two things.

    Example:
        >>> import pathlib, tempfile
        >>> from jaxfront import kmeans
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "points.csv")
        ...     _ = path.write_text("name;x;y\nA;0,5;1\nB;2;3,5\n")
        ...     with kmeans.open_matrix(path, select="x,y", decimal=",") as rows:
        ...         rows[:].tolist()
        [[0.5, 1.0], [2.0, 3.5]]
    """
    reading = Reading(select, delimiter, encoding, header, decimal, footer, strict)
    if not isinstance(data, str | os.PathLike):
        if reading != Reading():
            raise InputError("data is not a path, and the options describe a file; leave them out.")
        yield in_memory_matrix(data)
        return
    with contextlib.ExitStack() as stack:
        notes: list[str] = []
        with spelling(_as_keyword):
            matrix = stack.enter_context(open_stored(data, reading, notes))
        for note in notes:
            warnings.warn(f"{data}: {note}", stacklevel=3)
        yield matrix


def _as_keyword(option: str, value: object) -> str:
    """Names the function, since `fit` and `predict` call it for a path, and have no such keywords."""
    return f"open_matrix's {option}={'' if value is None else repr(value)}"
