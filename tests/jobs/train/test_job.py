import csv
import dataclasses
import json
import re
import shutil
import weakref

import numpy as np
import optax
import pytest

from jaxfront import cost, embedding
from jaxfront._core import _memory
from jaxfront._io.store._lock import sole_writer
from jaxfront._jobs.train import _work
from jaxfront._jobs.train._memory import check_memory
from jaxfront._jobs.train._options import TrainOptions
from jaxfront._jobs.train.input._data import read_data


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_clusters_are_the_planted_groups_under_their_own_names(finished):
    with (finished.workdir / "clusters.csv").open(encoding="utf-8", newline="") as file:
        clusters = {row["item"]: row["cluster"] for row in csv.DictReader(file)}
    assert set(clusters) == {f"g{group} é{item:03}" for group in range(4) for item in range(30)}
    assert (
        len({(name[:2], cluster) for name, cluster in clusters.items()}) == len(set(clusters.values())) == 4
    )
    for shown in finished.results["example_clusters"]:
        assert {clusters[name] for name in shown["items"]} == {str(shown["cluster"])}


def test_the_results_follow_from_the_sizes(finished):
    results = finished.results
    assert (results["ids"], results["cache_rows"], results["rows"]) == (720, 128, 7200)
    assert results["auc"] > 0.85 > 0.6 > results["popularity_auc"]
    # The tower, the true items and the negatives: each product once forward and twice backward.
    assert results["flops_per_step"] == 3 * 2 * 256 * 8 * (8 + 1 + 32)
    steps_per_second = results["samples_per_second"] / 256
    assert results["mfu"] == pytest.approx(steps_per_second * results["flops_per_step"] / 1e11)
    # The logits are written once and read a few times, and all else is smaller.
    assert 2 < results["nbytes_per_step"] / (4 * 256 * (1 + 32)) < 100
    assert (results["memory_bytes_per_second"], results["memory_source"]) == (1e10, "measured")


def test_every_step_is_fingerprinted_and_the_first_is_not_timed(finished):
    def lines(name):
        return [json.loads(line) for line in (finished.workdir / name).read_text().splitlines()]

    records = [(line["step"], line["tensor"]) for line in lines("fingerprints.jsonl") if "tensor" in line]
    each_step = [(step, tensor) for step in range(150) for tensor in ("logits", "loss")]
    assert records == each_step + [(150, name) for name in ("table", "dense", "centroids", "labels")]
    first, *timed = metrics = lines("metrics.jsonl")
    assert (first["samples_per_second"], first["hit_rate"]) == (None, 0)
    assert first["loss"] > timed[-1]["loss"]
    seconds = sum(
        (b["step"] - a["step"]) * 256 / b["samples_per_second"] for a, b in zip(metrics, timed, strict=False)
    )
    assert finished.results["samples_per_second"] == pytest.approx(149 * 256 / seconds)


def test_tuning_flags_and_the_file_s_format_change_no_bit(jaxfront, finished, data, tmp_path):
    import pyarrow.csv
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.csv.read_csv(data), tmp_path / "clicks.parquet")
    tuning = ["--cache_rows=512", "--policy=lru", "--chunk_rows=7", "--checkpoint_every=0", "--host_rows=50"]
    flags = [f"--flagfile={finished.workdir / 'flags.txt'}", f"--data={tmp_path / 'clicks.parquet'}", *tuning]
    tuned = jaxfront("train", f"--workdir={tmp_path}", *flags, "--nofigures", "--json")
    assert tuned.results["hit_rate"] > finished.results["hit_rate"]
    assert jaxfront("diff", finished.workdir, tmp_path).status == 0


@pytest.mark.slow
@pytest.mark.usefixtures("unoptimised")
def test_the_xla_implementation_trains_the_same_table(jaxfront, finished, small, tmp_path):
    results = jaxfront("train", f"--workdir={tmp_path}", *small, "--implementation=xla", "--json").results
    assert (results["implementation"], finished.results["implementation"]) == ("xla", "cpu")
    xla, cpu = (
        embedding.Table.restore(
            workdir / "checkpoint", cache_rows=1, optimizer=optax.adagrad(0.1)
        ).export_arrays()
        for workdir in (tmp_path, finished.workdir)
    )
    np.testing.assert_equal(xla._replace(values=None), cpu._replace(values=None))
    for feature in ("user", "item"):
        np.testing.assert_allclose(xla.values[feature], cpu.values[feature], atol=1e-4)


