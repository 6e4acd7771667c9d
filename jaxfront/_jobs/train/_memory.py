"""The main job's memory: it refuses a run that cannot fit before its first step, and hands back the idle."""

import contextlib
import ctypes
from typing import cast

import numpy as np

from jaxfront import embedding
from jaxfront._core._dispatch import default_device
from jaxfront._core._memory import require_memory
from jaxfront._jobs.train._options import TrainOptions
from jaxfront._jobs.train.input._pairs import Pairs


def release_idle_memory() -> None:
    """The allocators keep what reading and compiling have freed, and the table's pages cannot reuse it."""
    import pyarrow as pa

    pa.default_memory_pool().release_unused()
    with contextlib.suppress(AttributeError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)


def expected_rows(options: TrainOptions, pairs: Pairs) -> int:
    """How many ids the steps draw, on average. Only those get a row. The options are settled."""
    steps = cast(int, options.steps)
    popular = options.negatives // 2
    undrawn = max(0.0, 1 - steps * options.batch_size / pairs.train_total)  # A pair's chance
    as_negative = steps * (
        popular * pairs.item_counts / pairs.train_total + (options.negatives - popular) / pairs.item_total
    )
    users = np.sum(1 - undrawn ** np.diff(pairs.starts))
    return round(users + np.sum(1 - undrawn**pairs.item_counts * np.exp(-as_negative)))


def check_memory(options: TrainOptions, pairs: Pairs, processes: int) -> None:
    """Counts only what one process surely holds in host memory, so no run that fits is refused."""
    is_on_cpu = default_device().platform == "cpu"
    if is_on_cpu:
        logits = options.batch_size * (1 + options.negatives) // processes
        # With their gradients, and the tower's old and new state
        step_nbytes = 4 * (2 * logits + 4 * options.dim**2)
        require_memory(step_nbytes, "A step", "give a smaller --batch_size, --negatives or --dim")
    rows = expected_rows(options, pairs)
    cache_rows = cast(int, options.cache_rows)
    table = embedding.estimate_memory(
        rows, dim=options.dim, state_values=options.dim, cache_rows=cache_rows, host_rows=options.host_rows
    )
    table_nbytes = table.host_nbytes + table.index_nbytes
    if is_on_cpu or options.implementation == "cpu":
        table_nbytes += table.cache_nbytes
    require_memory(
        table_nbytes // processes + pairs.items.nbytes,
        f"The pairs and a table of about {rows:,} rows, with a cache of {cache_rows:,},",
        "give a smaller --dim or --cache_rows, or keep rows on disk with a small --host_rows",
    )
