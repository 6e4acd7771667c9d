"""The tables of Vidur's network profiler (microsoft/vidur)."""

from jaxfront.cost._collectives.readers._table import TableFormat

FORMAT = TableFormat(
    title="Vidur",
    size="size",
    time="time_stats.{}.median",
    units_per_second=1e3,
    op="collective",
    devices="num_workers",
    is_share=lambda op, setup: op in ("all_gather", "reduce_scatter"),
)
