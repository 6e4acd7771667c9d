import csv
import os
import pathlib
import signal
import subprocess
import sys

import numpy as np
import pytest

from jaxfront._io.store._lock import sole_writer
from jaxfront._jobs.cluster._options import ClusterOptions
from jaxfront._run.sweep import _sweep
from jaxfront._run.sweep._stamp import stamp
from jaxfront._run.workdir._workdir import Workdir

REPLAY = ["sweep", "replay", "--workdir=s", "--trace=loop.txt", "--cache_rows=128"]


@pytest.fixture(autouse=True)
def _loop(tmp_path, monkeypatch):
    """Ten passes over 200 ids, on which an LRU of 128 never hits."""
    monkeypatch.chdir(tmp_path)
    np.savetxt("loop.txt", np.arange(2000) % 200, "%d")


@pytest.fixture
def started(jaxfront, monkeypatch):
    """Runs points in this process, and lists their workdirs' names."""
    names = []

    def exit_status(arguments):
        names.append(arguments[-1].rpartition("/")[2])
        return jaxfront(*arguments).status

    monkeypatch.setattr(_sweep, "exit_status", exit_status)
    return names


def table():
    with open("s/sweep.csv", newline="") as file:
        return {row["workdir"]: row for row in csv.DictReader(file)}


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ("--k=4", "run"),
        ("--k=4 --k 4,4 --seed=0 --seed=1", "k=4,seed=0 k=4,seed=1 k=4_4,seed=0 k=4_4,seed=1"),
        ("--k=4 --overlap --nooverlap --overlap=true", "overlap=true overlap=false"),
        ("--k=4 --tol=0.1 --tol=1e-1 --tol=1e-9", "tol=0.1 tol=1e-09"),
        ("--k=4 --k=8 --seed=1 --seed=2 --together=k,seed", "k=4,seed=1 k=8,seed=2"),
        ("--k=4 --data=a/x.npy --data=b/X.npy --data=é:?.", "data=x.npy data=X.npy~2 data=_"),
        ("--flagfile=grid", "k=2,seed=7 k=3,seed=8"),
        ("--flagfile=grid --together= --k=5", "seed=7 seed=8"),
        ("--flagfile=more", "k=2,seed=5 k=3,seed=6"),
    ],
)
def test_repeated_flags_make_the_points(jaxfront, flags, names):
    pathlib.Path("base").write_text("--data=x.npy")
    pathlib.Path("grid").write_text("--k=2\n--k=3\n--seed=7\n--seed=8\n--together=k,seed\n")
    pathlib.Path("more").write_text("--flagfile=grid\n--seed=5\n--seed=6\n")
    outcome = jaxfront("sweep", "cluster", "--flagfile=base", *flags.split(), "--dry_run", "--json")
    assert [point["workdir"] for point in outcome.results["points"]] == [
        f"runs/sweep/{name}" for name in names.split()
    ]
    assert not os.path.exists("runs")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--seed=0", "needs a command"),
        ("doctor", "collective fit"),
        ("train --seed=0 1", "repeat the flag"),
        ("train --seed=0,1", "repeat the flag"),
        ("collective fit --data=a --data=b --out=p.json", "overwrite --out"),
        ("train --seed", "no value"),
        ("train --sed=0 --sed=1", "sed"),
        ("train --steps=1 --steps=0", "With --steps=0:"),
        ("train --seed=0 --seed=1 --dim=8 --together=seed,dim", "2 of --seed and 1 of --dim"),
        ("train --seed=0 --together=seed,dim", "'dim'"),
        ("train --seed=0 --dim=8 --together=seed,dim --together=dim", "twice"),
        ("train --join_timeout=1 --join_timeout=2", "cannot vary"),
        ("train --coordinator=localhost:1", "one process"),
        ("train --workdir=loop.txt", "cannot be a folder"),
        ("replay --trace=loop.txt --policy=lru --policy=fifo", "'fifo'"),
        ("cluster --data=x.npy --k=4 --k=four", "'four'"),
        ("plan --function=loop.txt:f --device=X --mesh=data=8 --mesh=4x2", "'4x2'"),
        ("plan --efficiency=nan", "finite"),
        ("train " + " ".join(f"--seed={n} --dim={n}" for n in range(1, 102)), "10,201 points"),
    ],
    ids=lambda text: text[:40],
)
def test_bad_flags_are_refused_before_any_point_runs(jaxfront, started, flags, cause):
    outcome = jaxfront("sweep", *flags.split())
    (line,) = outcome.err.splitlines()
    assert (outcome.status, outcome.out, started, os.listdir()) == (2, "", [], ["loop.txt"])
    assert cause in line


