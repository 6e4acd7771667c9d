import pytest

from jaxfront._jobs.train.figures import _roofline, _training
from tests.figures import workdirs as made
from tests.figures.checks import AWKWARD, column, drawn, numbers


def test_runs_on_data_that_has_changed_do_not_seem_to_differ_only_in_their_flags(tmp_path):
    paths = [made.train(tmp_path / str(n), logged=1, sha256="ab"[n], seed=n) for n in range(2)]
    (rows,), _ = numbers(_training.FIGURE, *paths)
    assert [row.run for row in rows] == ["seed=0, data a", "seed=1, data b"]


@pytest.mark.parametrize("figure", [_training.FIGURE, _roofline.FIGURE])
def test_a_big_sweep_joins_its_seeds_and_goes_on_in_a_second_figure(tmp_path, figure):
    points = [(dim, 0) for dim in range(13)] + [(0, 1), (0, 2)]
    paths = [made.train(tmp_path / f"{dim}_{seed}", logged=1, dim=dim, seed=seed) for dim, seed in points]
    (first, second), _ = numbers(figure, *paths)
    assert [row[:2] for row in first[:3]] == [(f"dim=0, seed={seed}", "dim=0, 3 seeds") for seed in range(3)]
    assert (len(first), column(second, "series")) == (14, ["dim=12"])


def test_a_killed_run_keeps_its_whole_lines_and_is_marked(tmp_path):
    path = made.train(tmp_path / "a", logged=3, results=None)
    with (path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "lo')
    (rows,), _ = numbers(_training.FIGURE, path)
    assert [row[3:] for row in rows] == [
        (False, 0, 1, None),
        (False, 1, 1 / 2, 100_001),
        (False, 2, 1 / 3, 100_002),
    ]
    assert "finish" in numbers(_roofline.FIGURE, path)[1][0].lower()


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
    (rows,), (reason,) = numbers(_training.FIGURE, bad, good)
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
    tables, (reason,) = numbers(_training.FIGURE, tmp_path / "a")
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
    (rows,), _ = numbers(_training.FIGURE, made.train(tmp_path / "a", logged=1, **keywords))
    assert rows[0].hardware == hardware


def test_the_roofline_is_of_one_device(tmp_path):
    ([row],), _ = numbers(_roofline.FIGURE, made.train(tmp_path / "a", devices=4))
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
    tables, (reason,) = numbers(_roofline.FIGURE, made.train(tmp_path / "a", results=results))
    assert (tables, cause in reason) == ([], True)


def test_a_long_run_is_thinned_and_keeps_its_extremes(tmp_path):
    figure, words = drawn(
        _training.FIGURE, made.train(tmp_path / "a", logged=5000, compiles=(0, 70), results=None)
    )
    steps, losses = figure.axes[0].lines[0].get_data()
    assert (len(steps) < 110, steps[0], steps[-1], losses[0]) == (True, 0, 4999, 1)
    assert "unfinished" in words
    assert "resumed" in words


def test_runs_of_one_step_with_long_names_stay_apart(tmp_path):
    paths = [made.train(tmp_path / n, logged=1, **{"_column": f"{AWKWARD}{n}{AWKWARD}"}) for n in "ab"]
    figure, words = drawn(_training.FIGURE, *paths)
    assert len({text.get_text() for text in figure.legends[0].get_texts()}) == 2
    assert "No step was timed" in words


def test_a_roofline_says_what_is_measured_and_what_is_simulated(tmp_path):
    published = made.TRAINED | {"device": "NVIDIA H200", "peak_flops": 67e12, "mfu": 1e-5}
    published |= {"memory_bytes_per_second": 4.8e12, "peak_source": "published", "memory_source": "published"}
    paths = made.train(tmp_path / "a", devices=4), made.train(tmp_path / "b", results=published, devices=1)
    _, words = drawn(_roofline.FIGURE, *paths)
    for part in ("200 GFLOP/s float32, measured", "4.8 TB/s, published", "4 simulated CPU devices"):
        assert part in words
