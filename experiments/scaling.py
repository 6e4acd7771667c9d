"""Predicts how KMeans and the table scale from 1 to 64 H100s. Nothing here runs on a GPU.

    python -m experiments.scaling --data=nccl_perf.parquet [--csv=scaling.csv]

`--data` is a table of collectives on one node of H100s, as for plan_transformer. Times are lower bounds:
devices work at their published peaks, and the host's own work is left out. Each GPU has a bus of 50 GB/s.
Collectives are interpolated up to 8 GPUs, and analytical beyond.

KMeans is cuVS's workload: 10,485,760 x 256 float32, k = 2,560. An iteration is one float16 product, the
labels' return to the host, and one all-reduce of 10 MiB of sums. Streamed rows cross the bus meanwhile. These
10 GiB fit on one H100, so only the first pass streams them.

The table has a billion ids of 64 values with Adagrad, which take 512 GB over all hosts. Each GPU asks for
65,536 ids a step, from a Zipf law of exponent 1.05, and gives half its memory to a warm LRU cache (Che's
approximation). A step is three all-to-alls without padding, the rows' memory traffic, and each miss and its
victim on the bus.
"""

import csv
from typing import Any

import numpy as np
from absl import app, flags

from experiments.plan_transformer import DEVICE, NETWORK, NODE
from jaxfront import cost

DEVICES = (1, 2, 4, 8, 16, 32, 64)
BUS_BYTES_PER_SECOND = 50e9  # Pinned host to device, as cuVS reports it for an H100.
SPEC = cost.device_spec(DEVICE)

ROWS, COLUMNS, K, LIMBS = 10_485_760, 256, 2560, 2
IDS, ZIPF, DIM, IDS_A_DEVICE = 10**9, 1.05, 64, 65_536
ROW_NBYTES = 4 * DIM
ENTRY_NBYTES = 2 * ROW_NBYTES  # With Adagrad's state.


def _collective(profile: cost.Profile, op: str, nbytes: float, devices: int) -> tuple[float, str]:
    if devices == 1:
        return 0.0, "none"
    layout = {"devices": devices, "devices_per_node": min(devices, NODE)}
    answer = profile.predict(op, nbytes, **layout, analytical=NETWORK)
    return answer.seconds, answer.source


def kmeans_iteration(profile: cost.Profile, devices: int) -> dict[str, Any]:
    """An iteration whose rows all cross the bus, and one whose rows have stayed on the devices."""
    rows = ROWS / devices
    search = max(
        2 * rows * COLUMNS * K / SPEC.flops["float16"], 4 * rows * COLUMNS / SPEC.memory_bytes_per_second
    )
    compute = search + 12 * rows / BUS_BYTES_PER_SECOND  # Labels and distances return to the host.
    sums_nbytes = 8 * K * LIMBS * COLUMNS
    reduce, source = _collective(profile, "all_reduce", sums_nbytes, devices)
    serial = reduce + sums_nbytes / BUS_BYTES_PER_SECOND
    return {
        "streamed_seconds": max(compute, 4 * rows * COLUMNS / BUS_BYTES_PER_SECOND) + serial,
        "resident_seconds": compute + serial,
        "all_reduce_seconds": reduce,
        "all_reduce_source": source,
    }


def _zipf_bins() -> tuple[np.ndarray, np.ndarray]:
    """The ids in bins of nearly equal probability: how many each holds, and the probability of one."""
    edges = np.unique(np.geomspace(1, IDS + 1, 4000).round())
    counts, odds = np.diff(edges), np.sqrt(edges[:-1] * (edges[1:] - 1)) ** -ZIPF
    return counts, odds / (counts @ odds)


def expected_keys(draws: float, cache_rows: float = 0) -> float:
    """The distinct ids among so many draws that a warm LRU cache lacks, by Che's approximation.

    Such a cache holds the ids of the last T draws, where T is such that they fill it.
    """
    counts, probabilities = _zipf_bins()
    if cache_rows >= IDS:
        return 0.0
    lengths = np.geomspace(1, 1e13, 500)
    window = np.interp(
        cache_rows, [0, *(-np.expm1(-np.outer(lengths, probabilities)) @ counts)], [0, *lengths]
    )
    return float(counts @ (-np.expm1(-draws * probabilities) * np.exp(-window * probabilities)))


def table_step(profile: cost.Profile, devices: int) -> dict[str, Any]:
    """A step of `IDS_A_DEVICE` ids on each device, whose cache takes half its memory."""
    draws, cache_rows = IDS_A_DEVICE * devices, devices * SPEC.memory_nbytes / 2 / ENTRY_NBYTES
    asked, owned, missed = expected_keys(IDS_A_DEVICE), expected_keys(draws), expected_keys(draws, cache_rows)
    ids, _ = _collective(profile, "all_to_all", 12 * asked, devices)
    rows, source = _collective(profile, "all_to_all", ROW_NBYTES * asked, devices)
    # Rows are gathered and their gradients summed. An owner reads each row, and rewrites it with its state.
    memory_nbytes = 4 * IDS_A_DEVICE * ROW_NBYTES + owned / devices * (ROW_NBYTES + 2 * ENTRY_NBYTES)
    bus_nbytes = 12 * IDS_A_DEVICE + 2 * missed / devices * ENTRY_NBYTES  # Each miss evicts a row.
    seconds = (
        ids + 2 * rows + memory_nbytes / SPEC.memory_bytes_per_second + bus_nbytes / BUS_BYTES_PER_SECOND
    )
    return {
        "hit_rate": 1 - missed / owned,
        "step_seconds": seconds,
        "ids_per_second": draws / seconds,
        "all_to_all_seconds": ids + 2 * rows,
        "all_to_all_source": source,
    }


def main(_: list[str]) -> None:
    profile = cost.fit_profile(cost.read_measurements(flags.FLAGS.data))
    rows = [{"devices": n, **kmeans_iteration(profile, n), **table_step(profile, n)} for n in DEVICES]
    print("Predicted: H100s | KMeans ms, streamed | resident | table hit rate | ms a step | G ids/s | source")
    for row in rows:
        cells = [
            row["devices"],
            *(f"{1e3 * row[f'{name}_seconds']:.1f}" for name in ("streamed", "resident")),
            f"{row['hit_rate']:.2f}",
            f"{1e3 * row['step_seconds']:.2f}",
            f"{row['ids_per_second'] / 1e9:.1f}",
            ", ".join(dict.fromkeys([row["all_reduce_source"], row["all_to_all_source"]])),
        ]
        print(f"| {' | '.join(map(str, cells))} |")
    if flags.FLAGS.csv:
        with open(flags.FLAGS.csv, "w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)


if __name__ == "__main__":
    flags.DEFINE_string("data", None, "A table of collectives on one node of H100s.", required=True)
    flags.DEFINE_string("csv", None, "Where to write the numbers.")
    app.run(main)
