import errno
import hashlib
import json
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxfront._core._errors import InputError
from jaxfront.determinism import (
    Recorder,
    describe_environment,
    diff,
    digest,
    fingerprint,
    hex_digest,
    summary,
)
from jaxfront.determinism._log._file import LogFile

pytestmark = pytest.mark.usefixtures("unoptimised")

X = np.random.default_rng(0).normal(size=(2, 3, 5)).astype(np.float32)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "log.jsonl"


def read(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]


def records(path):
    return [line for line in read(path) if "kind" not in line]


def run(path, steps=4, resume_at=None):
    with Recorder(path, resume_at=resume_at) as log:
        for step in range(resume_at or 0, steps):
            log.record(step, {"logits": X + step, "loss": step / 3})
    return path.read_bytes()


def test_a_log_is_a_header_records_and_a_checksum(path):
    data = run(path)
    header, *middle, end = read(path)
    assert (header["format"], header["version"], header["process"]) == ("jaxfront.determinism", 2, 0)
    assert header["environment"] == describe_environment()
    assert [(r["step"], r["tensor"]) for r in middle] == [
        (s, t) for s in range(4) for t in ("logits", "loss")
    ]
    body = b"".join(data.splitlines(keepends=True)[:-1])
    assert end == {"kind": "end", "records": 8, "sha256": hashlib.sha256(body).hexdigest()}


def test_the_environment_names_versions_devices_and_flags(monkeypatch):
    jax.devices()
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=false")
    environment = describe_environment()
    assert (environment["jax"], environment["numpy"]) == (jax.__version__, np.__version__)
    assert environment["device_kinds"] == [jax.devices()[0].device_kind]
    assert environment["xla_flags"] == "--xla_cpu_enable_fast_math=false"
    assert all(environment[name][0].isdigit() for name in ("python", "jaxfront", "jaxlib", "flax", "numba"))


@pytest.mark.parametrize("x", [X, X[0, 0], X[0, 0, 0]], ids=["tensor", "row", "scalar"])
def test_an_array_and_its_fingerprint_give_the_same_record(path, x):
    with Recorder(path, clear_tokens=True) as log:
        log.record(0, {"x": [x, jnp.asarray(x), fingerprint(x), jax.device_get(fingerprint(x))]})
    assert [record["tensor"] for record in records(path)] == ["x/0", "x/1", "x/2", "x/3"]
    for record in records(path):
        assert (record["digest"], record["dtype"]) == (hex_digest(digest(x)), "float32")
        assert (record["shape"], record["argmax"]) == (list(x.shape), x.argmax())
        assert np.float32(record["max"]) == x.max()
        assert record["sum"] == pytest.approx(x.sum(dtype=np.float64), abs=1e-5)


@pytest.mark.parametrize("special", [0, 99, np.nan])
def test_a_summary_gives_the_records_of_its_tensors(path, special):
    x = np.round(X[0] * 10)  # Whole numbers have one sum in any order.
    x[[1, 1, 2], [2, 4, 0]] = special
    tree = {"x": x, "loss": x[0, 0], "rows": fingerprint(x)}
    with Recorder(path, clear_tokens=True) as log:
        log.record(0, tree, stage="train")
        log.record(0, jax.jit(summary)(tree), stage="train")
        log.record(0, summary({}))
    assert len(records(path)) == 6
    assert records(path)[:3] == records(path)[3:]


def test_runs_of_summaries_are_written_in_order_among_other_calls(path, monkeypatch):
    monkeypatch.setattr("jaxfront.determinism._log._recorder._BURST_RECORDS", 4)
    calls = [(step, "eval" if step == 5 else None) for step in range(16)]
    with Recorder(path, clear_tokens=True) as log:
        for step, stage in calls:
            log.record(step, step if step == 9 else summary(step), stage=stage)
            if step == 12:
                log.flush()
        with pytest.raises(InputError, match="reached step 15"):
            log.record(14, summary(0))
    with pytest.raises(InputError, match="closed"):
        log.record(16, summary(0))
    assert [(r["step"], r.get("stage"), r["sum"]) for r in records(path)] == [(*c, c[0]) for c in calls]


def test_every_float32_survives_as_a_figure(path):
    values = np.random.default_rng(0).integers(2**32, size=500, dtype=np.uint32).view(np.float32)
    values = np.append(values[np.isfinite(values)], np.float32([-0.0, 3, 1e9, 1.5e12, 0.1]))
    with Recorder(path, clear_tokens=True) as log:
        log.record(0, values, requests=range(len(values)))
    assert np.float32([record["max"] for record in records(path)]).tobytes() == values.tobytes()