def test_more_steps_carry_a_finished_run_on(jaxfront, finished, small, tmp_path):
    assert jaxfront("train", f"--workdir={tmp_path}", *small, "--steps=1", "--json").results["mfu"] is None
    longer = jaxfront("train", f"--workdir={tmp_path}", *small, "--cache_rows=300")
    assert "Resuming from step 1\n" in longer.err
    assert finished.results["table_digest"] in longer.out
    assert "measured peak" in longer.out
    assert jaxfront("diff", finished.workdir, tmp_path).status == 0
    assert "--steps=150\n" in (tmp_path / "flags.txt").read_text()


def test_a_finished_run_is_reported_and_left_alone(jaxfront, finished, small):
    before = contents(finished.workdir)
    again = jaxfront("train", f"--workdir={finished.workdir}", *small, "--cache_rows=1000", "--json")
    assert again.results == finished.results
    assert contents(finished.workdir) == before


def test_a_profile_predicts_larger_meshes_and_says_from_what(jaxfront, finished, small, tmp_path):
    ops = ("all_to_all", "all_gather", "all_reduce")
    cost.fit_profile(
        cost.Measurement(op=op, nbytes=nbytes, devices=4, devices_per_node=4, seconds=1e-3)
        for op in ops
        for nbytes in (2**8, 2**16, 2**24)
    ).save(tmp_path / "profile.json")
    command = ["train", f"--workdir={finished.workdir}", *small, f"--collectives={tmp_path / 'profile.json'}"]
    (mesh,) = jaxfront(*command, "--json").results["prediction"]["meshes"]
    seconds = 256 / finished.results["samples_per_second"] + 5e-3
    assert (mesh["devices"], mesh["batch_size"], mesh["sources"]) == (4, 1024, ["interpolated"])
    assert (mesh["step_seconds"], mesh["samples_per_second"]) == pytest.approx((seconds, 1024 / seconds))

    refused = jaxfront(*command, "--predict_devices=64")
    assert (refused.status, "was not measured" in refused.err) == (2, True)
    links = [
        f"--{name}_node_{figure}=5" for name in ("intra", "inter") for figure in ("bandwidth", "latency")
    ]
    assert re.search(r"Predicted not run.*\n +64 .* analytical\n", jaxfront(*command, *links).out, re.DOTALL)


@pytest.mark.slow
def test_a_run_killed_again_and_again_ends_on_the_same_bits(jaxfront, killed, finished, small, tmp_path):
    command = ["train", f"--workdir={tmp_path}", *small]
    for name, count in [
        ("environment.json", 1),
        ("checkpoint.json", 1),
        ("checkpoint.json", 2),
        ("results.json", 1),
    ]:
        stderr = killed(name, count, *command)
        cause = "not a workdir" if name == "environment.json" else "not finished"
        assert cause in jaxfront("verify", tmp_path).err
        for log in ("metrics.jsonl", "fingerprints.jsonl"):
            if name == "checkpoint.json":
                with (tmp_path / log).open("ab") as file:
                    file.write(b'{"step": 1')
    assert "Resuming from step 50\n" in stderr
    assert jaxfront(*command, "--json").results["table_digest"] == finished.results["table_digest"]
    assert jaxfront("diff", finished.workdir, tmp_path).status == 0

    def losses(workdir):
        lines = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
        return [(line["step"], line["loss"]) for line in lines if line["step"] % 10 == 9]

    assert losses(tmp_path) == losses(finished.workdir)
    assert (tmp_path / "clusters.csv").read_bytes() == (finished.workdir / "clusters.csv").read_bytes()
    assert len(contents(tmp_path)) == len(contents(finished.workdir))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--seed=1", "--l2=0"], "--seed was 0 and is 1, --l2 was 0.06 and is 0.0"),
        (["--steps=149"], "--steps was 150 and is 149"),
        (["--user_column=item", "--item_column=user"], '--user_column was unset and is "item"'),
    ],
)
def test_flags_that_would_change_the_result_are_refused_by_name(jaxfront, finished, small, flags, message):
    before = contents(finished.workdir)
    refused = jaxfront("train", f"--workdir={finished.workdir}", *small, *flags)
    assert refused.status == 2
    assert message in refused.err
    assert contents(finished.workdir) == before


