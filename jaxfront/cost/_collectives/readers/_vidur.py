"""The tables of Vidur's network profiler (microsoft/vidur).

By its own code, the size of an `all_gather` or a `reduce_scatter` is one device's share.
"""

from jaxfront.cost._collectives.readers._table import TableFormat


def _is_share(op: str, setup: str) -> bool:
    return op in ("all_gather", "reduce_scatter")


FORMAT = TableFormat(
    title="Vidur",
    size="size",
    time="time_stats.{}.median",
    units_per_second=1e3,
    op="collective",
    devices="num_workers",
    is_share=_is_share,
)
