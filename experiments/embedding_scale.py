"""How a step's time and the table's memory follow the number of ids. It reads Linux's /proc.

    python -m experiments.embedding_scale

Each size has its own process, which grows a table by lookups, trains it, saves it and restores it. The
default sizes need 13 GB of memory and 11 GB in the temporary folder.

Training draws from all the ids. Memory is the peak beyond what the process held without a table.
"""

import gc
import multiprocessing
import re
import tempfile
import time
from concurrent import futures
from pathlib import Path

import numpy as np
import optax
from absl import app, flags

from experiments.embedding_speed import new_table, step_seconds
from experiments.embedding_workload import BATCH_IDS, CACHE_ROWS, DIM, scrambled, zipf_ranks
from jaxfront import embedding

_SIZES = flags.DEFINE_list("sizes", ["2000000", "20000000"], "Numbers of ids.")
_HOST_ROWS = flags.DEFINE_integer("host_rows", None, "Gives the table a disk tier, beyond this many rows.")

_WARM_UP, _STEPS = 120, 100
_RECORD_NBYTES = 2 * 4 * DIM
_BUDGET_NBYTES = 1.3 * _RECORD_NBYTES + 48


def _resident_nbytes(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _peak_nbytes() -> int:
    """The most that was resident since the last call."""
    peak = _resident_nbytes("VmHWM")
    Path("/proc/self/clear_refs").write_text("5")
    return peak


def measure(size: int, smallest: int, host_rows: int | None) -> dict[str, float]:
    """Memory is counted from a process that has compiled everything, and holds the workload but no table."""
    ids = scrambled(zipf_ranks(size, _WARM_UP + _STEPS))
    list(step_seconds(new_table(), ids[:2], prefetch=True))
    gc.collect()
    _peak_nbytes()
    base, found = _resident_nbytes("VmRSS"), {}

    with tempfile.TemporaryDirectory() as folder:
        tiers = {} if host_rows is None else {"host_rows": host_rows, "disk": folder}
        table, growing = new_table(**tiers), []
        for start in range(0, size, BATCH_IDS // 2):
            table.lookup(scrambled(np.arange(start, min(start + BATCH_IDS // 2, size))))
            peak = _peak_nbytes() - base
            growing.append(peak / max(len(table), smallest))
        found["bytes an id, growing"] = max(growing)
        seconds = list(step_seconds(table, ids, prefetch=True))
        found["bytes an id, training"] = (_peak_nbytes() - base) / size
        start = time.perf_counter()
        table.save(folder)
        save_seconds = time.perf_counter() - start
        found["bytes an id, saving"] = (_peak_nbytes() - base) / size
        del table
        gc.collect()
        _peak_nbytes()
        start = time.perf_counter()
        table = embedding.Table.restore(folder, cache_rows=CACHE_ROWS, optimizer=optax.adagrad(0.1), **tiers)
        found["bytes an id, restoring"] = (_peak_nbytes() - base) / len(table)
        found |= {"seconds to save": save_seconds, "seconds to restore": time.perf_counter() - start}
    return {"ms a step": 1e3 * float(np.mean(seconds[_WARM_UP:])), **found}


def main(_: list[str]) -> None:
    sizes, results = sorted(map(int, _SIZES.value)), []
    for size in sizes:
        with futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results.append(pool.submit(measure, size, sizes[0], _HOST_ROWS.value).result())
    print(f"{'ids':24}" + "".join(f"{size:14,}" for size in sizes))
    for name in results[0]:
        print(f"{name:24}" + "".join(f"{result[name]:14.1f}" for result in results))
    ratio = results[-1]["ms a step"] / results[0]["ms a step"]
    print(f"The largest table's step takes {ratio:.2f}x the smallest's.")
    most = max(value for result in results for name, value in result.items() if name.startswith("bytes"))
    print(
        f"A row and its state are {_RECORD_NBYTES} bytes. Memory peaks at {most / _BUDGET_NBYTES:.2f}x "
        "the budget of 1.3 times that plus 48."
    )


if __name__ == "__main__":
    app.run(main)
