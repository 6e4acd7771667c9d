"""Delimited text, as people and spreadsheets save it.

`_open` looks at the first rows, from which `_dialect` chooses the delimiter and `_header` finds the title and
the header. `_body` then streams the rest.

No sniffer chooses the delimiter or the header, since none says when it is unsure:

- DuckDB 2.0.1 splits `1,5;2,5` at its commas, takes a first row `u1,i1` for a header, and skips leading rows
  of data that are narrower than the rest.
- CleverCSV 0.8.5 splits `1,5 2,5` at its commas.
- `csv.Sniffer` fails on a title above a table.
"""

__all__: list[str] = []