def test_an_edited_flagfile_or_data_file_does_not_resume(jaxfront, small, data, tmp_path):
    copy, workdir = shutil.copy(data, tmp_path), tmp_path / "run"
    assert jaxfront("train", f"--workdir={workdir}", *small, f"--data={copy}", "--steps=1").status == 0
    flagfile = workdir / "flags.txt"
    flagfile.write_text(flagfile.read_text().replace("--seed=0", "--seed=1"))
    assert "--seed was 0" in jaxfront("train", f"--workdir={workdir}", f"--flagfile={flagfile}").err
    with open(copy, "a") as file:
        file.write("\n1,new")
    assert "other data" in jaxfront("train", f"--workdir={workdir}", *small, f"--data={copy}").err
    assert "Give the original with --data" in jaxfront("verify", workdir).err


def test_a_table_that_cannot_fit_is_refused_before_a_step_and_may_go_to_disk(
    jaxfront, small, data, tmp_path, monkeypatch
):
    command = ["train", f"--workdir={tmp_path}", *small, "--steps=20"]
    monkeypatch.setattr(_memory, "memory_nbytes", lambda: 1_000_000)
    assert "smaller --batch_size" in jaxfront(*command, "--batch_size=5000").err
    refused = jaxfront(*command, "--dim=200")
    assert (refused.status, refused.err.count("\n")) == (2, 1)
    assert re.search(r"table of about 7[12]\d rows.*--host_rows", refused.err)
    assert not (tmp_path / "flags.txt").exists()
    options = TrainOptions(data=str(data), steps=20, dim=200, batch_size=256, negatives=32, cache_rows=128)
    check_memory(dataclasses.replace(options, host_rows=100), pairs := read_data(options).pairs, 1)
    check_memory(dataclasses.replace(options, dim=8, cache_rows=1 << 20), pairs, 1)  # Mostly never written


def test_the_table_is_freed_before_the_items_are_clustered(jaxfront, small, tmp_path, monkeypatch):
    item_rows, fit_items, tables, at_the_fit = _work.item_rows, _work.fit_items, [], []
    monkeypatch.setattr(
        _work, "item_rows", lambda t, *rest: tables.append(weakref.ref(t)) or item_rows(t, *rest)
    )
    monkeypatch.setattr(_work, "fit_items", lambda *all: at_the_fit.append(tables[0]()) or fit_items(*all))
    assert jaxfront("train", f"--workdir={tmp_path}", *small, "--steps=2").status == 0
    assert at_the_fit == [None]
    assert [path.name for path in tmp_path.glob(".*")] == [".lock"]


def test_two_processes_never_write_one_workdir(jaxfront, small, tmp_path):
    with sole_writer(tmp_path):
        refused = jaxfront("train", f"--workdir={tmp_path}", *small)
    assert refused.status == 2
    assert "another writer" in refused.err


def test_a_stranger_s_files_are_not_overwritten(jaxfront, small, tmp_path):
    (tmp_path / "results.json").write_text("mine")
    assert "would be overwritten" in jaxfront("train", f"--workdir={tmp_path}", *small).err
    assert (tmp_path / "results.json").read_text() == "mine"


def test_a_file_too_small_to_hold_anything_out_still_trains(jaxfront, tmp_path):
    (tmp_path / "one.tsv").write_text("user\titem\n007\t=x\n")
    flags = [f"--data={tmp_path / 'one.tsv'}", "--delimiter=\t", "--steps=2", "--dim=8", "--nofigures"]
    outcome = jaxfront("train", f"--workdir={tmp_path}", *flags)
    assert outcome.status == 0
    assert "not measured" in outcome.out
    assert "--delimiter=tab\n" in (tmp_path / "flags.txt").read_text()


def test_divergence_is_an_error_and_not_a_perfect_score(jaxfront, small, tmp_path):
    outcome = jaxfront("train", f"--workdir={tmp_path}", *small, "--learning_rate=1e30", "--steps=1")
    assert outcome.status == 2
    assert "--learning_rate" in outcome.err
