"""Times the readers of matrices, and takes their peak memory, beside readers that load a file whole.

    python -m experiments.reading [CASE ...]

Each file is written to a temporary folder and read from the page cache, and each reader has its own process.
"""

import concurrent.futures
import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import csv, parquet

from jaxfront._io.matrix._open import open_matrix

ROWS, CSV_ROWS, COLUMNS, CHUNK_ROWS = 1_000_000, 200_000, 256, 32_768
WIDE_SHAPE = 100, 20_000


def normal(rows: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((rows, COLUMNS), np.float32)


def by_column(rows: int) -> pa.Table:
    return pa.table({f"x{j}": column for j, column in enumerate(normal(rows).T)})


def write(path: Path) -> None:
    match path.name:
        case "float32.npy" | "float16.npy":
            np.save(path, normal(ROWS).astype(path.stem))
        case "float32.fvecs":
            np.hstack([np.full((ROWS, 1), COLUMNS, np.int32), normal(ROWS).view(np.int32)]).tofile(path)
        case "lists.parquet":
            lists = pa.FixedSizeListArray.from_arrays(normal(ROWS).ravel(), COLUMNS)
            parquet.write_table(pa.table({"vector": lists}), path)
        case "columns.parquet":
            parquet.write_table(by_column(ROWS), path)
        case "matrix.csv":
            csv.write_csv(by_column(CSV_ROWS), path)
        case "wide.csv":
            wide = np.random.default_rng(0).standard_normal(WIDE_SHAPE, np.float32)
            csv.write_csv(pa.table({f"x{j}": column for j, column in enumerate(wide.T)}), path)


def read(path: Path) -> int:
    """Opens the file, and reads every row as float32 into one buffer."""
    with open_matrix(path) as matrix:
        chunk = np.empty((min(CHUNK_ROWS, matrix.shape[0]), matrix.shape[1]), np.float32)
        for start in range(0, matrix.shape[0], CHUNK_ROWS):
            matrix.read_into(start, chunk[: matrix.shape[0] - start])
        return matrix.shape[0]


def read_whole(path: Path) -> int:
    """NumPy's or Arrow's way to the same result, on one thread."""
    if path.suffix == ".npy":
        return len(np.load(path).astype(np.float32, copy=False))
    if path.suffix == ".fvecs":
        return len(np.fromfile(path, np.float32).reshape(-1, COLUMNS + 1)[:, 1:].copy())
    if path.suffix == ".parquet":
        table = parquet.read_table(path, use_threads=False)
    else:
        table = csv.read_csv(path, csv.ReadOptions(use_threads=False))
    if path.name == "lists.parquet":
        return len(table["vector"].combine_chunks().flatten().to_numpy().reshape(-1, COLUMNS))
    return len(np.stack([column.to_numpy() for column in table.columns], axis=1, dtype=np.float32))


def peak_mib(usage: resource.struct_rusage) -> float:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 2**20


def measure(reader, path: Path) -> tuple[Any, float, float, float]:
    """What the reader returns, its seconds and CPU seconds, and the process's peak resident MiB."""
    start, cpu_start = time.perf_counter(), time.process_time()
    found = reader(path)
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    return found, seconds, cpu_seconds, peak_mib(resource.getrusage(resource.RUSAGE_SELF))


def in_new_process(function, *arguments):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


CASES = (
    "float32.npy",
    "float16.npy",
    "float32.fvecs",
    "lists.parquet",
    "columns.parquet",
    "matrix.csv",
    "wide.csv",
)


def main(cases: list[str]) -> None:
    if unknown := set(cases) - set(CASES):
        sys.exit(f"There is no case {min(unknown)}. Choose from {', '.join(CASES)}.")
    print("| File | MiB | Seconds | Peak MiB | Whole: seconds | Whole: peak MiB |\n|---|---|---|---|---|---|")
    for case in cases or CASES:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, case)
            in_new_process(write, path)
            ours, whole = (in_new_process(measure, reader, path) for reader in (read, read_whole))
            if ours[0] != whole[0]:
                sys.exit(f"{case}: the readers found {ours[0]:,} and {whole[0]:,} rows.")
            figures = " | ".join(f"{seconds:.2f} | {mib:,.0f}" for _, seconds, _, mib in (ours, whole))
            print(f"| `{case}` | {path.stat().st_size / 2**20:,.0f} | {figures} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
