"""Writes what a release stores, at a tiny size, for the tests beside this file.

Run it once for each release, outside any checkout, and never edit what it wrote:

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/released/write.py tests/released/COMMIT

A run stores its input's absolute path. So the folder is cut from those paths afterwards, and the release
itself seals the documents again. The tests then work in a copy of the folder.
"""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

TRAIN = "train --steps=12 --dim=4 --batch_size=16 --negatives=8 --clusters=2 --checkpoint_every=4 --nofigures"
CLUSTER = "cluster --k=3 --init=random --tol=0 --seed=1"
GENERATE = "generate --prompts=inputs/prompts.txt --max_tokens=3 --batch_size=1 --checkpoint_every=1"
REPLAY = "replay --cache_rows=128 --policy=lru"
PLAN = "plan --function=inputs/step.py:step --device=H --peak_flops=1e12 --memory_bandwidth=1 --memory_size=1"
JOBS = {
    "train": f"{TRAIN} --data=inputs/pairs.csv",
    "cluster": f"{CLUSTER} --data=inputs/points.npy",
    "generate": f"{GENERATE} --model=inputs/model",
}
# Each is killed as it is about to commit this file for the nth time.
KILLS = {
    "train": ("checkpoint.json", 3),
    "cluster": ("checkpoint.json", 3),
    "generate": ("round-000001.json", 1),
}
OTHERS = {
    "replay": f"{REPLAY} --trace=inputs/ids.txt",
    "fit": "collective fit --data=inputs/timings.csv",
    "plan": f"{PLAN} --mesh=data=1",
    # Input that the release read by a guess, or otherwise than is right.
    "windows_1252": f"{TRAIN} --data=inputs/windows_1252.csv",
    "clicks": f"{TRAIN} --data=inputs/clicks.csv",
    "pair_totals": f"{TRAIN} --data=inputs/pair_totals.csv",
    "accounts": f"{CLUSTER} --data=inputs/accounts.csv",
    "totals": f"{CLUSTER} --data=inputs/totals.csv",
    "raw_ids": f"{REPLAY} --trace=inputs/ids.bin",
    "vidur": "collective fit --data=inputs/vidur.csv",
    "tokenizer": f"{GENERATE} --model=inputs/model_with_settings",
}
MEASURE = "collective measure --simulated_devices=2 --op=all_reduce --nbytes=4KiB --repeats=1"
SWEEP = "sweep replay --trace=inputs/ids.txt --policy=lru --cache_rows=128 --cache_rows=256"
STEP = """import jax

arguments = (jax.ShapeDtypeStruct((64, 64), "float32"),)
step = jax.jit(lambda w: w @ w)
"""


def write_rows(name, header, rows, encoding="utf-8"):
    lines = [header, *(",".join(map(str, row)) for row in rows)]
    Path("inputs", name).write_text("".join(f"{line}\n" for line in lines), encoding=encoding)


