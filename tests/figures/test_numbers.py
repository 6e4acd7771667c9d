"""What each figure takes from its workdirs."""

import sys
from pathlib import Path

import pytest

from jaxfront import determinism
from jaxfront._jobs.cluster.figures import _speed as _kmeans_speed
from jaxfront._jobs.cluster.figures import _timeline as _kmeans_timeline
from jaxfront._jobs.cost.figures import _collectives, _planned_mfu
from jaxfront._jobs.replay import _figure as _hit_rate
from jaxfront._jobs.train.figures import _roofline, _training
from jaxfront._run.figures import _divergence
from jaxfront._run.figures._draw import KINDS
from jaxfront._run.figures._labels import labels
from jaxfront._run.figures._run import Run, find_workdirs
from tests.figures import workdirs as made
from tests.figures.workdirs import numbers


def column(rows, name):
    return list(dict.fromkeys(getattr(row, name) for row in rows))


def test_workdirs_are_found_once_each_and_in_the_order_of_their_numbers(tmp_path):
    names = ["rate=0.05", "rate=0.1", "size=64", "size=512"]
    paths = [made.workdir(tmp_path / "sweep" / name, "train", None, {}) for name in names]
    made.workdir(tmp_path / ".hidden", "train", None, {})
    (tmp_path / "sweep" / "loop").symlink_to(tmp_path)
    assert find_workdirs([str(tmp_path)]) == paths
    assert find_workdirs([str(paths[2]), str(tmp_path)]) == [paths[2], *paths[:2], paths[3]]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([{"seed": 0}], [""]),
        ([{"seed": 0, "dim": 8}, {"seed": 1, "dim": 8}], ["seed=0", "seed=1"]),
        ([{"chat": True}, {"chat": False}, {"chat": None}], ["chat", "nochat", "chat unset"]),
        ([{"data": "/home/me/a/x.csv"}, {"data": "/home/me/b/x.csv"}], ["data=a/x.csv", "data=b/x.csv"]),
        ([{"seed": 0}, {"seed": 0, "younger": 1}], ["run0", "run1"]),
        ([{"seed": 0}, {"seed": 0}, {"seed": 1}], ["seed=0 (run0)", "seed=0 (run1)", "seed=1"]),
    ],
)
def test_runs_are_labelled_by_what_differs(tmp_path, flags, expected):
    runs = [Run.read(made.workdir(tmp_path / f"run{n}", "train", {}, each)) for n, each in enumerate(flags)]
    assert list(labels(runs).values()) == expected


def test_runs_on_data_that_has_changed_do_not_seem_to_differ_only_in_their_flags(tmp_path):
    paths = [made.train(tmp_path / str(n), logged=1, sha256="ab"[n], seed=n) for n in range(2)]
    (rows,), _ = numbers(_training.KIND, *paths)
    assert [row.run for row in rows] == ["seed=0, data a", "seed=1, data b"]


def test_replays_of_one_trace_and_batch_size_share_a_panel(tmp_path):
    (rows,), _ = numbers(
        _hit_rate.KIND,
        made.replay(tmp_path / "a", policies=["lru"]),
        made.replay(tmp_path / "b", policies=["lfu", "lru"]),
        made.replay(tmp_path / "c", policies=["lru"], batch_size=4096),
    )
    assert column(rows, "batch_size") == [1, 4096]
    assert (len(rows), rows[0]) == (9, ("web.csv", 1, "lfu", 128, 0.128, 0.16, 0.9))


def test_two_traces_of_one_name_stay_apart(tmp_path):
    (rows,), _ = numbers(_hit_rate.KIND, made.replay(tmp_path / "a"), made.replay(tmp_path / "b", sha256="1"))
    assert column(rows, "trace") == ["web.csv; a", "web.csv; b"]


@pytest.mark.parametrize(("most", "name"), [(1000, "web.csv, first 1,000 requests"), (1001, "web.csv")])
def test_the_start_of_a_trace_is_not_passed_off_as_all_of_it(tmp_path, most, name):
    (rows,), _ = numbers(_hit_rate.KIND, made.replay(tmp_path / "a", max_requests=most))
    assert column(rows, "trace") == [name]


