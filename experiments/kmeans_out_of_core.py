"""Times the workload of cuVS's out-of-core KMeans from a file, beside a part of it that is held in memory.

    python -m experiments.kmeans_out_of_core --folder=/scratch

It writes 10,485,760 x 256 standard normal float32 values, 10 GiB, into `folder`, and deletes them after. Each
fit has k = 2560, three iterations from the first rows, and its own process. Files of a sixteenth and a
quarter of the rows show how time grows. The fit in memory runs before and after, since speeds can drift.
"""

import os
import pathlib
import resource
import sys
import tempfile
from concurrent import futures
from typing import Any

import numpy as np
from absl import app, flags

from experiments.kmeans_process import start_process

_ROWS = flags.DEFINE_integer("rows", 10_485_760, "Rows of the largest file.", lower_bound=16 * 2560)
_FOLDER = flags.DEFINE_string("folder", None, "Where to write the file, if not in the temporary folder.")
_COLD = flags.DEFINE_bool("cold", False, "Drop the file from the page cache before each fit. Linux only.")

_COLUMNS, _K, _ITERATIONS, _BLOCK_ROWS = 256, 2560, 3, 1 << 15


def grow(path: pathlib.Path, old_rows: int, rows: int) -> None:
    """Extends a `.fbin` file: the numbers of rows and of columns as int32, and then the values."""
    with path.open("r+b" if old_rows else "wb") as file, futures.ThreadPoolExecutor() as pool:

        def write(start: int) -> None:
            shape = (min(_BLOCK_ROWS, rows - start), _COLUMNS)
            block = np.random.default_rng(start).standard_normal(shape, np.float32)
            if os.pwrite(file.fileno(), block.data, 8 + start * _COLUMNS * 4) < block.nbytes:
                raise OSError(f"There is no room for {path}.")

        os.pwrite(file.fileno(), np.array([rows, _COLUMNS], "<i4").tobytes(), 0)
        list(pool.map(write, range(old_rows, rows, _BLOCK_ROWS)))
        os.fsync(file.fileno())


def measure(path: pathlib.Path, rows_in_memory: int | None) -> tuple[Any, int]:
    """The fit's timings, and the process's peak resident bytes."""
    from jaxfront import kmeans

    with kmeans.open_matrix(path) as matrix:
        start, data = matrix[:_K], matrix[:rows_in_memory] if rows_in_memory else path
    kmeans.fit(start, 8, max_iter=1)  # Loads the kernels.
    result = kmeans.fit(data, _K, init=start, max_iter=_ITERATIONS, tol=0)
    if result.iterations != _ITERATIONS:
        raise RuntimeError(f"The fit stopped after {result.iterations} iterations; give more rows.")
    unit = 1 if sys.platform == "darwin" else 1024
    return result.timings, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def report(path: pathlib.Path, rows: int, *, in_memory: bool) -> float:
    """Prints a line, and returns the rows a second."""
    if _COLD.value:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with start_process("jaxfront") as pool:
        t, peak_nbytes = pool.submit(measure, path, rows if in_memory else None).result()
    print(
        f"{'memory' if in_memory else 'file':8}{rows:12,}{t.total_seconds:9.1f}{t.read_seconds:9.1f}"
        f"{t.wait_seconds:9.1f}{1e6 * t.total_seconds / rows:10.2f}{peak_nbytes / 2**30:10.2f}",
        flush=True,
    )
    return rows / t.total_seconds


def main(_: list[str]) -> None:
    small, medium, full = _ROWS.value // 16, _ROWS.value // 4, _ROWS.value
    print(f"{'':8}{'rows':>12}{'seconds':>9}{'reading':>9}{'waiting':>9}{'us a row':>10}{'peak GiB':>10}")
    with tempfile.TemporaryDirectory(dir=_FOLDER.value) as folder:
        path = pathlib.Path(folder) / "rows.fbin"
        grow(path, 0, small)
        report(path, small, in_memory=False)
        grow(path, small, medium)
        report(path, medium, in_memory=False)
        grow(path, medium, full)
        before = report(path, 2 * small, in_memory=True)
        streamed = report(path, full, in_memory=False)
        after = report(path, 2 * small, in_memory=True)
    print(f"The file's rate is {streamed / before:.0%} and {streamed / after:.0%} of those in memory.")


if __name__ == "__main__":
    app.run(main)
