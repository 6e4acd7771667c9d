"""Compares the cache's policies, on real traces and on generated ones, and times the replay.

    python -m experiments.hit_rates --traces=FOLDER

FOLDER holds `web12.trace.xz` and `scarab-recs.trace.xz`; docs/experiments.md says where they come from.
Without it, only the generated traces run. Exits with status 1 if a policy misses a target.

The generated traces whose hot set moves have 100 C requests, with C = 8,192 cache rows.
"""

import os
import pathlib
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from absl import app, flags

from jaxfront import embedding
from jaxfront._jobs.replay.trace._read import Trace, TraceFormat, read_trace

TOLERANCE, LEAST_GAIN, MOST_LOSS = 0.003, 0.02, 0.01


class Exact(NamedTuple):
    """Hit ratios of a fully associative cache, one request at a time, from libCacheSim 0.3.5."""

    lru: float
    belady: float


REAL = {
    "scarab-recs": {8192: Exact(0.464013, 0.645406), 65536: Exact(0.721817, 0.792506)},
    "web12": {512: Exact(0.561183, 0.720387), 2048: Exact(0.728116, 0.824866)},
}


class Row(NamedTuple):
    """`rates` has each policy's hit rate and the optimum's. `faults` are the targets that were missed."""

    trace: str
    cache_rows: int
    batch_size: int
    rates: dict[str, float]
    faults: list[str]


def zipf(random: np.random.Generator, exponent: float, ids: int, requests: int) -> np.ndarray:
    shares = np.cumsum(np.arange(1, ids + 1, dtype=np.float64) ** -exponent)
    return np.searchsorted(shares / shares[-1], random.random(requests))


def _renewed(ids: np.ndarray, every: int) -> np.ndarray:
    return ids + (np.arange(len(ids)) // every << 32)


# Each makes n requests for a cache of c rows.
MOVING: dict[str, Callable[[np.random.Generator, int, int], np.ndarray]] = {
    "Zipf, new ids every 2C": lambda r, c, n: _renewed(zipf(r, 1, 40 * c, n), 2 * c),
    "Zipf, new ids every 5C": lambda r, c, n: _renewed(zipf(r, 1, 40 * c, n), 5 * c),
    "Zipf, new ids every 20C": lambda r, c, n: _renewed(zipf(r, 1, 40 * c, n), 20 * c),
    "Zipf by age": lambda r, c, n: np.arange(n) // 10 - zipf(r, 0.9, 20 * c, n),
    "0.8C ids, new every 10C": lambda r, c, n: _renewed(r.integers(0, c * 4 // 5, n), 10 * c),
    "0.9C ids, new every 3C": lambda r, c, n: _renewed(r.integers(0, c * 9 // 10, n), 3 * c),
    "1.3C ids, new every 10C": lambda r, c, n: _renewed(r.integers(0, c * 13 // 10, n), 10 * c),
    "0.8C ids, sliding": lambda r, c, n: np.arange(n) // 10 + r.integers(0, c * 4 // 5, n),
}


def hit_rates(trace: Trace, cache_rows: int, batch_size: int) -> dict[str, float]:
    results = embedding.replay(
        trace.requests, vocabulary=trace.ids, cache_rows=cache_rows, batch_size=batch_size
    )
    return {**{one.policy: one.hit_rate for one in results}, "optimum": results[0].optimal_hit_rate}


def _missed(targets: dict[str, bool]) -> list[str]:
    return [fault for fault, is_met in targets.items() if not is_met]


def read_real(folder: str | os.PathLike[str], name: str) -> Trace:
    return read_trace(pathlib.Path(folder, f"{name}.trace.xz"), TraceFormat(byte_order="big"))


def real_rows(name: str, trace: Trace) -> Iterator[Row]:
    for cache_rows, exact in REAL[name].items():
        rates = hit_rates(trace, cache_rows, 1)
        least_gain = LEAST_GAIN if cache_rows == min(REAL[name]) else -TOLERANCE
        targets = {
            "LRU is not near the exact LRU": abs(rates["lru"] - exact.lru) <= TOLERANCE,
            "the optimum is not Belady's": abs(rates["optimum"] - exact.belady) <= 1e-6,
            "decay gains too little": rates["decay"] - max(rates["lru"], exact.lru) >= least_gain,
        }
        yield Row(name, cache_rows, 1, rates, _missed(targets))


def row_near_lru(name: str, trace: Trace, cache_rows: int, batch_size: int, most_loss: float) -> Row:
    rates = hit_rates(trace, cache_rows, batch_size)
    targets = {"decay loses too much": rates["lru"] - rates["decay"] <= most_loss}
    return Row(name, cache_rows, batch_size, rates, _missed(targets))


def moving_row(name: str, cache_rows: int, batch_size: int) -> Row:
    ids = MOVING[name](np.random.default_rng(0), cache_rows, 100 * cache_rows)
    return row_near_lru(name, Trace.of(ids), cache_rows, batch_size, MOST_LOSS)


def _rows(real: dict[str, Trace]) -> Iterator[Row]:
    for name, trace in real.items():
        yield from real_rows(name, trace)
        yield from (row_near_lru(name, trace, size, size // 4, TOLERANCE) for size in REAL[name])
    steady = Trace.of(zipf(np.random.default_rng(0), 1.05, 10_000_000, 240 * 65_536))
    yield row_near_lru("Steady Zipf 1.05", steady, 262_144, 65_536, TOLERANCE)
    yield from (moving_row(name, 8192, batch_size) for name in MOVING for batch_size in (1, 2048))


def _seconds(trace: Trace, batch_size: int) -> float:
    start = time.perf_counter()
    embedding.replay(
        trace.requests, vocabulary=trace.ids, cache_rows=8192, policy="decay", batch_size=batch_size
    )
    return time.perf_counter() - start


def main(_: list[str]) -> int:
    real = {name: read_real(flags.FLAGS.traces, name) for name in REAL} if flags.FLAGS.traces else {}
    if not real:
        print("Skipped the real traces: give their folder with --traces.")
    print(
        f"{'':26}{'rows (C)':>9}{'batch':>8}"
        + "".join(f"{name:>9}" for name in (*embedding.POLICIES, "optimum"))
    )
    faults = 0
    for row in _rows(real):
        rates = "".join(f"{rate:9.4f}" for rate in row.rates.values())
        print(
            f"{row.trace:26}{row.cache_rows:9,}{row.batch_size:8,}{rates}", *row.faults, sep="  ", flush=True
        )
        faults += len(row.faults)
    million = Trace.of(zipf(np.random.default_rng(0), 1.05, 10_000_000, 1_000_000))
    for batch_size in 1, 64, 65_536:
        seconds = min(_seconds(million, batch_size) for _ in range(3))
        print(f"A million requests in batches of {batch_size:,}, one cache and its optimum: {seconds:.2f} s")
    return 1 if faults else 0


if __name__ == "__main__":
    flags.DEFINE_string("traces", None, "The folder of the real traces.")
    app.run(main)
