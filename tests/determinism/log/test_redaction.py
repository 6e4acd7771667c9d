"""A default log keeps its text to itself, and still compares."""

import collections
import dataclasses
import json
import re
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from jaxfront._core._errors import InputError
from jaxfront.determinism import Recorder, diff, digest, hex_digest
from jaxfront.determinism._log._secret import VARIABLE, recording_key

PINNED = Path(__file__).parents[1] / "format_1_requests.jsonl"
TEXT = [1203, 1777, 1203, 1203, 1415]
OTHER = [1203, 1777, 1999, 1203, 1415]
ALICE, BOB = "a" * 32, "b" * 32


@pytest.fixture
def decode(tmp_path, monkeypatch):
    """Logs a request that is fed `fed` and picks `text`. With `secret=None` the log is clear."""

    def decode(name, text=TEXT, *, fed=TEXT, sampled=TEXT, secret=ALICE, scale=1, resume_at=None):
        monkeypatch.setenv(VARIABLE, secret or ALICE)
        with Recorder(tmp_path / name, clear_tokens=secret is None, resume_at=resume_at) as log:
            for step in range(resume_at or 0, len(text)):
                logits = np.random.default_rng(step).random((1, 2000), np.float32)
                logits[0, text[step]] = 2
                embedding = scale * np.random.default_rng(fed[step]).random((1, 8), np.float32)
                whose = {"requests": ["r"], "positions": [step], "stage": "decode"}
                log.record_batch(step, [fed[step]], **whose)
                tensors = {"embed": embedding, "logits": logits, "token": np.int32([sampled[step]])}
                log.record(step, tensors, md5=True, **whose)
        return tmp_path / name

    return decode


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()[1:-1]]


def spelt(text):
    return {int(number) for number in re.findall(r"\b\d{4}\b", text)} & {*TEXT, *OTHER}


def test_no_field_is_a_token_or_its_digest(decode):
    text, clear = (decode(name, secret=secret).read_text() for name, secret in (("a", ALICE), ("b", None)))
    assert (spelt(text), spelt(clear)) == (set(), set(TEXT))
    assert ALICE not in text
    shared = set.intersection(*(set(re.findall(r'"([0-9a-f]{16,32})"', each)) for each in (text, clear)))
    logits = [line for line in map(json.loads, clear.splitlines()) if line.get("tensor") == "logits"]
    assert shared == {line[name] for line in logits for name in ("digest", "md5") if name in line}
    assert hex_digest(digest(np.int32(TEXT[0]))) in clear


@pytest.mark.parametrize(
    "call",
    [
        lambda n: (n, {"requests": ["r"], "positions": [n]}),
        lambda n: (0, {"requests": [n], "positions": [0]}),
        lambda n: (n, {"requests": ["r"]}),
        lambda n: (n, {}),
        lambda n: (0, {}),
    ],
    ids=["positions", "requests", "no positions", "steps", "one step"],
)
def test_equal_tokens_in_other_places_look_unrelated(tmp_path, call):
    tensors = {"embed": np.float32([[0.5, 2]]), "mask": np.array([[True, False]]), "token": np.int32([7])}
    with Recorder(tmp_path / "log") as log:
        for step, whose in map(call, range(3)):
            log.record(step, tensors, **whose)
            if "positions" in whose:
                log.record_batch(step, [7], stage="decode", **whose)
    text = (tmp_path / "log").read_text().partition("\n")[2]
    counts = collections.Counter(re.findall(r'"(?:digest|figures|argmax|sum|max)":([^,]+)', text))
    assert len(counts) >= 27
    assert set(counts.values()) == {1}


@pytest.mark.parametrize("whose", [{}, {"requests": ["r"], "positions": [0]}], ids=["whole", "request"])
@pytest.mark.parametrize("name", ["probs", "chosen"])
def test_a_one_hot_row_is_not_found_by_trying_every_token(tmp_path, monkeypatch, name, whose):
    def record(path, secret, row):
        monkeypatch.setenv(VARIABLE, secret or ALICE)
        with Recorder(tmp_path / path, clear_tokens=secret is None) as log:
            log.record(0, {name: np.float32([row])}, **whose)
        return tmp_path / path

    guess, ours = record("guess", BOB, [0, 1, 0]), record("ours", ALICE, [0, 1, 0])
    assert lines(guess)[0]["digest"] != lines(ours)[0]["digest"]
    assert diff(ours, record("clear", None, [0, 1, 0])).identical
    assert diff(ours, record("other", ALICE, [1, 0, 0])).first.size == "argmax"
    assert diff(record("spread", ALICE, [0, 0.5, 0.5]), ours).first.max == (0.5, 1)


