"""Workdirs with chosen numbers, in the stored formats."""

import itertools
import json

import numpy as np

from jaxfront import cost, determinism
from jaxfront._io.store._document import Format, write_document
from jaxfront._jobs._registry import JOBS
from jaxfront._run.figures._find import read_run

CPU = {"backend": "cpu", "device_kinds": ["cpu"], "cpu_model": "Zen", "cpu_count": 2}
GPU = CPU | {"backend": "gpu", "device_kinds": ["NVIDIA H200"]}


def workdir(path, command, results, flags, *, logs=None, sha256="0", environment=CPU):
    path.mkdir(parents=True)
    description = {"command": command, "flags": flags, "input": {"source": "data", "sha256": sha256}}
    write_document(
        path / "environment.json", Format("jaxfront.workdir", 1), description | {"environment": environment}
    )
    if results is not None:
        write_document(path / "results.json", Format("jaxfront.results", 1), results)
    for name, lines in (logs or {}).items():
        (path / name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def read(path):
    return read_run(path, list(JOBS.values()))


TRAINED = {
    **{"cache_rows": 128, "policy": "decay", "hit_rate": 0.5, "device": "cpu", "mfu": 0.05},
    **{"flops_per_step": 6000, "peak_flops": 2e11, "peak_source": "measured"},
    **{"nbytes_per_step": 2000, "memory_bytes_per_second": 4e10, "memory_source": "measured"},
}


def train(
    path, *, logged=30, results=TRAINED, compiles=(0,), parts_at=None, environment=CPU, sha256="0", **flags
):
    """Its loss is 1 / (1 + step). The fingerprints of its first 8 steps are others from `parts_at` on."""
    metrics = [
        {"step": step, "loss": 1 / (1 + step), "samples_per_second": None if step in compiles else 1e5 + step}
        for step in range(logged)
    ]
    results = results and {"steps": logged} | results
    workdir(
        path, "train", results, flags, logs={"metrics.jsonl": metrics}, environment=environment, sha256=sha256
    )
    with determinism.Recorder(path / "fingerprints.jsonl") as log:
        for step in range(min(logged, 8)):
            loss = np.float32(parts_at is not None and step >= parts_at)
            log.record(step, {"logits": np.float32(step), "loss": loss})
    return path


def generate(path, *, requests=("a", "b", "c"), changes=None, tokens=None, **flags):
    """Each request has positions 4 to 9. `changes` and `tokens` replace logits and sampled tokens."""
    workdir(path, "generate", {}, flags)
    with determinism.Recorder(path / "fingerprints.jsonl") as log:
        for position in range(4, 10):
            rows = [(changes or {}).get((name, position), [0, 1]) for name in requests]
            tensors = {"logits": np.float32(rows)}
            if tokens is not None:
                tensors["token"] = np.int32([tokens.get((name, position), 1) for name in requests])
            log.record(position, tensors, requests=list(requests), positions=[position] * len(requests))
    return path


def replay(
    path, *, trace="web.csv (column 'id')", policies=("decay", "lru"), batch_size=1, sha256="0", **flags
):
    rows = [
        {"cache_rows": size, "policy": policy, "hit_rate": size / 1000, "optimal_hit_rate": size / 800}
        for size, policy in itertools.product([128, 256, 512], policies)
    ]
    results = {"trace": trace, "batch_size": batch_size, "unlimited_hit_rate": 0.9, "results": rows}
    flags["policy"] = ",".join(policies)
    return workdir(path, "replay", results | {"requests": 1000}, flags, sha256=sha256)


def cluster(path, *, computes=(9, 2, 1, 3, 2), chunks=4, reads=True, **flags):
    """In pass i, each chunk takes a second to read and `computes[i]` to compute, one after the other."""
    events, now = [], 0
    for (sweep, seconds), chunk in itertools.product(enumerate(computes), range(chunks)):
        spans = {"read": (0, 1), "copy": (1, 1), "wait": (0, 1)} if reads else {}
        events += [
            {"resumes": 0, "level": 0, "stage": stage, "phase": "iterate", "sweep": sweep, "chunk": chunk}
            | {"start_seconds": now + start, "stop_seconds": now + stop}
            for stage, (start, stop) in (spans | {"compute": (reads, reads + seconds)}).items()
        ]
        now += reads + seconds
    workdir(path, "cluster", {"implementation": "cpu"}, flags, logs={"timeline.jsonl": events})
    with determinism.Recorder(path / "fingerprints.jsonl") as log:
        log.record(0, {"centroids": np.float32(1)})
    return path


def kmeans_speed(path, *, peers=("faiss 1.16",), absent=(), data="blobs", environment=CPU, **flags):
    contenders = [
        {"data": data, "rows": 1000, "columns": 8, "k": 16, "name": name, "ours": not number}
        | {"seconds_per_pass": 0.1 * (1 + number), "inertia": 4.0 + number}
        for number, name in enumerate(["jaxfront (avx2)", *peers])
    ]
    missing = [{"name": name, "remedy": f"pip install {name}"} for name in absent]
    results = {"contenders": contenders, "absent": missing}
    return workdir(path, "kmeans_speed", results, flags, environment=environment)


def collectives(path, *, origin="/home/me/nccl.log (A100)", ops=("all_reduce",), powers=range(10, 24)):
    """A collective takes 10 µs, and 1 ns a byte."""
    workdir(path, "collective fit", {}, {"data": origin})
    measurements = [
        cost.Measurement(op, 2**power, 8, 8, 1e-5 + 2**power / 1e9, origin=origin)
        for op, power in itertools.product(ops, powers)
    ]
    cost.fit_profile(measurements).save(path / "profile.json")
    return path


def plan(path, *, device="NVIDIA H200", efficiency=1.0, **mesh):
    """It fits from 16 devices on."""
    devices = int(np.prod(list(mesh.values())))
    results = {
        **{
            "device": device,
            "mesh": mesh,
            "devices": devices,
            "mfu": {"low": 0.6 - devices / 4000, "high": 0.7},
        },
        "memory": {"fits": devices >= 16, "peak_nbytes": 1280 // devices, "capacity_nbytes": 80},
        **{"efficiency": efficiency, "roofline_source": "published"},
        "collective_seconds_by_source": {"analytical": 1.0},
    }
    return workdir(path, "plan", results, {"mesh": str(mesh), "device": device, "efficiency": efficiency})