def test_training_gives_hit_rates_only_if_it_sweeps_the_cache(tmp_path):
    small = made.train(tmp_path / "a", cache_rows=128, batch_size=8)
    large = made.train(
        tmp_path / "b", cache_rows=256, batch_size=8, results=made.TRAINED | {"cache_rows": 256}
    )
    assert numbers(_hit_rate.KIND, small) == ([], [])
    (rows,), _ = numbers(_hit_rate.KIND, large, small)
    assert [row[2:] for row in rows] == [("decay", size, 0.5, None, None) for size in (128, 256)]


@pytest.mark.parametrize("other", [{"data": "moved.csv"}, {"ids": "as_written"}, {"checkpoint_every": 5}])
def test_runs_on_the_same_values_belong_together_however_they_got_them(tmp_path, other):
    usual = {"batch_size": 8, "data": "a.csv", "ids": None, "checkpoint_every": 4}
    paths = [
        made.train(tmp_path / str(size), results=made.TRAINED | {"cache_rows": size}, **flags)
        for size, flags in [(128, usual | other), (256, usual), (384, usual)]
    ]
    (rows,), _ = numbers(_hit_rate.KIND, *paths)
    assert [row.cache_rows for row in rows] == [128, 256, 384]
    (rows,), omitted = numbers(_divergence.STEPS, *paths)
    assert (len({row[1:3] for row in rows}), omitted) == (2, [])


@pytest.mark.parametrize("kind", [_training.KIND, _roofline.KIND])
def test_a_big_sweep_joins_its_seeds_and_goes_on_in_a_second_figure(tmp_path, kind):
    points = [(dim, 0) for dim in range(13)] + [(0, 1), (0, 2)]
    paths = [made.train(tmp_path / f"{dim}_{seed}", logged=1, dim=dim, seed=seed) for dim, seed in points]
    (first, second), _ = numbers(kind, *paths)
    assert [row[:2] for row in first[:3]] == [(f"dim=0, seed={seed}", "dim=0, 3 seeds") for seed in range(3)]
    assert (len(first), column(second, "series")) == (14, ["dim=12"])