@pytest.mark.parametrize("first", [ALICE, None], ids=["keyed", "clear"])
def test_runs_of_one_user_show_where_the_tokens_part_and_not_which(decode, first):
    a = decode("a", secret=first)
    assert dataclasses.astuple(diff(a, decode("same")))[::6] == (True, ())
    greedy, sampled, fed = decode("b", OTHER), decode("c", sampled=OTHER), decode("d", fed=OTHER)
    assert diff(a, greedy).requests[0].first_argmax_position == 2
    assert (diff(greedy, a).first.size, diff(greedy, a).first.inputs_differ) == ("argmax", False)
    assert (diff(a, sampled).first.tensor, diff(a, sampled).first.position) == ("token", 2)
    assert diff(a, fed).first.reason.endswith("the inputs already differed at position 2")
    assert diff(a, decode("e", scale=1 + 1e-6)).first.size == "rounding"
    for b in greedy, sampled, fed:
        assert not spelt(json.dumps(dataclasses.asdict(diff(a, b))))


def test_whoever_is_sent_two_logs_of_one_user_sees_where_the_tokens_part(decode, monkeypatch):
    a, b, c = decode("a"), decode("b", OTHER), decode("c", fed=OTHER)
    monkeypatch.setenv(VARIABLE, BOB)
    assert (diff(a, b).requests[0].first_argmax_position, diff(a, b).uncompared) == (2, ())
    assert (diff(a, c).first.position, diff(a, c).first.inputs_differ) == (2, True)


@pytest.mark.parametrize("first", [ALICE, None], ids=["keyed", "clear"])
def test_logs_under_two_secrets_compare_in_all_but_their_tokens(decode, monkeypatch, first):
    a = decode("a", secret=first)
    same, other = decode("b", secret=BOB, sampled=OTHER), decode("c", OTHER, secret=BOB)
    layer = decode("d", secret=BOB, scale=2)
    monkeypatch.setenv(VARIABLE, ALICE)
    result = diff(a, same)
    assert (result.identical, result.records, result.uncompared) == (True, 10, ("token", "input tokens"))
    assert (result.requests[0].fully_compared, result.requests[0].inputs_differ) == (False, None)
    result = diff(other, a)
    assert (result.first.tensor, result.first.position, result.first.inputs_differ) == ("logits", 2, None)
    assert "argmax" in result.uncompared
    assert "the argmax is unknown" in result.first.reason
    assert (diff(a, layer).first.tensor, diff(a, layer).first.position) == ("embed", 0)


def test_logs_with_nothing_to_compare_are_refused_with_a_remedy_that_works(tmp_path, monkeypatch):
    for name, secret in {"a": ALICE, "b": BOB, "c": ALICE}.items():
        monkeypatch.setenv(VARIABLE, secret)
        with Recorder(tmp_path / name) as log:
            log.record(0, {"inputs": np.arange(3)})
    with pytest.raises(InputError, match=f"the same {VARIABLE}"):
        diff(tmp_path / "a", tmp_path / "b")
    assert diff(tmp_path / "a", tmp_path / "c").identical


def test_inputs_under_two_secrets_are_not_called_the_same(tmp_path, monkeypatch):
    for name, secret in {"a": ALICE, "b": BOB}.items():
        monkeypatch.setenv(VARIABLE, secret)
        with Recorder(tmp_path / name) as log:
            log.record(0, {"inputs": {"ids": ord(name), "pixels": 0.5}, "loss": ord(name) / 2})
    assert diff(tmp_path / "a", tmp_path / "b").first.inputs_differ is None


def test_a_log_resumes_under_another_secret(decode):
    decode("a")
    result = diff(decode("a", resume_at=3, secret=BOB), decode("b", secret=BOB))
    assert (result.identical, result.records, result.uncompared) == (True, 12, ("token", "input tokens"))


def test_turns_go_on_after_a_resume(tmp_path):
    def run(path, resume_at):
        with Recorder(path, resume_at=resume_at) as log:
            for step in range(resume_at, 4):
                log.record(step, np.int32([7]), requests=["r"])
        return path.read_bytes()

    assert run(tmp_path / "log", 0) == run(tmp_path / "log", 2)


