import dataclasses
import hashlib
import itertools
import json
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxfront._core._errors import InputError
from jaxfront.determinism import Recorder, diff

PINNED = Path(__file__).parents[1] / "format_1.jsonl"
LOGITS = np.random.default_rng(0).normal(size=(4, 3, 5)).astype(np.float32)


def train(path, logits=LOGITS):
    with Recorder(path) as log:
        for step, batch in enumerate(logits):
            log.record(step, {"loss": batch.sum(dtype=np.float64), "logits": batch})
    return path


def generate(path, logits, batches):
    """Decodes `logits[request][position]`, one batch of requests after another."""
    with Recorder(path) as log:
        calls = [(batch, position) for batch in batches for position in range(len(logits[0]))]
        for step, (batch, position) in enumerate(calls):
            live = [request for request in batch if position < len(logits[request])]
            rows = np.array([logits[request][position] for request in live])
            log.record(step, {"logits": rows}, requests=live, positions=[position] * len(live))
    return path


def write_pinned_run(path):
    logits = np.arange(12, dtype=np.float32).reshape(2, 2, 3)
    with Recorder(path, clear_tokens=True) as log:
        log.record(0, {"logits": logits, "loss": np.float32("nan")})
        log.record(1, {"logits": logits}, requests=["a", 7], positions=[[0, 1], [-1, 0]], stage="prefill")


@pytest.fixture
def a(tmp_path):
    return train(tmp_path / "a")


@pytest.fixture
def b(tmp_path):
    return tmp_path / "b"


def test_a_rerun_is_identical(a, b):
    assert dataclasses.astuple(diff(a, train(b))) == (True, None, 8, {}, "digest", (), ())


def test_unusual_settings_that_change_bits_are_named(a, b, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    with jax.default_prng_impl("rbg"), jax.threefry_partitionable(False):
        train(b)
    assert diff(a, b).environment == {
        "jax_default_prng_impl": (None, "rbg"),
        "jax_threefry_partitionable": (None, False),
        "NVIDIA_TF32_OVERRIDE": (None, "0"),
    }


def test_one_ulp_is_found_at_its_first_step_and_in_logits_before_loss(a, b):
    logits = LOGITS.copy()
    logits[2:, 1, 1] = np.nextafter(logits[2:, 1, 1], np.float32(9))
    result = diff(a, train(b, logits))
    first = json.loads(json.dumps(dataclasses.asdict(result.first)))
    assert (result.identical, result.records) == (False, 8)
    assert (first["step"], first["tensor"], first["request"], first["position"]) == (2, "logits", None, None)


@pytest.mark.parametrize(
    ("logits", "words"),
    [
        (-LOGITS, "a changed argmax, with more than rounding"),
        (LOGITS.astype(np.float16), "float32[3, 5] against float16[3, 5]"),
    ],
)
def test_the_reason_says_how_the_records_differ(a, b, logits, words):
    assert words in diff(a, train(b, logits)).first.reason


def test_runs_that_were_batched_differently_compare(tmp_path):
    alone = generate(tmp_path / "alone", LOGITS, [[0], [1], [2], [3]])
    result = diff(alone, generate(tmp_path / "batched", LOGITS, [[3, 1], [2, 0]]))
    assert (result.identical, result.records) == (True, 12)


def test_a_request_s_divergence_comes_before_the_early_end_that_it_causes(tmp_path):
    stopped = [*LOGITS[:3], [LOGITS[3, 0], -LOGITS[3, 1]]]
    batched = generate(tmp_path / "batched", LOGITS, [[3, 2, 1, 0]])
    alone = generate(tmp_path / "alone", stopped, [[0], [1], [2]])
    assert (diff(alone, batched).first.request, diff(alone, batched).first.position) == (3, 0)
    late = generate(tmp_path / "late", stopped, [[0], [1], [2, 3]])
    for first in diff(late, batched).first, diff(batched, late).first:
        assert (first.tensor, first.request, first.position) == ("logits", 3, 1)


def test_repeats_of_a_name_are_paired_in_order(tmp_path):
    for name, values in {"a": [1, 2], "b": [1, 2], "swapped": [2, 1], "fewer": [1]}.items():
        with Recorder(tmp_path / name) as log:
            for value in values:
                log.record(0, value)
    verdicts = [diff(tmp_path / "a", tmp_path / name).identical for name in ("b", "swapped", "fewer")]
    assert verdicts == [True, False, False]


def test_a_shorter_log_is_not_identical_in_either_order(a, b):
    train(b, LOGITS[:3])
    for result, log in (diff(a, b), "second"), (diff(b, a), "first"):
        assert (result.identical, result.records, result.first.step) == (False, 6, 3)
        assert f"missing from the {log} log, which is shorter" in result.first.reason


def test_a_log_without_records_is_not_even_identical_to_itself(b):
    train(b, [])
    assert "empty" in diff(b, b).first.reason


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:12], "torn in its header"),
        (lambda data: data[: data.rindex(b'{"kind"')], "unfinished"),
        (lambda data: data[:-1], "torn"),
        (lambda data: data[:-150], "torn"),
        (lambda data: data.replace(b'{"step":1', b"\xff", 1), "line 4 cannot be read"),
        (lambda data: data.replace(b'"step":1', b'"step":[]', 1), "line 4 cannot be read"),
        (lambda data: data.replace(b'"step":1', b'"step":1,"request":true', 1), "line 4 cannot be read"),
        (lambda data: data.replace(b'"argmax":0', b'"argmax":1', 1), "checksum"),
        (lambda data: data + data, "after its end record"),
    ],
)
def test_a_flawed_log_is_never_identical(a, b, spoil, words):
    b.write_bytes(spoil(a.read_bytes()))
    for result in diff(a, b), diff(b, a), diff(b, b):
        assert not result.identical
        assert words in result.first.reason