def test_a_killed_run_keeps_its_whole_lines_and_is_marked(tmp_path):
    path = made.train(tmp_path / "a", logged=3, results=None)
    with (path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "lo')
    (rows,), _ = numbers(_training.KIND, path)
    assert [row[3:] for row in rows] == [
        (False, 0, 1, None),
        (False, 1, 1 / 2, 100_001),
        (False, 2, 1 / 3, 100_002),
    ]
    assert "finish" in numbers(_roofline.KIND, path)[1][0].lower()


@pytest.mark.parametrize(
    "line",
    [
        *(b"\0\xff", b"[]", b'{"step": 1}', None, pytest.param(b"[" * 200_000, id="deep")),
        *(b'{"step": 1, "loss": %s, "samples_per_second": 1}' % loss for loss in (b"NaN", b"1e999")),
    ],
)
def test_a_damaged_log_leaves_out_its_run_alone(tmp_path, line):
    bad, good = made.train(tmp_path / "bad", logged=1), made.train(tmp_path / "good", logged=2)
    log = bad / "metrics.jsonl"
    log.write_bytes(log.read_bytes() + line + b"\n") if line else log.unlink()
    (rows,), (reason,) = numbers(_training.KIND, bad, good)
    assert len(rows) == 2
    assert str(bad) in reason
    assert ("line 2 of metrics.jsonl" if line else "No such file") in reason


@pytest.mark.parametrize(
    ("damage", "cause"),
    [(lambda log: log[:-9], "before the last step"), (lambda log: 2 * log, "out of order")],
)
def test_a_log_of_sound_lines_that_is_not_the_runs_is_left_out(tmp_path, damage, cause):
    log = made.train(tmp_path / "a", logged=3) / "metrics.jsonl"
    log.write_bytes(damage(log.read_bytes()))
    tables, (reason,) = numbers(_training.KIND, tmp_path / "a")
    assert (tables, cause in reason) == ([], True)


@pytest.mark.parametrize(
    ("keywords", "hardware"),
    [
        ({}, "a CPU (Zen, 2 cores)"),
        ({"devices": 4}, "4 simulated CPU devices (Zen, 2 cores)"),
        ({"devices": 8, "environment": made.GPU, "results": None}, "8 × NVIDIA H200"),
        ({"environment": made.GPU}, "1 × NVIDIA H200, and later a CPU (Zen, 2 cores)"),
    ],
)
def test_the_hardware_is_named_for_what_it_is(tmp_path, keywords, hardware):
    (rows,), _ = numbers(_training.KIND, made.train(tmp_path / "a", logged=1, **keywords))
    assert rows[0].hardware == hardware


def test_the_roofline_is_of_one_device(tmp_path):
    ([row],), _ = numbers(_roofline.KIND, made.train(tmp_path / "a", devices=4))
    assert row[3:] == (3, 1e10, 2e11, "measured", 4e10, "measured")


@pytest.mark.parametrize(
    ("results", "cause"),
    [
        ({key: made.TRAINED[key] for key in list(made.TRAINED)[:-3]}, "release that counted no bytes"),
        (made.TRAINED | {"mfu": None}, "the first compiles"),
        (made.TRAINED | {"nbytes_per_step": None}, "counts no bytes"),
    ],
)
def test_a_run_without_a_roofline_says_why(tmp_path, results, cause):
    tables, (reason,) = numbers(_roofline.KIND, made.train(tmp_path / "a", results=results))
    assert (tables, cause in reason) == ([], True)


def test_the_timeline_is_of_the_median_pass(tmp_path):
    older, serial = (
        made.cluster(tmp_path / "a", computes=[1, 3, 2, 1, 1]),
        made.cluster(tmp_path / "b", computes=[5], overlap=False),
    )
    (rows,), omitted = numbers(_kmeans_timeline.KIND, older, serial)
    assert {(row.run, *row[2:7]) for row in rows} == {("", True, 12, 3, 8, 16), ("", False, 24, 1, 24, 24)}
    computing = [row[-2:] for row in rows if row.overlap and row.stage == "compute"]
    assert (computing, omitted) == ([(1, 3), (4, 6), (7, 9), (10, 12)], [])


def test_the_timeline_names_all_that_differs_besides_the_overlap(tmp_path):
    paths = made.cluster(tmp_path / "a", k=8, overlap=True), made.cluster(tmp_path / "b", k=64, overlap=False)
    (rows,), _ = numbers(_kmeans_timeline.KIND, *paths)
    assert column(rows, "run") == ["k=8", "k=64"]


def test_the_timeline_says_how_to_get_what_it_lacks(tmp_path):
    _, (resident, alone) = numbers(_kmeans_timeline.KIND, made.cluster(tmp_path / "a", reads=False))
    assert "--memory_mib" in resident
    assert "--nooverlap --workdir" in alone
    tables, (reason,) = numbers(_kmeans_timeline.KIND, made.cluster(tmp_path / "b", computes=[]))
    assert (tables, "holds no iteration" in reason) == ([], True)


def test_the_timeline_of_several_devices_is_the_firsts(tmp_path):
    (rows,), _ = numbers(_kmeans_timeline.KIND, made.cluster(tmp_path / "a", devices=2))
    assert column(rows, "chunk") == [0, 2]


def test_an_absent_peer_is_named_with_its_remedy(tmp_path):
    (rows,), (reason,) = numbers(_kmeans_speed.KIND, made.kmeans_speed(tmp_path / "a", absent=["skm"]))
    times = {row.name: row.seconds_per_pass for row in rows}
    assert times == {"jaxfront (avx2)": 0.1, "faiss 1.16": 0.2, "skm": None}
    assert "pip install skm" in reason
    assert numbers(_kmeans_speed.KIND, made.kmeans_speed(tmp_path / "b", peers=[], absent=["skm"])) == (
        [],
        [reason],
    )


@pytest.mark.parametrize(("ours", "more"), [("cpu", ""), ("cpu,xla", "; but XLA on NVIDIA H200")])
def test_xla_on_an_accelerator_is_not_passed_off_as_a_cpu(tmp_path, ours, more):
    (rows,), _ = numbers(
        _kmeans_speed.KIND, made.kmeans_speed(tmp_path / "a", environment=made.GPU, ours=ours)
    )
    assert column(rows, "hardware") == [f"Zen, 2 cores{more}"]


def test_collectives_are_extrapolated_exactly_beyond_the_measured_sizes(tmp_path):
    (rows,), _ = numbers(_collectives.KIND, made.collectives(tmp_path / "a"))
    assert [row.nbytes for row in rows if row.measured_seconds] == [2**power for power in range(10, 24)]
    assert (rows[0].nbytes, rows[-1].nbytes, column(rows, "origin")) == (2**10, 2**27, ["nccl.log (A100)"])
    for row in rows:
        assert (row.source == "extrapolated") == (row.nbytes > 2**23)
        assert row.low_seconds <= row.predicted_seconds <= row.high_seconds
        assert row.predicted_seconds == pytest.approx(1e-5 + row.nbytes / 1e9, rel=0.01)


def test_simulated_devices_never_share_a_figure_with_real_ones(tmp_path):
    origin = "psum, JAX 0.12, simulated CPU devices"
    tables, _ = numbers(
        _collectives.KIND, made.collectives(tmp_path / "a", origin=origin), made.collectives(tmp_path / "b")
    )
    assert [column(rows, "origin") for rows in tables] == [["nccl.log (A100)"], ["simulated CPU devices"]]
    assert list(map(_collectives.KIND.suffix, tables)) == ["", "_simulated"]


@pytest.mark.parametrize(
    ("meshes", "expected"),
    [
        ([(64, 1), (8, 1), (1, 8), (4, 8)], {"data=*, model=1": [8, 64], "data=*, model=8": [8, 32]}),
        ([(4, 2), (8, 4), (16, 8)], {"data × model": [8, 32, 128]}),
        ([(4, 2)], {"data=4, model=2": [8]}),
    ],
)
def test_plans_form_a_line_along_the_axis_that_grows(tmp_path, meshes, expected):
    paths = [made.plan(tmp_path / f"{data}x{model}", data=data, model=model) for data, model in meshes]
    (rows,), _ = numbers(_planned_mfu.KIND, *paths)
    assert {
        name: [r.devices for r in rows if r.series == name] for name in column(rows, "series")
    } == expected
    assert rows[0][3:7] == (8, 0.598, 0.7, False)


def test_a_plan_with_an_unknown_bound_is_left_out(tmp_path):
    results = {"memory": {"fits": True}, "mfu": {"low": None, "high": 0.7}}
    paths = made.plan(tmp_path / "a", data=8), made.workdir(tmp_path / "b", "plan", results, {})
    (rows,), omissions = numbers(_planned_mfu.KIND, *paths)
    assert column(rows, "devices") == [8]
    assert "not known" in str(omissions)


def spans_of(rows):
    return [row[-4:] for row in rows]


def test_requests_part_first_in_their_bits_and_then_in_their_tokens(tmp_path):
    changes = {("a", 5): [0.5, 1], ("b", 6): [0.5, 1], ("b", 8): [2, 1]}
    paths = made.generate(tmp_path / "a"), made.generate(tmp_path / "b", requests="cba", changes=changes)
    (rows,), _ = numbers(_divergence.REQUESTS, *paths)
    assert sorted(spans_of(rows)) == [
        *[("a", 4, 4, "same"), ("a", 5, 5, "bits_differ"), ("a", 6, 9, "same")],
        *[("b", 4, 5, "same"), ("b", 6, 6, "bits_differ"), ("b", 7, 7, "same"), ("b", 8, 9, "tokens_differ")],
        ("c", 4, 9, "same"),
    ]
    found = [(one.first_position, one.first_argmax_position) for one in determinism.diff(*paths).requests]
    assert sorted(found, key=str) == [(5, None), (6, 8), (None, None)]
    assert _divergence._verdict(rows) == "Bits differ in 2 of 3 requests, tokens in 1"


def test_sampled_tokens_part_where_the_tokens_do_and_not_the_argmax(tmp_path):
    first = made.generate(tmp_path / "a", requests="a", tokens={})
    second = made.generate(tmp_path / "b", requests="a", changes={("a", 4): [2, 1]}, tokens={("a", 7): 0})
    (rows,), _ = numbers(_divergence.REQUESTS, first, second)
    assert spans_of(rows) == [("a", 4, 4, "bits_differ"), ("a", 5, 6, "same"), ("a", 7, 9, "tokens_differ")]


@pytest.mark.parametrize(
    ("tokens", "changes", "state", "verdict"),
    [
        (None, {}, "same", "Identical in every logged bit"),
        ({}, {}, "not_compared", "The same logits; tokens not compared"),
        (None, {("a", 9): [2, 1]}, "tokens_unknown", "Bits differ in 1 of 1 request, tokens not compared"),
    ],
)
def test_tokens_under_two_secrets_are_not_compared(tmp_path, monkeypatch, tokens, changes, state, verdict):
    first = made.generate(tmp_path / "a", requests="a", tokens=tokens)
    monkeypatch.setenv("JAXFRONT_LOG_SECRET", "another" * 5)
    second = made.generate(tmp_path / "b", requests="a", tokens=tokens, changes=changes)
    (rows,), _ = numbers(_divergence.REQUESTS, first, second)
    assert (rows[-1].state, _divergence._verdict(rows)) == (state, verdict)


def test_a_sampled_token_is_held_against_a_greedy_one(tmp_path):
    sampled = made.generate(tmp_path / "a", requests="a", tokens={("a", 7): 0})
    (rows,), _ = numbers(_divergence.REQUESTS, sampled, made.generate(tmp_path / "b", requests="a"))
    assert spans_of(rows) == [("a", 4, 6, "one_run"), ("a", 7, 9, "tokens_differ")]


def test_runs_are_paired_across_the_flags_that_should_not_matter(tmp_path):
    paths = [
        made.generate(tmp_path / f"{size}{invariant}", requests="a", batch_size=size, invariant=invariant)
        for size in (1, 8)
        for invariant in (False, True)
    ]
    (rows,), _ = numbers(_divergence.REQUESTS, *paths)
    assert [row[1:4] for row in rows] == [
        ("batch_size=1", "batch_size=8", c) for c in ("noinvariant", "invariant")
    ]
    (rows,), _ = numbers(_divergence.REQUESTS, *paths[:2])
    assert [row[1:4] for row in rows] == [("noinvariant", "invariant", "")]


def test_repeats_of_a_run_keep_their_own_panels(tmp_path):
    sizes = {"a": 1, "b": 8, "c": 8}
    paths = [made.generate(tmp_path / name, requests="a", batch_size=size) for name, size in sizes.items()]
    (rows,), _ = numbers(_divergence.REQUESTS, *paths)
    assert column(rows, "second_run") == ["batch_size=8 (b)", "batch_size=8 (c)"]


def test_a_sweep_compares_only_the_runs_that_should_agree(tmp_path):
    paths = [made.train(tmp_path / str(n), logged=1, dim=dim) for n, dim in enumerate([8, 16, 32, 32])]
    (rows,), (reason,) = numbers(_divergence.STEPS, *paths)
    assert {row[1:3] for row in rows} == {("2", "3")}
    assert "2 runs of train with no partner of the same --dim" in reason
    (rows,), _ = numbers(_divergence.STEPS, *paths[:2])
    assert {row[1:3] for row in rows} == {("dim=8", "dim=16")}


@pytest.mark.parametrize(
    ("keywords", "verdict"),
    [
        ({}, "Identical in every logged bit"),
        ({"parts_at": 5}, "First difference: loss, at step 5"),
        ({"logged": 4}, "The same in all that both hold"),
        ({"results": None}, "The same in all that both hold"),
    ],
)
def test_only_whole_and_equal_runs_are_called_identical(tmp_path, keywords, verdict):
    (rows,), _ = numbers(
        _divergence.STEPS, made.train(tmp_path / "a"), made.train(tmp_path / "b", **keywords)
    )
    assert _divergence._verdict(rows) == verdict


@pytest.mark.parametrize("damage", [lambda text: text.replace('"sum":3', '"sum":4'), lambda text: text[:-20]])
def test_a_damaged_fingerprint_log_is_not_compared(tmp_path, damage):
    paths = made.train(tmp_path / "a"), made.train(tmp_path / "b")
    log = paths[1] / "fingerprints.jsonl"
    log.write_text(damage(log.read_text()))
    tables, (reason,) = numbers(_divergence.STEPS, *paths)
    assert (tables, f"the log of {paths[1]}" in reason) == ([], True)


def test_the_manual_lists_each_csvs_columns():
    manual = (Path(__file__).parents[2] / "docs" / "figures.md").read_text(encoding="utf-8")
    for kind in KINDS:
        columns = ", ".join(f"`{name}`" for name in sys.modules[kind.draw.__module__].Row._fields)
        assert f"| {columns} |" in manual, kind.name
