"""Times a training step of the table beside FBGEMM's CPU Adagrad, on the standard workload.

    python -m experiments.embedding_speed --peer_python=.venv-fbgemm/bin/python

A step looks up 65,536 scrambled 64-bit ids, gathers their rows, takes the gradient of half their sum of
squares, and updates by Adagrad. 100 steps through `prefetch` are timed after 120. Of 10 M ids about 26,000 a
step are distinct, and the table is still growing. FBGEMM has a static table of 10 M rows, with no hashing and
no tiers.

Each has its own process, and they take turns. Exits with status 1 if their trained rows disagree.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import jax
import numpy as np
import optax
from absl import app, flags

from experiments.embedding_workload import BATCH_IDS, CACHE_ROWS, DIM, LEARNING_RATE, scrambled, zipf_ranks
from jaxfront import embedding

_PEER_PYTHON = flags.DEFINE_string("peer_python", sys.executable, "A Python with torch and fbgemm-gpu-cpu.")
_UNIVERSE = flags.DEFINE_integer("universe", 10_000_000, "Ids to draw from.", lower_bound=1000)
_WARM_UP = flags.DEFINE_integer("warm_up", 120, "Steps before the timed ones.", lower_bound=1)
_ROUNDS = flags.DEFINE_integer("rounds", 5, "Turns that each takes.", lower_bound=1)
_STEPS = flags.DEFINE_integer("steps", 20, "Steps in a turn.", lower_bound=1)
_PREFETCH = flags.DEFINE_bool("prefetch", True, "Look up through prefetch.")

_TOLERANCE = 1e-4


def new_table(**options: object) -> embedding.Table:
    """Its Adagrad starts from 0, as FBGEMM's does."""
    optimizer = optax.adagrad(LEARNING_RATE, initial_accumulator_value=0, eps=1e-24)
    return embedding.Table(DIM, cache_rows=CACHE_ROWS, optimizer=optimizer, **options)


@jax.jit
def _gradient(batch: embedding.Batch) -> jax.Array:
    return jax.grad(lambda rows: (batch.gather(rows) ** 2).sum() / 2)(batch.rows)


def step_seconds(table: embedding.Table, ids: np.ndarray, *, prefetch: bool) -> Iterator[float]:
    """Takes a step each time that it is asked for one: lookup, gather, gradient and update."""
    batches = table.prefetch(ids) if prefetch else map(table.lookup, ids)
    for _ in ids:
        start, batch = time.perf_counter(), next(batches)
        table.update(batch, _gradient(batch))
        yield time.perf_counter() - start


def main(_: list[str]) -> int:
    turns = [_WARM_UP.value] + [_STEPS.value] * _ROUNDS.value
    ranks, table = zipf_ranks(_UNIVERSE.value, sum(turns)), new_table()
    watched = np.unique(np.geomspace(1, _UNIVERSE.value - 1, 200).astype(np.int64))
    steps = step_seconds(table, scrambled(ranks), prefetch=_PREFETCH.value)
    ours, theirs = [], []
    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        np.savez(
            file, universe=_UNIVERSE.value, ranks=ranks, watched=watched, rows=table.read(scrambled(watched))
        )
        file.flush()
        command = [_PEER_PYTHON.value, "-m", "experiments.embedding_fbgemm", file.name]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:
            for turn in turns:
                print(turn, file=peer.stdin, flush=True)
                if not (line := peer.stdout.readline()):
                    sys.exit("FBGEMM did not run. `make bench-embedding` sets up a Python for --peer_python.")
                answer = json.loads(line)
                theirs.append(answer["seconds"])
                time.sleep(0.3)  # Its threads spin for a while after their work.
                ours.append([next(steps) for _ in range(turn)])

    print(f"{BATCH_IDS:,} ids a step out of {_UNIVERSE.value:,}, dim {DIM}, {os.cpu_count()} cores")
    print(f"{table!r}, hit rate {table.stats.hit_rate:.3f}\n{'ms a step':16}{'mean':>8}{'median':>8}")
    ours, theirs = 1e3 * np.array(ours[1:]), 1e3 * np.array(theirs[1:])
    for name, times in (("jaxfront", ours), (answer["name"], theirs)):
        print(f"{name:16}{times.mean():8.1f}{np.median(times):8.1f}")
    ratios = theirs.mean(1) / ours.mean(1)
    print(
        f"jaxfront runs at {theirs.mean() / ours.mean():.2f}x FBGEMM's speed "
        f"({ratios.min():.2f}x to {ratios.max():.2f}x by turn)."
    )
    gap = np.abs(table.read(scrambled(watched)) - answer["rows"]).max()
    agree = gap <= _TOLERANCE
    print(f"{len(watched)} trained rows {'agree' if agree else 'DISAGREE'}: they differ by {gap:.1e}.")
    return 0 if agree else 1


if __name__ == "__main__":
    app.run(main)
