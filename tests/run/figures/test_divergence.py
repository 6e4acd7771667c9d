import pytest

from jaxfront import determinism
from jaxfront._figures import style
from jaxfront._run.figures._divergence import BY_REQUEST, BY_STEP, verdict
from tests.figures import workdirs as made
from tests.figures.checks import AWKWARD, column, drawn, numbers


def spans_of(rows):
    return [row[-4:] for row in rows]


def test_requests_part_first_in_their_bits_and_then_in_their_tokens(tmp_path):
    changes = {("a", 5): [0.5, 1], ("b", 6): [0.5, 1], ("b", 8): [2, 1]}
    paths = made.generate(tmp_path / "a"), made.generate(tmp_path / "b", requests="cba", changes=changes)
    (rows,), _ = numbers(BY_REQUEST, *paths)
    assert sorted(spans_of(rows)) == [
        *[("a", 4, 4, "same"), ("a", 5, 5, "bits_differ"), ("a", 6, 9, "same")],
        *[("b", 4, 5, "same"), ("b", 6, 6, "bits_differ"), ("b", 7, 7, "same"), ("b", 8, 9, "tokens_differ")],
        ("c", 4, 9, "same"),
    ]
    found = [(one.first_position, one.first_argmax_position) for one in determinism.diff(*paths).requests]
    assert sorted(found, key=str) == [(5, None), (6, 8), (None, None)]
    assert verdict(rows, "request") == "Bits differ in 2 of 3 requests, tokens in 1"


def test_sampled_tokens_part_where_the_tokens_do_and_not_the_argmax(tmp_path):
    first = made.generate(tmp_path / "a", requests="a", tokens={})
    second = made.generate(tmp_path / "b", requests="a", changes={("a", 4): [2, 1]}, tokens={("a", 7): 0})
    (rows,), _ = numbers(BY_REQUEST, first, second)
    assert spans_of(rows) == [("a", 4, 4, "bits_differ"), ("a", 5, 6, "same"), ("a", 7, 9, "tokens_differ")]


@pytest.mark.parametrize(
    ("tokens", "changes", "state", "expected"),
    [
        (None, {}, "same", "Identical in every logged bit"),
        ({}, {}, "not_compared", "The same logits; tokens not compared"),
        (None, {("a", 9): [2, 1]}, "tokens_unknown", "Bits differ in 1 of 1 request, tokens not compared"),
    ],
)
def test_tokens_under_two_secrets_are_not_compared(tmp_path, monkeypatch, tokens, changes, state, expected):
    first = made.generate(tmp_path / "a", requests="a", tokens=tokens)
    monkeypatch.setenv("JAXFRONT_LOG_SECRET", "another" * 5)
    second = made.generate(tmp_path / "b", requests="a", tokens=tokens, changes=changes)
    (rows,), _ = numbers(BY_REQUEST, first, second)
    assert (rows[-1].state, verdict(rows, "request")) == (state, expected)


def test_a_sampled_token_is_held_against_a_greedy_one(tmp_path):
    sampled = made.generate(tmp_path / "a", requests="a", tokens={("a", 7): 0})
    (rows,), _ = numbers(BY_REQUEST, sampled, made.generate(tmp_path / "b", requests="a"))
    assert spans_of(rows) == [("a", 4, 6, "one_run"), ("a", 7, 9, "tokens_differ")]


def test_runs_are_paired_across_the_flags_that_should_not_matter(tmp_path):
    paths = [
        made.generate(tmp_path / f"{size}{invariant}", requests="a", batch_size=size, invariant=invariant)
        for size in (1, 8)
        for invariant in (False, True)
    ]
    (rows,), _ = numbers(BY_REQUEST, *paths)
    assert [row[1:4] for row in rows] == [
        ("batch_size=1", "batch_size=8", c) for c in ("noinvariant", "invariant")
    ]
    (rows,), _ = numbers(BY_REQUEST, *paths[:2])
    assert [row[1:4] for row in rows] == [("noinvariant", "invariant", "")]


def test_repeats_of_a_run_keep_their_own_panels(tmp_path):
    sizes = {"a": 1, "b": 8, "c": 8}
    paths = [made.generate(tmp_path / name, requests="a", batch_size=size) for name, size in sizes.items()]
    (rows,), _ = numbers(BY_REQUEST, *paths)
    assert column(rows, "second_run") == ["batch_size=8 (b)", "batch_size=8 (c)"]


def test_a_sweep_compares_only_the_runs_that_should_agree(tmp_path):
    paths = [made.train(tmp_path / str(n), logged=1, dim=dim) for n, dim in enumerate([8, 16, 32, 32])]
    (rows,), (reason,) = numbers(BY_STEP, *paths)
    assert {row[1:3] for row in rows} == {("2", "3")}
    assert "2 runs of train with no partner of the same --dim" in reason
    (rows,), _ = numbers(BY_STEP, *paths[:2])
    assert {row[1:3] for row in rows} == {("dim=8", "dim=16")}


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({}, "Identical in every logged bit"),
        ({"parts_at": 5}, "First difference: loss, at step 5"),
        ({"logged": 4}, "The same in all that both hold"),
        ({"results": None}, "The same in all that both hold"),
    ],
)
def test_only_whole_and_equal_runs_are_called_identical(tmp_path, keywords, expected):
    (rows,), _ = numbers(BY_STEP, made.train(tmp_path / "a"), made.train(tmp_path / "b", **keywords))
    assert verdict(rows, "tensor") == expected


@pytest.mark.parametrize("damage", [lambda text: text.replace('"sum":3', '"sum":4'), lambda text: text[:-20]])
def test_a_damaged_fingerprint_log_is_not_compared(tmp_path, damage):
    paths = made.train(tmp_path / "a"), made.train(tmp_path / "b")
    log = paths[1] / "fingerprints.jsonl"
    log.write_text(damage(log.read_text()))
    tables, (reason,) = numbers(BY_STEP, *paths)
    assert (tables, f"the log of {paths[1]}" in reason) == ([], True)


def test_one_differing_record_shows_among_many_requests(tmp_path):
    from matplotlib.colors import to_hex

    requests = [AWKWARD, *range(150)]
    second = made.generate(tmp_path / "b", requests=requests, changes={(77, 6): [0.5, 1]})
    figure, words = drawn(BY_REQUEST, made.generate(tmp_path / "a", requests=requests), second)
    bars = [
        bars for bars in figure.axes[0].collections if to_hex(bars.get_facecolor()[0]) == style.ORANGE.lower()
    ]
    assert [set(path.vertices[:, 0]) for each in bars for path in each.get_paths()] == [{5.5, 6.5}]
    assert "Bits differ in 1 of 151 requests, tokens in none" in words
