"""Logs of a serving loop: batch lines, input digests, and what the diff makes of them."""

import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxfront._core._errors import InputError
from jaxfront.determinism import Recorder, diff, digest
from jaxfront.determinism._hash._digest import seal_rows

PROMPTS = {"a": [50101, 50102, 50103, 50104, 50105], 7: [60201, 60202, 60203]}
PINNED = Path(__file__).parents[1] / "format_1_requests.jsonl"


def lines(path, kind=None):
    return [line for line in map(json.loads, path.read_text().splitlines()) if line.get("kind") == kind]


def serve(path, prompts=PROMPTS, *, chunk=8, change=lambda request, position, row: row, inputs=True):
    """Prefills in chunks, then decodes 4 tokens greedily. Logits depend on all of a request's tokens."""
    fed, text = dict.fromkeys(prompts, 0), {request: list(prompt) for request, prompt in prompts.items()}
    with Recorder(path) as log:
        for step in range(12):
            tokens, positions = np.zeros((len(fed), chunk), int), np.full((len(fed), chunk), -1)
            logits, places, stages = np.zeros((len(fed), 9), np.float32), [-1] * len(fed), []
            requests = [r if len(text[r]) < len(prompts[r]) + 4 else None for r in prompts]
            for slot, r in enumerate(requests):
                stages.append(None if r is None else "prefill" if fed[r] < len(prompts[r]) else "decode")
                if r is None:
                    continue
                new = text[r][fed[r] : fed[r] + chunk]
                tokens[slot, : len(new)], positions[slot, : len(new)] = new, fed[r] + np.arange(len(new))
                fed[r] += len(new)
                if fed[r] == len(text[r]):
                    places[slot] = fed[r] - 1
                    logits[slot] = change(r, places[slot], np.random.default_rng(text[r]).normal(size=9))
                    text[r].append(int(logits[slot].argmax()))
            if inputs:
                log.record_batch(step, tokens, requests=requests, positions=positions, stage=stages)
            log.record(step, {"logits": logits}, requests=requests, positions=places, stage=stages)
    return path


def test_a_mixed_batch_has_its_counts_ranges_and_a_stage_for_each_request(tmp_path):
    path = serve(tmp_path / "log", chunk=2)
    batches = lines(path, "batch")
    assert [(b["prefill"], b["decode"]) for b in batches[:6]] == [
        (2, 0),
        (2, 0),
        (1, 1),
        (0, 2),
        (0, 2),
        (0, 1),
    ]
    ranges = [(i["request"], i["stage"], i["start"], i["stop"]) for i in batches[2]["inputs"]]
    assert ranges == [("a", "prefill", 4, 5), (7, "decode", 3, 4)]
    assert [(r["request"], r["stage"]) for r in lines(path) if r["step"] == 2] == [r[:2] for r in ranges]
    assert not any("tokens" in i for batch in batches for i in batch["inputs"])


@pytest.mark.parametrize("place", [np.array, jnp.array])
def test_a_range_s_digest_is_the_unsealed_digest_of_its_tokens_which_are_clear_on_request(tmp_path, place):
    tokens, positions = place([[0, 5, 6, 7], [1, 2, 3, 4]]), place([[-1, 0, 1, 2], [3, 4, -1, 9]])
    with Recorder(tmp_path / "log", clear_tokens=True) as log:
        log.record_batch(0, tokens, requests=place([1, 2]), positions=positions, stage="prefill")
        tokens.delete() if isinstance(tokens, jax.Array) else tokens.fill(0)
    (batch,) = lines(tmp_path / "log", "batch")
    assert [(i["start"], i["tokens"]) for i in batch["inputs"]] == [(0, [5, 6, 7]), (3, [1, 2]), (9, [4])]
    assert batch["prefill"] == 2
    sums = np.frombuffer(bytes.fromhex(batch["inputs"][0]["digest"]), ">u4")
    assert list(seal_rows(sums, "int32", (3,))) == digest(np.array([5, 6, 7], np.int32)).tolist()


@pytest.mark.parametrize("chunk", [1, 2, 3])
def test_runs_with_other_chunks_and_order_are_identical(tmp_path, chunk):
    result = diff(serve(tmp_path / "a"), serve(tmp_path / "b", dict(reversed(PROMPTS.items())), chunk=chunk))
    assert (result.identical, result.records) == (True, 8)
    found = {r.request: (r.identical, r.records, r.last_position, r.inputs_differ) for r in result.requests}
    assert found == {"a": (True, 4, 7, False), 7: (True, 4, 5, False)}


def test_a_log_without_batch_lines_equals_one_with_them(tmp_path):
    result = diff(serve(tmp_path / "a", inputs=False), serve(tmp_path / "b", chunk=2))
    assert result.identical
    assert [request.inputs_differ for request in result.requests] == [None, None]


def test_rounding_that_later_changes_a_token_is_told_from_its_effects(tmp_path):
    def drift(request, position, row):
        return row if request == 7 or position < 5 else row * (1 + 1e-6) if position == 5 else -row

    result = diff(serve(tmp_path / "a"), serve(tmp_path / "b", chunk=2, change=drift))
    first = result.first
    assert (first.request, first.position, first.size, first.inputs_differ) == ("a", 5, "rounding", False)
    assert first.relative == pytest.approx(1e-6, rel=0.3)
    assert "the inputs were the same" in first.reason
    found = {r.request: (r.identical, r.first_position, r.first_argmax_position) for r in result.requests}
    assert found == {"a": (False, 5, 6), 7: (True, None, None)}


