import pytest

from jaxfront._jobs.replay.figures import _hit_rate
from jaxfront._run.figures._divergence import BY_STEP
from tests.figures import workdirs as made
from tests.figures.checks import AWKWARD, column, drawn, numbers


def test_replays_of_one_trace_and_batch_size_share_a_panel(tmp_path):
    (rows,), _ = numbers(
        _hit_rate.FIGURE,
        made.replay(tmp_path / "a", policies=["lru"]),
        made.replay(tmp_path / "b", policies=["lfu", "lru"]),
        made.replay(tmp_path / "c", policies=["lru"], batch_size=4096),
    )
    assert column(rows, "batch_size") == [1, 4096]
    assert (len(rows), rows[0]) == (9, ("web.csv", 1, "lfu", 128, 0.128, 0.16, 0.9))


def test_two_traces_of_one_name_stay_apart(tmp_path):
    (rows,), _ = numbers(
        _hit_rate.FIGURE, made.replay(tmp_path / "a"), made.replay(tmp_path / "b", sha256="1")
    )
    assert column(rows, "trace") == ["web.csv; a", "web.csv; b"]


@pytest.mark.parametrize(("most", "name"), [(1000, "web.csv, first 1,000 requests"), (1001, "web.csv")])
def test_the_start_of_a_trace_is_not_passed_off_as_all_of_it(tmp_path, most, name):
    (rows,), _ = numbers(_hit_rate.FIGURE, made.replay(tmp_path / "a", max_requests=most))
    assert column(rows, "trace") == [name]


def test_training_gives_hit_rates_only_if_it_sweeps_the_cache(tmp_path):
    small = made.train(tmp_path / "a", cache_rows=128, batch_size=8)
    large = made.train(
        tmp_path / "b", cache_rows=256, batch_size=8, results=made.TRAINED | {"cache_rows": 256}
    )
    assert numbers(_hit_rate.FIGURE, small) == ([], [])
    (rows,), _ = numbers(_hit_rate.FIGURE, large, small)
    assert [row[2:] for row in rows] == [("decay", size, 0.5, None, None) for size in (128, 256)]


@pytest.mark.parametrize("other", [{"data": "moved.csv"}, {"ids": "as_written"}, {"checkpoint_every": 5}])
def test_runs_on_the_same_values_belong_together_however_they_got_them(tmp_path, other):
    usual = {"batch_size": 8, "data": "a.csv", "ids": None, "checkpoint_every": 4}
    paths = [
        made.train(tmp_path / str(size), results=made.TRAINED | {"cache_rows": size}, **flags)
        for size, flags in [(128, usual | other), (256, usual), (384, usual)]
    ]
    (rows,), _ = numbers(_hit_rate.FIGURE, *paths)
    assert [row.cache_rows for row in rows] == [128, 256, 384]
    (rows,), omitted = numbers(BY_STEP, *paths)
    assert (len({row[1:3] for row in rows}), omitted) == (2, [])


def test_hit_rates_of_several_traces(tmp_path):
    _, words = drawn(
        _hit_rate.FIGURE, made.replay(tmp_path / "a"), made.replay(tmp_path / "b", trace=AWKWARD, sha256="1")
    )
    assert "optimum" in words
    assert "_$\\frac{x$ Größe Данные \\u6570\\u636e\\n" in words