def test_an_edited_digest_is_the_first_difference(a, b):
    lines = [json.loads(line) for line in a.read_text().splitlines()]
    lines[4]["digest"] = "0" * 16
    b.write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert (diff(a, b).first.step, diff(a, b).first.tensor) == (1, "loss")


def test_figures_environments_and_unknown_additions_decide_nothing(a, b):
    header, *records, end = [json.loads(line) for line in a.read_text().splitlines()]
    version = header["environment"]["jax"]
    header["environment"]["jax"] = "0.0"
    lines = [
        header,
        {"kind": "new", "step": 0},
        *({**record, "sum": 0, "max": None, "new": 1} for record in records),
    ]
    body = "".join(json.dumps(line) + "\n" for line in lines)
    b.write_text(body + json.dumps({**end, "sha256": hashlib.sha256(body.encode()).hexdigest()}) + "\n")
    assert dataclasses.astuple(diff(a, b)) == (True, None, 8, {"jax": (version, "0.0")}, "digest", (), ())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot be read"),
        (b"user,item\n", "not a fingerprint log"),
        (b'{"step":0,"loss":1}\n', "not a fingerprint log"),
        (b"\x93NUMPY", "not a fingerprint log"),
        (b'{"format":"jaxfront.determinism","version":3}\n', "version 3"),
    ],
)
def test_what_is_not_a_log_of_ours_is_bad_input(a, b, content, message):
    if content is not None:
        b.write_bytes(content)
    with pytest.raises(InputError, match=message):
        diff(a, b)


def test_a_clear_log_has_the_records_of_format_1(b):
    write_pinned_run(b)
    result = diff(PINNED, b)
    assert (result.identical, result.records) == (True, 5)
    assert b.read_text().splitlines()[1:-1] == PINNED.read_text().splitlines()[1:-1]


@pytest.mark.parametrize(
    ("x", "y", "dtype", "size"),
    [
        ([1, 2, 3], [1, 2, 3.000001], "float32", "rounding"),
        ([1e-9, 2, 3], [2e-9, 2, 3], "float32", "rounding"),
        ([-3, 1e-6, 3], [-3, -1e-6, 3], "float32", "rounding"),  # The sum is near zero.
        ([-9, -8, -1e-7], [-9, -8, -2e-7], "float32", "rounding"),  # The maximum is.
        ([-np.inf, 2, 3], [-np.inf, 2, 3.000001], "float32", "rounding"),
        ([1, 2, 3], [1, 2, 3.02], "bfloat16", "rounding"),
        ([1, 2, 3], [1, 2, 3.02], "float32", "large"),
        ([1, 2, 3], [0, 2, 3], "float32", "large"),
        ([1, 2, 3], [2, 1, 3], "int32", "large"),
        ([1, 3, 3], [1, 3, 3.000001], "float32", "argmax"),
        ([1, 2, 3], [1, np.nan, 3], "float32", "nonfinite"),
        ([np.nan, 2, 3], [1, np.nan, 3], "float32", "nonfinite"),
        ([np.nan, 2, 3], [np.nan, 200, 3], "float32", None),
        ([1, 2, 3], [1, 2], "float32", "layout"),
    ],
)
def test_the_size_of_a_difference(tmp_path, x, y, dtype, size):
    for name, values in {"a": x, "b": y}.items():
        with Recorder(tmp_path / name) as log:
            log.record(0, np.array(values, dtype))
    first = diff(tmp_path / "a", tmp_path / "b").first
    assert (first.size, first.inputs_differ) == (size, None)
    json.dumps(dataclasses.asdict(first), allow_nan=False)


