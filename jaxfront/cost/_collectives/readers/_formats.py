"""The list of formats, and the reading of a file in whichever of them it is."""

import itertools
import warnings

from jaxfront._core._errors import InputError
from jaxfront._io.files._signatures import refuse_other_formats
from jaxfront._io.files._stream import open_stream
from jaxfront._io.files._text import whole_text
from jaxfront._io.tabular._columns import Tabular
from jaxfront._io.tabular._open import open_content
from jaxfront._io.tabular.delimited._open import open_delimited
from jaxfront.cost._collectives._measurement import Measurement
from jaxfront.cost._collectives.readers import _aiconfigurator, _nccl_json, _nccl_log, _plain, _vidur
from jaxfront.cost._collectives.readers._source import PrintedFormat, Source
from jaxfront.cost._collectives.readers._table import TableFormat, expected_columns, read_table

FORMATS: tuple[PrintedFormat | TableFormat, ...] = (
    _nccl_json.FORMAT,
    _nccl_log.FORMAT,
    _vidur.FORMAT,
    _aiconfigurator.FORMAT,
    _plain.FORMAT,
)
"""The first that fits a file reads it. Printed formats are tried before tables."""


def read_file(source: Source) -> list[Measurement]:
    """Every measurement in the file, of which there must be some."""
    measurements = _read(source)
    notes = dict.fromkeys(source.notes)
    if not measurements:
        cause = f"{source.name}: it times no collective above size 0; give a file that does."
        raise InputError(" ".join([cause, *notes]))
    for note in notes:
        warnings.warn(f"{source.name}: {note}", stacklevel=3)
    return measurements


def _read(source: Source) -> list[Measurement]:
    tables = [one for one in FORMATS if isinstance(one, TableFormat)]
    with open_stream(source.name) as (stream, _):
        head = stream.peek()
        with open_content(stream, source.text_format, source.notes, any_text=True) as content:
            if isinstance(content, Tabular):
                return read_table(content, tables, source)
            chunks, chunks_again = itertools.tee(content)
            text = whole_text(chunks)
        for one in FORMATS:
            if isinstance(one, PrintedFormat) and one.recognises(text):
                return one.read(text, source)
        refuse_other_formats(head)  # Now also JSON and markup.
        expected = expected_columns(tables, source)
        table = open_delimited(chunks_again, source.text_format, expected, source.notes)
        return read_table(table, tables, source)
