"""The tables of aiconfigurator's collectors (ai-dynamo/aiconfigurator), for NCCL and oneCCL."""

import re

from jaxfront._core._spelling import spell
from jaxfront.cost._collectives._group import USUAL_DEVICES_PER_NODE
from jaxfront.cost._collectives.readers._table import Cells, TableFormat

_FOUR_TO_A_NODE = re.compile(r"\bGB[23]00\b")


def _ambiguity(cells: Cells, op: str, most_devices: float) -> str | None:
    """Its Slurm scripts alone time several nodes. They name no device, and store nccl-tests' `count`."""
    has_their_columns = cells.has("kernel_source") and not cells.has("device")
    spans_nodes = most_devices > USUAL_DEVICES_PER_NODE
    if has_their_columns and spans_nodes and op in ("all_gather", "reduce_scatter", "all_to_all"):
        return (
            f"its {op} sizes may count one device's share, as aiconfigurator's Slurm scripts write them, or "
            f"the full buffer; give nccl-tests' own output, or keep to {spell('op', 'all_reduce')}."
        )
    return None


FORMAT = TableFormat(
    title="aiconfigurator",
    size="message_size",
    counts_elements=True,
    time="latency",
    units_per_second=1e3,
    op="op_name",
    devices="num_gpus",
    dtype="nccl_dtype",
    setup=("device", "kernel_source", "version"),
    is_share=lambda op, setup: "oneccl" in setup.lower() and op in ("all_gather", "all_to_all"),
    node_size=lambda setup: 4 if _FOUR_TO_A_NODE.search(setup) else USUAL_DEVICES_PER_NODE,
    ambiguity=_ambiguity,
)