def test_a_rerun_runs_only_what_is_new_and_moves_nothing(jaxfront, started):
    policies = ["--policy=lru", "--policy=lfu"]
    points = jaxfront(*REPLAY, *policies, "--json").results["points"]
    assert [(p["flags"], p["results"]["policy"]) for p in points] == [
        ({"policy": p}, p) for p in ("lru", "lfu")
    ]
    assert "2 of 2 points" in jaxfront(*REPLAY, *policies).out
    assert started == ["policy=lru", "policy=lfu"]

    assert "--batch_size was 1 and is 400" in jaxfront(*REPLAY, "--policy=decay", "--batch_size=400").err
    assert jaxfront(*REPLAY, "--policy=lru", "--batch_size=400", "--batch_size=1").status == 0
    assert started[2:] == ["policy=lru,batch_size=400"]
    rows = table()
    assert [(name, row["flags.batch_size"], row["batch_size"]) for name, row in rows.items()] == [
        ("policy=lru", "1", "1"),
        ("policy=lfu", "1", "1"),
        ("policy=lru,batch_size=400", "400", "400"),
    ]
    assert float(rows["policy=lru"]["hit_rate"]) == 0

    pathlib.Path("loop.txt").write_text("1\n2\n")
    assert jaxfront(*REPLAY, "--policy=lru", "--json").status == 2
    assert table()["policy=lru"]["state"] == "failed"


def test_a_failed_or_interrupted_point_loses_no_other(jaxfront, started, monkeypatch):
    command = [*REPLAY, "--trace=late.txt", "--trace=copy.txt"]
    pathlib.Path("copy.txt").write_text("1\n1\n")
    assert jaxfront(*command).status == 2
    assert [row["state"] for row in table().values()] == ["finished", "failed", "finished"]

    pathlib.Path("late.txt").write_text("1\n2\n")
    os.remove("s/trace=copy.txt/results.json")
    for child, status, states in [(-9, 3, ["failed", "failed"]), (130, 130, ["new", "unfinished"])]:
        with monkeypatch.context() as patch:
            patch.setattr(_sweep, "exit_status", lambda _, child=child: child)
            assert jaxfront(*command).status == status
        assert [row["state"] for row in table().values()] == ["finished", *states]
    assert jaxfront(*command).status == 0
    assert started[3:] == ["trace=late.txt", "trace=copy.txt"]


def test_a_longer_run_goes_on_and_a_finished_one_keeps_its_tuning(jaxfront, started):
    np.save("x.npy", np.random.default_rng(0).random((300, 4), np.float32))
    command = ["sweep", "cluster", "--workdir=s", "--data=x.npy", "--k=9", "--chunk_rows=100"]
    jaxfront(*command, "--max_iter=1")
    jaxfront(*command, "--max_iter=2")
    os.utime("x.npy", (0, 0))
    jaxfront(*command, "--max_iter=2", "--nooverlap")
    points = jaxfront(*command, "--max_iter=2", "--overlap", "--nooverlap", "--json").results["points"]
    assert started == ["run", "run", "run", "overlap=false"]
    assert len({(point["results"]["digest"]) for point in points}) == 1
    assert [point["results"]["iterations"] for point in points] == [2, 2]


def test_a_folder_in_other_use_is_refused(jaxfront, started):
    with sole_writer(pathlib.Path("s")):
        assert "another writer" in jaxfront(*REPLAY).err
    pathlib.Path("s/sweep.csv").write_text("mine")
    assert "would be overwritten" in jaxfront(*REPLAY).err
    os.remove("s/sweep.csv")
    assert jaxfront(*REPLAY).status == 0
    assert "a sweep of 'replay'" in jaxfront("sweep", "train", "--workdir=s").err
    assert "a single run" in jaxfront("sweep", "train", "--workdir=s/run").err
    for command in (REPLAY[1:], ["verify", "s"], ["diff", "s/run", "s"]):
        assert "s holds a sweep" in jaxfront(*command).err
    assert jaxfront(*REPLAY).status == 0