def test_a_log_of_format_1_resumes_with_keyed_lines_and_compares(tmp_path):
    def run(path, resume_at):
        with Recorder(path, resume_at=resume_at) as log:
            if not resume_at:
                logits = np.float32([[0, 1, 2], [6, 7, 8]])
                stages = ["prefill", "decode"]
                log.record(0, {"logits": logits}, requests=["a", 7], positions=[1, 4], stage=stages)
            log.record(1, {"token": np.int32([TEXT[0]])}, requests=["a"], positions=[2])
        return path

    (tmp_path / "old").write_bytes(PINNED.read_bytes())
    result = diff(run(tmp_path / "old", 1), run(tmp_path / "new", 0))
    assert (result.identical, result.records, result.uncompared) == (True, 3, ())
    header, _, body = (tmp_path / "old").read_text().partition("\n")
    assert (json.loads(header)["version"], spelt(body)) == (2, set())


def test_fastdeploy_s_argmax_is_compared_only_with_the_secret(decode, tmp_path, monkeypatch):
    ours, theirs = decode("a"), tmp_path / "theirs"
    batches = [line for line in lines(ours) if line.get("kind") == "md5"]
    figures = [
        {"sum": x["sum"], "argmax": t, "max": x["max"], "batch": 1}
        for x, t in zip(batches, OTHER, strict=True)
    ]
    theirs.write_text("".join(json.dumps(line) + "\n" for line in figures))
    assert (diff(theirs, ours).first.step, diff(theirs, ours).first.argmax) == (2, None)
    monkeypatch.setenv(VARIABLE, BOB)
    assert (diff(theirs, ours).identical, diff(theirs, ours).uncompared) == (True, ("argmax",))


def test_no_changed_byte_of_a_keyed_log_goes_unnoticed_or_crashes_the_diff(decode, tmp_path):
    keyed, clear, spoilt = decode("a", TEXT[:1]), decode("b", TEXT[:1], secret=None), tmp_path / "c"
    data, random = keyed.read_bytes(), np.random.default_rng(0)
    for place in range(data.index(b"\n") + 1, len(data)):
        byte = random.choice([byte for byte in b'"\\\n,-09a/\xff' if byte != data[place]])
        spoilt.write_bytes(data[:place] + bytes([byte]) + data[place + 1 :])
        assert not diff(spoilt, clear).identical, place


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.delenv(VARIABLE)
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def test_many_first_users_agree_on_one_private_secret_which_can_be_shared(home, monkeypatch):
    with ThreadPoolExecutor(8) as pool:
        (key_id,) = set(pool.map(lambda _: recording_key().id, range(8)))
    (secret,) = (path for path in home.rglob("*") if path.is_file())
    assert (secret, stat.S_IMODE(secret.stat().st_mode)) == (home / ".config/jaxfront/log/secret", 0o600)
    monkeypatch.setenv("HOME", str(home / "elsewhere"))
    assert recording_key().id != key_id
    monkeypatch.setenv(VARIABLE, secret.read_text())
    assert recording_key().id == key_id


def test_a_diff_and_a_clear_log_make_no_secret(home, tmp_path):
    with Recorder(tmp_path / "log", clear_tokens=True) as log:
        log.record(0, 1)
    assert diff(tmp_path / "log", tmp_path / "log").identical
    assert not home.exists()


def test_without_a_home_to_write_in_the_log_is_keyed_all_the_same(home, tmp_path):
    home.touch()
    for name in "ab":
        with pytest.warns(UserWarning, match=VARIABLE), Recorder(tmp_path / name) as log:
            log.record(0, TEXT[0])
    assert not spelt(json.dumps(lines(tmp_path / "a")))
    assert diff(tmp_path / "a", tmp_path / "b").identical


def test_a_secret_that_could_be_guessed_is_refused(home, monkeypatch):
    recording_key()
    (home / ".config/jaxfront/log/secret").write_text("\n")
    with pytest.raises(InputError, match="delete it"):
        recording_key()
    (home / ".config/jaxfront/log/secret").unlink()
    assert len(recording_key().id) == 8
    monkeypatch.setenv(VARIABLE, "hunter2")
    with pytest.raises(InputError, match="7 characters"):
        recording_key()