def test_nan_infinity_and_empty_tensors_are_valid_json(path):
    with Recorder(path) as log:
        log.record(0, [np.nan, np.inf, np.array([np.inf, -np.inf]), np.zeros((0, 2))])
    figures = [(record["sum"], record["max"]) for record in records(path)]
    assert figures == [("NaN", "NaN"), ("Infinity", "Infinity"), ("NaN", "Infinity"), (0, "-Infinity")]


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
def test_requests_get_a_record_for_each_position_but_padding(path, place):
    tokens = np.arange(6, dtype=np.int32).reshape(2, 3)
    tensors = {"logits": fingerprint(X), "tokens": place(tokens)}
    with Recorder(path, clear_tokens=True) as log:
        log.record(
            0, tensors, requests=place([7, 9]), positions=place([[0, 1, 2], [-1, -1, 4]]), stage="prefill"
        )
    slots = [(7, 0, (0, 0)), (7, 1, (0, 1)), (7, 2, (0, 2)), (9, 4, (1, 2))]
    assert [(r["stage"], r["request"], r["position"], r["digest"], r["argmax"]) for r in records(path)] == [
        ("prefill", request, position, hex_digest(digest(x[index])), x[index].argmax())
        for x in (X, tokens)
        for request, position, index in slots
    ]


def test_idle_slots_are_left_out_and_a_scalar_is_logged_whole(path):
    with Recorder(path) as log:
        log.record(jnp.int32(0), {"logits": fingerprint(X), "loss": 1.0}, requests=[None, "b"])
    logits, loss = records(path)
    assert (logits["request"], logits["shape"], logits["digest"]) == ("b", [3, 5], hex_digest(digest(X[1])))
    assert "request" not in loss


def test_what_was_recorded_may_be_changed_or_donated(path):
    buffer, positions, array, result = X.copy(), np.array([3, 4]), jnp.array(X), fingerprint(jnp.array(X))
    with Recorder(path, clear_tokens=True) as log:
        log.record(0, [buffer, array, result], requests=["a", "b"], positions=positions)
        buffer[:], positions[:] = 0, 0
        jax.jit(lambda tree: jax.tree.map(lambda x: x + 1, tree), donate_argnums=0)((array, result))
        assert array.is_deleted()
        assert result.digest.is_deleted()
    expected = [(3, hex_digest(digest(X[0]))), (4, hex_digest(digest(X[1])))]
    assert [(record["position"], record["digest"]) for record in records(path)] == expected * 3


def test_recording_does_not_wait_for_the_device(path, monkeypatch):
    monkeypatch.setattr("jaxfront.determinism._log._recorder._BURST_RECORDS", 1)
    # A callback could hold the step exactly, but on CPU it makes the call itself wait.
    long_step = jax.jit(lambda x, turns: fingerprint(jax.lax.fori_loop(0, turns, lambda _, y: y @ x, x)))
    x = np.eye(256, dtype=np.float32)

    def outlasts_its_records(turns):
        result = long_step(x, turns)
        for _ in range(3):
            log.record(0, result)
        return not result.digest.is_ready()

    with Recorder(path) as log:
        log.record(0, long_step(x, 0))
        log.flush()
        # A recorder that waited would fail at any length. The longer steps are for a busy machine.
        assert any(map(outlasts_its_records, [100, 1000, 10_000]))
    assert {record["digest"] for record in records(path)} == {hex_digest(digest(x))}
    assert len(records(path)) in (4, 7, 10)


def test_flush_syncs_all_that_was_recorded(path, monkeypatch):
    synced = []
    with Recorder(path) as log:
        monkeypatch.setattr(os, "fsync", lambda _: synced.append(len(records(path))))
        log.record(0, [X, X])
        log.flush()
        assert synced == [2]


def test_an_exception_keeps_the_records_and_leaves_the_log_unfinished(path):
    log = Recorder(path)
    log.record(0, X)
    with pytest.raises(KeyboardInterrupt), log:
        raise KeyboardInterrupt
    assert [line.get("kind") for line in read(path)] == ["header", None]
    with pytest.raises(InputError, match="closed"):
        log.record(1, X)


def test_a_log_that_lost_a_record_never_gets_an_end(path, monkeypatch):
    def full_disk(self, data, records):
        raise OSError(errno.ENOSPC, "No space left on device")

    with Recorder(path) as log:
        log.record(0, X)
        monkeypatch.setattr(LogFile, "append", full_disk)
        with pytest.raises(OSError, match="No space"):
            log.flush()
    assert [line["kind"] for line in read(path)] == ["header"]