def test_points_that_read_other_data_say_so(jaxfront, started):
    assert "Warning" not in jaxfront(*REPLAY, "--policy=lru", "--policy=lfu").err
    respelled = [flag.replace("loop", "./loop") for flag in REPLAY]
    assert "Warning" not in jaxfront(*respelled, "--policy=lru").err
    assert "also differ in --max_requests" in jaxfront(*REPLAY, "--policy=decay", "--max_requests=9").err
    assert [row["flags.max_requests"] for row in table().values()] == ["", "", "9"]


@pytest.mark.parametrize("data", ["shards", "shards/*.npy", "**/*.npy"])
def test_a_changed_or_added_shard_is_noticed(data):
    os.mkdir("shards")
    stamps = set()
    for name, content in [("a", "1"), ("a", "12"), ("b", "1")]:
        pathlib.Path(f"shards/{name}.npy").write_text(content)
        stamps |= {stamp(ClusterOptions(data=data, decimal="."))}
        pathlib.Path(f"unrelated {content}").touch()
        stamps |= {stamp(ClusterOptions(data=data, decimal="."))}
    assert len(stamps) == 3


def test_a_nested_shard_a_new_name_and_a_copy_with_the_old_date_are_noticed():
    shard = pathlib.Path("shards/day=1/a.csv")
    shard.parent.mkdir(parents=True)
    stamps = [stamp(ClusterOptions(data="shards"))]
    for content in "12":
        changed = shard.stat().st_ctime_ns if shard.exists() else None
        while changed is None or shard.stat().st_ctime_ns == changed:  # The system's clock is coarse.
            shard.write_text(content)
            os.utime(shard, (0, 0))
            changed = changed or 0
        stamps.append(stamp(ClusterOptions(data="shards")))
    shard.parent.rename("shards/day=2")
    assert len({*stamps, stamp(ClusterOptions(data="shards"))}) == 4


def test_a_plan_is_always_asked_again_since_its_code_may_read_anything(jaxfront, started):
    made = pathlib.Path(__file__).parents[2] / "released/e336510/inputs/step.py"
    command = ["sweep", "plan", f"--function={made}:step", "--mesh=data=1", "--device=NVIDIA H200"]
    assert [jaxfront(*command).status for _ in range(2)] == [0, 0]
    assert started == ["run", "run"]


def test_results_of_data_that_has_changed_since_leave_the_table(jaxfront, started):
    jaxfront(*REPLAY, "--policy=lru", "--policy=lfu")
    np.savetxt("loop.txt", np.arange(2000) % 100, "%d")
    assert jaxfront(*REPLAY, "--policy=decay").status == 0
    assert [(row["state"], row["ids"]) for row in table().values()] == [
        ("outdated", ""),
        ("outdated", ""),
        ("finished", "100"),
    ]


def test_a_mistyped_point_is_forgotten_by_the_next_sweep(jaxfront, started):
    assert jaxfront(*REPLAY, "--trace=lopo.txt").status == 2
    assert "lopo.txt is a point of a sweep, and has no run" in jaxfront("figures", "s").err
    assert jaxfront(*REPLAY).status == 0
    assert Workdir("s").sweep_points() == ["trace=loop.txt"]


@pytest.mark.slow
def test_points_have_their_own_processes_which_end_with_the_sweep(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(pathlib.Path(__file__).parents[3]))
    os.mkfifo("pipe")
    command = [sys.executable, "-m", "jaxfront", *REPLAY, "--trace=pipe"]
    with subprocess.Popen(command) as sweep, open("pipe", "wb", buffering=0) as pipe:
        sweep.terminate()
        assert sweep.wait() == 128 + signal.SIGTERM
        with pytest.raises(BrokenPipeError):
            pipe.write(b"1\n")
    assert [row["state"] for row in table().values()] == ["finished", "new"]