@pytest.mark.parametrize(
    ("chunks", "words"), [((2, 3), "0 to 4"), ((2, 1), "2 to 3"), ((1, 1), "position 2")]
)
def test_a_changed_prompt_is_found_as_closely_as_the_chunks_allow(tmp_path, chunks, words):
    other = {**PROMPTS, "a": [50101, 50102, 1, 50104, 50105]}
    first = diff(serve(tmp_path / "a", chunk=chunks[0]), serve(tmp_path / "b", other, chunk=chunks[1])).first
    assert (first.request, first.position, first.inputs_differ) == ("a", 4, True)
    assert first.reason.endswith(words)


def feed(path, *ranges):
    with Recorder(path) as log:
        for start, tokens in ranges:
            positions = [range(start, start + len(tokens))]
            log.record_batch(0, [tokens], requests=["r"], positions=positions, stage="prefill")
        log.record(0, 1.0)
    return path


@pytest.mark.parametrize(
    ("ranges", "words"),
    [
        ([(2, [3, 4])], None),  # A cached prefix.
        ([(0, [1, 2, 3]), (0, [1, 2, 3, 4])], None),  # Fed again after a preemption.
        ([(0, [1, 2]), (2, [4, 3])], "differ within positions 2 to 3"),
        ([(0, [1, 2])], "end before position 4 in the first log and 2"),
    ],
)
def test_tokens_are_compared_even_where_the_records_agree(tmp_path, ranges, words):
    result = diff(feed(tmp_path / "a", (0, [1, 2]), (2, [3, 4])), feed(tmp_path / "b", *ranges))
    assert result.identical == result.requests[0].identical == (words is None)
    assert words is None or words in result.first.reason


@pytest.mark.parametrize(("again", "differ"), [([(0, [5]), (1, [6])], False), ([(0, [5, 7])], True)])
def test_positions_that_are_fed_again_are_compared_again(tmp_path, again, differ):
    first = (0, [1, 2])
    result = diff(feed(tmp_path / "a", first, (0, [5, 6])), feed(tmp_path / "b", first, *again))
    assert (result.identical, result.requests[0].inputs_differ) == (not differ, differ)


def test_tokens_that_cannot_be_compared_are_not_called_the_same(tmp_path):
    whole = feed(tmp_path / "a", (0, [1, 2, 3]), (3, [4]))
    cached = feed(tmp_path / "b", (2, [9]), (3, [4]))
    assert diff(whole, cached).requests[0].inputs_differ is None


def test_only_the_logits_argmax_counts_as_a_changed_token(tmp_path):
    row = np.array([[1.0, 2.0]])
    for name, hidden, last in ("a", row, row), ("b", -row, -row):
        with Recorder(tmp_path / name) as log:
            log.record(0, {"hidden": hidden, "logits": row}, requests=[0], positions=[0])
            log.record(1, {"hidden": hidden, "logits": last}, requests=[0], positions=[1])
    (request,) = diff(tmp_path / "a", tmp_path / "b").requests
    assert (request.first_position, request.first_argmax_position) == (0, 1)


@pytest.mark.parametrize("spoil", [(b'"start":0', b'"start":-1'), (b'"request":"a"', b'"request":[]')])
def test_a_damaged_batch_line_is_reported(tmp_path, spoil):
    path = serve(tmp_path / "a")
    path.write_bytes(path.read_bytes().replace(*spoil, 1))
    assert "line 2 cannot be read" in diff(path, path).first.reason


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tokens": [1.5, 2]}, "give integers"),
        ({"tokens": [[1], [2, 3]]}, "different lengths"),
        ({"tokens": [[1], [2]]}, "each token its position"),
        ({"positions": None}, "needs requests= and positions="),
        ({"stage": "forward"}, "'prefill' or 'decode'"),
        ({"stage": ["decode"]}, "one for each"),
    ],
)
def test_a_bad_batch_is_refused_at_once(tmp_path, change, message):
    call = {"tokens": [1, 2], "requests": ["a", "b"], "positions": [0, 0], "stage": "decode"}
    with Recorder(tmp_path / "log") as log, pytest.raises(InputError, match=message):
        log.record_batch(0, **call | change)
    assert not lines(tmp_path / "log", "batch")


def write_pinned_run(path):
    slots = {"requests": ["a", None, 7], "stage": ["prefill", None, "decode"]}
    with Recorder(path, clear_tokens=True) as log:
        log.record_batch(0, [[5, 6], [0, 0], [9, 0]], positions=[[0, 1], [0, 1], [4, -1]], **slots)
        logits = np.arange(9, dtype=np.float32).reshape(3, 3)
        log.record(0, {"logits": logits}, positions=[1, 1, 4], md5=True, **slots)
    return path


def test_batch_and_md5_lines_of_format_1_are_read_and_a_clear_log_adds_only_the_tokens(tmp_path):
    path = write_pinned_run(tmp_path / "log")
    assert (diff(PINNED, path).identical, diff(PINNED, path).uncompared) == (True, ())
    written = re.sub(r',"tokens":\[.*?\]', "", path.read_text())
    assert written.splitlines()[1:-1] == PINNED.read_text().splitlines()[1:-1]