def write_inputs():
    from tests import tiny_model

    Path("inputs").mkdir()
    random = np.random.default_rng(0)
    pairs = [(f"u{user}", f"é{item}") for user in range(12) for item in random.choice(10, 5, replace=False)]
    write_rows("pairs.csv", "user,item", pairs)
    write_rows("windows_1252.csv", "user,item", pairs, "windows-1252")
    write_rows("clicks.csv", "user,item,click", [(*pair, n % 3 // 2) for n, pair in enumerate(pairs)])
    write_rows("pair_totals.csv", "user,item", [*pairs, ("Total", len(pairs))])

    points = random.normal(size=(40, 3)).round(2)
    np.save("inputs/points.npy", points.astype("f4"))
    accounts = 4 * 10**8 + random.permutation(10**6)[: len(points)]
    write_rows("accounts.csv", "account,a,b", zip(accounts, *points.T[:2], strict=True))
    write_rows("totals.csv", "a,b,c", [*points[:-1], points[:-1].sum(0).round(2)])

    ids = 1000 + random.integers(200, size=400)
    write_rows("ids.txt", "id", ids[:, None])
    ids.astype(">i4").tofile("inputs/ids.bin")

    sizes = [2**power for power in range(10, 16)]
    timings = [("all_reduce", size, 4, 4, (10_000 + size) / 1e9) for size in sizes]
    write_rows("timings.csv", "op,nbytes,devices,devices_per_node,seconds", timings)
    header = "time_stats.all_gather.median,rank,num_workers,size,collective,devices_per_node"
    write_rows("vidur.csv", header, [((10_000 + size) / 1e6, 0, 4, size, "all_gather", 4) for size in sizes])
    Path("inputs/step.py").write_text(STEP)

    Path("inputs/prompts.txt").write_text("abc\nxyz\n")
    tiny_model.save(Path("inputs/model"))
    settings = tiny_model.save(Path("inputs/model_with_settings")) / "tokenizer_config.json"
    added = {"added_tokens_decoder": {"258": {"content": "ab", "special": False}}, "add_eos_token": True}
    settings.write_text(json.dumps(json.loads(settings.read_text()) | added))


def write_tables(folder, mesh=None):
    """The gradient of a row is the row. `test_libraries.py` follows these steps with a dictionary."""
    import optax

    from jaxfront import embedding

    table = embedding.Table(2, cache_rows=128, optimizer=optax.adam(0.1), min_count=2, seed=7, mesh=mesh)
    ids = {"user": np.array([-(2**63), 1, 2, 2**40]), "item": np.array([1, 2, 3, 4])}
    table.write(ids, {"user": np.arange(1, 9).reshape(4, 2), "item": -np.arange(1, 9).reshape(4, 2)})

    def train(users, items):
        batch = table.lookup({"user": np.array(users), "item": np.array(items)})
        table.update(batch, batch.rows)

    train([-(2**63), 1, 1, 2**40], [1, 2, 3, 3])
    extra = {"cursor": 7, "rate": 0.25, "weights": np.array([1.5, 2.5], "f4")}
    if mesh is None:
        table.save("table_full", extra=extra)
    table.save(folder, extra=extra)
    table.delete({"item": np.array([2])})
    train([1, 1, 1, 1], [3, 3, 3, 9])
    assert table.save(folder, extra=extra, incremental=True).incremental


def write_sharded_table():
    import jax

    jax.config.update("jax_num_cpu_devices", 2)
    write_tables("table_sharded", jax.sharding.Mesh(np.array(jax.devices()), ("data",)))


def write_other_libraries():
    from jaxfront import cost, determinism, kmeans

    points = np.load("inputs/points.npy")
    kmeans.fit(points, 3, init=points[:3], max_iter=1, tol=0, checkpoint="kmeans")
    cost.fit_profile(cost.read_measurements("inputs/timings.csv")).save("profile.json")
    logits = np.arange(12, dtype="f4").reshape(2, 2, 3)
    where = {"requests": ["a", 7], "positions": np.array([[0, 1], [0, -1]]), "stage": "prefill"}
    with determinism.Recorder("fingerprints.jsonl") as log:
        log.record(0, {"weights": logits, "loss": np.float32("nan")})
        log.record_batch(1, np.array([[5, 9], [7, 0]]), **where)
        log.record(1, {"logits": logits}, **where)


def run(command):
    from jaxfront.cli._main import main

    assert main(command.split()) == 0, command


def run_until_killed(command, name, count):
    replace, commits = os.replace, []

    def fatal_replace(source, target):
        commits.append(Path(target).name)
        if commits.count(name) == count:
            os.kill(os.getpid(), signal.SIGKILL)
        replace(source, target)

    os.replace = fatal_replace
    run(command)


def in_new_process(function, *arguments, status=0):
    call = json.dumps([function.__name__, *arguments])
    assert subprocess.run([sys.executable, "-P", __file__, "--call", call]).returncode == status


def cut_folder_from_paths():
    from jaxfront.io._document import Format, write_document

    prefix = f"{Path.cwd()}/"
    for path in [*Path().rglob("*.json"), *Path().rglob("*.txt")]:
        if prefix in (text := path.read_text()):
            path.write_text(text.replace(prefix, ""))
            if path.suffix == ".json":
                content = json.loads(path.read_text())
                del content["sha256"]
                write_document(path, Format(content.pop("format"), content.pop("version")), content)


def instruction_set():
    """CPUs of several generations can share a model's name, and round differently."""
    from llvmlite import binding

    described = binding.get_host_cpu_name() + binding.get_host_cpu_features().flatten()
    return hashlib.sha256(described.encode()).hexdigest()


def write_all(out):
    Path("instruction_set.txt").write_text(instruction_set())
    write_inputs()
    for name, command in (JOBS | OTHERS).items():
        run(f"{command} --workdir=finished/{name}")
    for name, command in JOBS.items():
        killed = f"{command} --workdir=killed/{name}"
        in_new_process(run_until_killed, killed, *KILLS[name], status=-signal.SIGKILL)
    in_new_process(run, f"{MEASURE} --workdir=finished/measure")
    run(f"{SWEEP} --workdir=sweep")
    write_tables("table_incremental")
    in_new_process(write_sharded_table)
    write_other_libraries()
    cut_folder_from_paths()
    run("figures sweep --out=figures --width=3")
    shutil.copytree(".", out, ignore=shutil.ignore_patterns("*.safetensors", ".lock", "__pycache__"))


if __name__ == "__main__":
    os.environ["JAX_PLATFORMS"] = "cpu"
    if sys.argv[1] == "--call":
        name, *arguments = json.loads(sys.argv[2])
        globals()[name](*arguments)
    else:
        out = Path(sys.argv[1]).absolute()
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            write_all(out)
