"""The peak memory and the time of the whole `jaxfront train` on a large file, beside Arrow loading that file.

    python -m experiments.train_memory [--files=uuids.csv] [--rows=50000000] [-- FLAGS OF TRAIN]

There is a user for every 10 rows and an item for every 50. Both are drawn uniformly, which is the worst case
for the table, since nearly every id then gets a row. Arrow reads the ids as they are stored and numbers them,
on one thread, as our reader does. Each contender has its own process, and reads from the page cache.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import numpy as np
import pyarrow as pa
from absl import app, flags
from pyarrow import csv, parquet

from experiments.reading import in_new_process, measure, peak_mib
from jaxfront._jobs.train.input._interactions import read_interactions

FILES = ("integers.csv", "uuids.csv", "integers.parquet", "uuids.parquet")
_FILES = flags.DEFINE_list("files", list(FILES), "The kinds of id and of file.")
_ROWS = flags.DEFINE_integer("rows", 50_000_000, "Interactions in each.", lower_bound=1000)
_BLOCK_ROWS = 1 << 20


def write(path: Path, rows: int) -> None:
    random = np.random.default_rng(0)

    def names(total: int) -> pa.Array:
        if path.stem == "integers":
            return pa.array(np.arange(total))
        return pa.array(
            str(uuid.UUID(bytes=row.tobytes())) for row in random.integers(2**63, size=(total, 2))
        )

    ids = {"user": names(rows // 10), "item": names(rows // 50)}
    writer = csv.CSVWriter if path.suffix == ".csv" else parquet.ParquetWriter
    with writer(path, pa.schema({column: each.type for column, each in ids.items()})) as file:
        for start in range(0, rows, _BLOCK_ROWS):
            size = min(_BLOCK_ROWS, rows - start)
            block = {column: each.take(random.integers(len(each), size=size)) for column, each in ids.items()}
            file.write_table(pa.table(block))


def read(path: Path) -> list[int]:
    data = read_interactions(path)
    return [len(data.users), len(data.user_names), len(data.item_names)]


def read_with_arrow(path: Path) -> list[int]:
    """In a CSV file, ids are text: `007` is not `7`."""
    if path.suffix == ".csv":
        as_text = csv.ConvertOptions(column_types={"user": pa.string(), "item": pa.string()})
        table = csv.read_csv(path, csv.ReadOptions(use_threads=False), convert_options=as_text)
    else:
        table = parquet.read_table(path, use_threads=False)
    encoded = [column.dictionary_encode() for column in table.columns]
    return [len(table), *(len(column.chunks[-1].dictionary) for column in encoded)]


def train(path: Path, train_flags: list[str]) -> tuple[list[int], float, float, float]:
    """Like `measure`, for the real command."""
    command = [sys.executable, "-m", "jaxfront", "train", "--json", "--steps=30000", f"--data={path}"]
    command += train_flags
    start = time.perf_counter()
    with subprocess.Popen([*command, f"--workdir={path.parent / 'run'}"], stdout=subprocess.PIPE) as child:
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        sys.exit(f"train ended with status {child.returncode}.")
    sizes = [json.loads(output)[name] for name in ("rows", "users", "items")]
    return sizes, time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak_mib(usage)


def main(argv: list[str]) -> None:
    if unknown := set(_FILES.value) - set(FILES):
        sys.exit(f"There is no file {min(unknown)}. Choose from {', '.join(FILES)}.")
    print("| File | MiB | Contender | Seconds | CPU seconds | Peak MiB |\n|---|---|---|---|---|---|")
    for name in _FILES.value:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, name)
            in_new_process(write, path, _ROWS.value)
            outcomes = {
                "Arrow": in_new_process(measure, read_with_arrow, path),
                "Our reader": in_new_process(measure, read, path),
                "All of `train`": train(path, argv[1:]),
            }
            for contender, (sizes, *figures) in outcomes.items():
                if sizes != outcomes["Arrow"][0]:
                    sys.exit(f"{name}: the rows, users and items {sizes} are not those that Arrow found.")
                cells = " | ".join(f"{figure:,.0f}" for figure in figures)
                print(
                    f"| `{name}` | {path.stat().st_size / 2**20:,.0f} | {contender} | {cells} |", flush=True
                )


if __name__ == "__main__":
    app.run(main)
