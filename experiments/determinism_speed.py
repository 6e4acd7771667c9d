"""Times fingerprints beside MD5, the main job with and without its log, and the diff of long logs.

    python -m experiments.determinism_speed [--parts=fingerprint,train,diff]

Each figure is a ratio of two things that take turns in this run. The diff's peer is `json.loads`.

The figure of the main job comes from 2,500 pairs of steps with and without recording, in random order. That
log keys nothing; a default one takes a hash for each record and each token fed. The logs of the diff hold
1,000 requests of 1,000 positions, with their batch lines. Its memory grows with the requests, their input
ranges, and the records that wait for a partner.
"""

import functools
import hashlib
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags

from experiments.turns import seconds_in_turns, seconds_of
from jaxfront import determinism
from jaxfront._jobs.train._options import TrainOptions
from jaxfront._jobs.train._step import Step
from jaxfront._jobs.train._trainer import Trainer, example_ids
from jaxfront._jobs.train.input._data import read_data
from jaxfront._jobs.train.input._pairs import Sampler

_PARTS = flags.DEFINE_list("parts", "fingerprint,train,diff", "What to time.")
_DATA = flags.DEFINE_string("data", None, "The main job's data. Default: its built-in data.")
_ROUNDS = flags.DEFINE_integer("rounds", 2500, "Steps of the main job on each side.", lower_bound=9)
_RECORDS = flags.DEFINE_integer("records", 1_000_000, "Records in each log.", lower_bound=1000)

_LOGITS = (256, 151936)
_WARM_UP_ROUNDS = 50
_BATCH = 1000


def _time_fingerprint(folder: Path) -> None:
    host = np.random.default_rng(0).standard_normal(_LOGITS, np.float32)
    logits = jnp.asarray(host)
    works: dict[str, Callable[[], object]] = {
        "MD5": lambda: hashlib.md5(host.data).digest(),
        "fingerprint": functools.partial(jax.jit(determinism.fingerprint), logits),
        "digest": functools.partial(jax.jit(determinism.digest), logits),
    }
    medians = np.median(seconds_in_turns(works.values(), 7), axis=0)
    for name, seconds in zip(works, medians, strict=True):
        print(f"{name} of float32{list(_LOGITS)}: {seconds * 1e3:.1f} ms, {medians[0] / seconds:.1f}x MD5")


def _time_train(folder: Path) -> None:
    """The trainer's loop, with steps that record and steps that do not in pairs of random order.

    A step's time varies by far more than recording costs, so the pairs' median difference is taken. That
    would hide the recorder's bursts of writing, which are therefore timed apart and added as their mean.
    """
    options = TrainOptions(data=_DATA.value, checkpoint_every=0)
    pairs = read_data(options).pairs
    options = options.settled(users=pairs.user_total, items=pairs.item_total, train_pairs=pairs.train_total)
    trainer, model = Trainer(options, pairs, folder / "checkpoint"), Step(options)
    sides = jax.jit(lambda *arguments: model.update(*arguments)[:3]), jax.jit(model)
    random, rounds = np.random.default_rng(0), _WARM_UP_ROUNDS + _ROUNDS.value
    order = random.permuted(np.tile([0, 1], (rounds, 1)), axis=1).ravel().tolist()
    sample = Sampler(
        pairs, steps=len(order), batch_size=options.batch_size, negatives=options.negatives, seed=options.seed
    )
    examples = trainer.table.prefetch(map(sample, range(len(order))), ids=example_ids)
    seconds, dense = np.zeros((rounds, 3)), trainer.dense
    with determinism.Recorder(folder / "train.jsonl", clear_tokens=True) as log:
        for step, (side, (batch, example)) in enumerate(zip(order, examples, strict=True)):
            start = time.perf_counter()
            dense, grads, output = sides[side](dense, batch, example)
            trainer.table.update(batch, grads)
            stepped = time.perf_counter()
            seconds[step // 2, side] = stepped - start
            if side:
                log.record(step, output)
                seconds[step // 2, 2] = time.perf_counter() - stepped
            if step == 2 * _WARM_UP_ROUNDS:
                loop_start = start
        loop_seconds = time.perf_counter() - loop_start
    plain, recorded, host = seconds[_WARM_UP_ROUNDS:].T
    in_step = np.median(recorded - plain)
    error = np.median(random.choice(recorded - plain, (200, len(plain))), axis=1).std()
    whole = (loop_seconds / len(plain) - in_step - host.mean()) / 2
    print(
        f"main job: {whole * 1e3:.2f} ms a step without a log; recording adds {in_step * 1e6:.0f} us in the "
        f"step and {host.mean() * 1e6:.0f} us after it: {(in_step + host.mean()) / whole:.1%}, with a "
        f"standard error of {error / whole:.1%}"
    )


def _write_decoding(path: Path, *, backwards: bool, scale: float) -> Path:
    """A batch of requests, with a batch line and a record of each one's logits for each position."""
    order = slice(None, None, -1 if backwards else 1)
    requests = [f"request-{number}" for number in range(_BATCH)][order]
    with determinism.Recorder(path) as log:
        for step, position in enumerate(range(_RECORDS.value // _BATCH)[order]):
            logits = np.random.default_rng(position).standard_normal((_BATCH, 8), np.float32)[order]
            slots: dict[str, Any] = {
                "requests": requests,
                "positions": [position] * _BATCH,
                "stage": "decode",
            }
            log.record_batch(step, logits.argmax(-1), **slots)
            log.record(step, {"logits": logits * np.float32(scale)}, **slots)
    return path


def _parse(*paths: Path) -> None:
    for path in paths:
        with path.open() as file:
            for line in file:
                json.loads(line)


def _time_diff(folder: Path) -> None:
    first = _write_decoding(folder / "first.jsonl", backwards=False, scale=1)
    other = _write_decoding(folder / "other.jsonl", backwards=True, scale=1 + 1e-6)
    parsing = seconds_of(functools.partial(_parse, first, other))
    for name, second in {"equal, in order": first, "all different, reversed": other}.items():
        start = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-m", "jaxfront", "diff", "--json", first, second], stdout=subprocess.PIPE
        )
        seconds, result = time.perf_counter() - start, json.loads(done.stdout)
        if (result["identical"], result["records"]) != (second == first, _RECORDS.value // _BATCH * _BATCH):
            sys.exit(f"The diff is wrong: {result['first']}")
        # The largest of all children so far, which is why the harder case comes second.
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / (
            2**20 if sys.platform == "darwin" else 2**10
        )
        print(
            f"jaxfront diff of {result['records']:,} records, {name}: {seconds:.1f} s, "
            f"{seconds / parsing:.1f}x the time of parsing, {peak:.0f} MiB"
        )


def main(arguments: list[str]) -> None:
    # The diff goes first: a child's peak memory starts from its parent's.
    parts = {"diff": _time_diff, "fingerprint": _time_fingerprint, "train": _time_train}
    if len(arguments) > 1 or not set(_PARTS.value) <= parts.keys():
        raise app.UsageError(f"Give only flags, and --parts from {', '.join(parts)}.")
    with tempfile.TemporaryDirectory() as folder:
        for name, part in parts.items():
            if name in _PARTS.value:
                part(Path(folder))


if __name__ == "__main__":
    app.run(main)
