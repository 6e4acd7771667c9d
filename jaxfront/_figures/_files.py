"""The three files of a figure. The same rows give the same bytes, since no file holds a date."""

import io
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from jaxfront._figures._page import Page
from jaxfront._figures._style import styled

Row = TypeVar("Row", bound=NamedTuple)  # Its fields are the CSV's columns.


def render(
    name: str, rows: list[Row], draw: Callable[[Page, list[Row]], None], inches: float
) -> dict[str, bytes]:
    """The contents of the PDF, the PNG and the CSV, by suffix."""
    pdf, png = io.BytesIO(), io.BytesIO()
    with styled():
        page = Page(inches)
        draw(page, rows)
        figure = page.laid_out()
        figure.savefig(
            pdf, format="pdf", metadata={"Title": name, "Creator": "jaxfront", "CreationDate": None}
        )
        figure.savefig(png, format="png", metadata={"Software": "jaxfront"})
    return {"pdf": pdf.getvalue(), "png": png.getvalue(), "csv": _csv(rows)}


def _csv(rows: Sequence[NamedTuple]) -> bytes:
    from jaxfront._io.store._csv_output import write_csv

    columns = map(_encodable, zip(*rows, strict=True))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.csv")
        write_csv(path, dict(zip(rows[0]._fields, columns, strict=True)))
        return path.read_bytes()


def _encodable(column: Sequence[object]) -> list[object]:
    """The name of a file or a folder may hold bytes that are not UTF-8."""
    return [
        cell.encode(errors="backslashreplace").decode() if isinstance(cell, str) else cell for cell in column
    ]