def test_a_file_is_never_overwritten_or_shared(path):
    data = run(path)
    with pytest.raises(InputError, match="exists already"):
        Recorder(path)
    with Recorder(path, resume_at=4), pytest.raises(InputError, match="another writer"):
        Recorder(path, resume_at=0)
    assert path.read_bytes() == data
    path.write_text("notes")
    with pytest.raises(InputError, match="not a fingerprint log"):
        Recorder(path, resume_at=0)
    assert path.read_text() == "notes"


def test_a_log_cut_anywhere_resumes_to_the_same_bytes(path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    whole = run(path)
    line_ends = np.cumsum([len(line) for line in whole.splitlines(keepends=True)])
    for cut in sorted({0, 5, *line_ends, *(line_ends - 1), *(line_ends - 40)}):
        finished_steps = max(int((line_ends <= cut).sum()) - 1, 0) // 2
        for step in {0, finished_steps // 2, finished_steps}:
            path.write_bytes(whole[:cut])
            assert run(path, resume_at=step) == whole, (cut, step)


def test_a_finished_log_can_be_extended_and_debris_after_a_power_cut_is_dropped(path, tmp_path):
    whole = run(tmp_path / "new" / "log", resume_at=0)
    short = run(path, steps=2)
    assert run(path, resume_at=2) == whole
    path.write_bytes(short[: short.rindex(b'{"kind"')] + b"\0" * 99 + b"}\n" + whole.splitlines(True)[-2])
    assert run(path, resume_at=2) == whole


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:30], "torn in its header"),
        (lambda data: data.replace(b'{"step":0', b"?", 1), "line 2"),
        (lambda data: data.replace(b'"digest":"', b'"digest":"0', 1), "checksum"),
        (lambda data: data.replace(b'"records":8', b'"records":"8"'), "checksum"),
        (lambda data: data.replace(b'"shape":[2,', b'"shape":[true,', 1), "line 2"),
        (lambda data: data.replace(b'}\n{"step":1', b'},{"step":1', 1), "line 3"),
    ],
)
def test_a_log_whose_kept_part_is_unsound_is_left_alone(path, spoil, message):
    data = spoil(run(path))
    path.write_bytes(data)
    with pytest.raises(InputError, match=message):
        Recorder(path, resume_at=2)
    assert path.read_bytes() == data


def test_a_missing_log_cannot_resume_midway(path):
    with pytest.raises(InputError, match="does not exist"):
        Recorder(path, resume_at=2)
    assert not path.exists()


def test_resuming_in_another_environment_is_noted(path, tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "")
    run(path)
    run(tmp_path / "other")
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=false")
    run(path, resume_at=2)
    result = diff(tmp_path / "other", path)
    assert result.identical
    assert result.environment == {"xla_flags": ("", "--xla_cpu_enable_fast_math=false")}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda log: log.record(0, X), "reached step 1"),
        (lambda log: log.record(1.5, X), "whole number"),
        (lambda log: log.record(1, {"name": "text"}), "no digest"),
        (lambda log: log.record(1, X, stage=3), "stage"),
        (lambda log: log.record(1, X, requests="ab"), "one id for each"),
        (lambda log: log.record(1, X, requests=[0.5, 1]), "one id for each"),
        (lambda log: log.record(1, X, requests=[1, 2, 3]), "does not start with"),
        (lambda log: log.record(1, X, positions=[1, 2]), "without requests"),
        (lambda log: log.record(1, X, requests=[1, 2], positions=[1]), "positions has shape"),
        (lambda log: log.record(1, fingerprint(X[:, 0, 0]), requests=[1, 2]), "spans several"),
        (lambda log: jax.jit(lambda x: log.record(1, x))(X), "inside jit"),
        (lambda log: jax.jit(lambda x: log.record(1, summary(x)))(1.0), "inside jit"),
        (lambda log: log.record(1, summary(X), requests=[1, 2]), "recorded alone"),
        (lambda log: log.record(1, {"nested": summary(X)}), "recorded alone"),
    ],
)
def test_a_bad_call_is_refused_at_once_and_leaves_no_trace(path, call, message):
    with Recorder(path) as log:
        log.record(1, X)
        with pytest.raises(InputError, match=message):
            call(log)
    assert read(path)[-1]["records"] == 1
