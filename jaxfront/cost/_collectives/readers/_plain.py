"""A plain table, whose columns are the fields of a `Measurement`."""

from jaxfront.cost._collectives.readers._table import TableFormat

FORMAT = TableFormat(title="a plain table", size="nbytes", time="seconds", op="op", devices="devices")