@pytest.mark.parametrize(("step", "differ"), [(1, True), (2, False)])
def test_tensors_named_inputs_say_whether_the_inputs_already_differed(tmp_path, step, differ):
    for name, shift in {"a": 0, "b": 1}.items():
        with Recorder(tmp_path / name) as log:
            for now in range(3):
                log.record(now, {"grads": shift * (now >= 1), "inputs": {"x": shift * (now >= step)}})
    first = diff(tmp_path / "a", tmp_path / "b").first
    assert (first.step, first.tensor, first.inputs_differ) == (1, "grads", differ)


def test_many_repeats_wait_in_order(tmp_path):
    for name, requests in {"a": "xy", "b": "yx"}.items():
        with Recorder(tmp_path / name) as log:
            for request, value in itertools.product(requests, range(70)):
                log.record(0, np.array([value]), requests=[request])
    result = diff(tmp_path / "a", tmp_path / "b")
    assert (result.identical, result.records) == (True, 140)


def test_a_folder_holds_a_file_for_each_process_and_requests_may_move_between_them(tmp_path, monkeypatch):
    for run, shares in {"one": [[0, 1, 2]], "two": [[2], [0, 1]]}.items():
        for process, share in enumerate(shares):
            monkeypatch.setattr(jax, "process_index", lambda process=process: process)
            monkeypatch.setattr(jax, "process_count", shares.__len__)
            with Recorder(f"{tmp_path / run}/") as log:
                log.record(0, LOGITS[0][share], requests=share)
    assert log.path == tmp_path / "two" / "fingerprints.process-1.jsonl"
    assert diff(tmp_path / "one" / "fingerprints.jsonl", tmp_path / "two").identical
    log.path.unlink()
    assert "its run had 2" in diff(tmp_path / "two", tmp_path / "two").first.reason
    with pytest.raises(InputError, match="cannot be read"):
        diff(tmp_path, tmp_path / "one")


def test_every_process_s_log_counts_against_a_run_of_any_number(tmp_path, monkeypatch):
    def run(name, *each):
        (tmp_path / name).mkdir()
        for process, logits in enumerate(each):
            monkeypatch.setattr(jax, "process_index", lambda process=process: process)
            monkeypatch.setattr(jax, "process_count", each.__len__)
            train(tmp_path / name, logits)
        return tmp_path / name

    other = LOGITS.copy()
    other[2, 0, 0] += 1
    one, two, three = run("one", LOGITS), run("two", LOGITS, LOGITS), run("three", LOGITS, LOGITS, other)
    assert diff(one, two).identical
    assert diff(two, one).records == diff(two, two).records == 16
    for pair in itertools.permutations([one, three]), itertools.permutations([two, three]):
        for a, b in pair:
            assert diff(a, b).first.reason.startswith("'logits' of process 2 differs at step 2")

    first, second = (two / f"fingerprints.process-{process}.jsonl" for process in "01")
    assert not diff(first, two).identical
    second.write_bytes(first.read_bytes())
    assert "the file of process 0 as fingerprints.process-1" in diff(one, two).first.reason
    second.rename(two / "fingerprints.process-2.jsonl")
    assert "lacks fingerprints.process-1.jsonl" in diff(two, two).first.reason
    (two / "fingerprints.process-2.jsonl").unlink()
    assert "its run had 2" in diff(one, two).first.reason


def test_any_spelling_of_the_json_compares_and_ids_keep_their_values(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxfront.determinism._log._reader._CHUNK_NBYTES", 300)
    requests = [7, "7", -1, 2**70, "", "end", 'a","position":5', "\\", "é\n\udc80", '{"request":', "]"]
    with Recorder(tmp_path / "a") as log:
        for step, request in enumerate(requests):
            slots = {"requests": [request], "positions": [step], "stage": "decode"}
            log.record_batch(step, [1], **slots)
            log.record(step, {str(request): np.array([-np.inf]), "whole": 1e-9}, **slots)
    *lines, end = map(json.loads, (tmp_path / "a").read_text().splitlines())
    body = "".join(json.dumps(line, sort_keys=True) + "\n" for line in lines)
    end["sha256"] = hashlib.sha256(body.encode()).hexdigest()
    (tmp_path / "b").write_text(body + json.dumps(end) + "\n")
    result = diff(tmp_path / "a", tmp_path / "b")
    assert (result.identical, result.records) == (True, 22)
    found = [(r.request, r.last_position, r.inputs_differ) for r in result.requests]
    assert found == [(request, position, False) for position, request in enumerate(requests)]


def test_no_changed_byte_goes_unnoticed_or_crashes_the_diff(b):
    pinned = PINNED.with_name("format_1_requests.jsonl")
    data, random = pinned.read_bytes(), np.random.default_rng(0)
    for place in range(data.index(b"\n") + 1, len(data)):
        byte = random.choice([byte for byte in b'"\\\n,-09a]\xff' if byte != data[place]])
        b.write_bytes(data[:place] + bytes([byte]) + data[place + 1 :])
        result = diff(b, pinned)
        assert not result.identical, place
        json.dumps(dataclasses.asdict(result), allow_nan=False)
