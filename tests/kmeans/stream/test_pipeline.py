"""Reading, copying and computing overlap, within a budget, and end cleanly."""

import itertools
import json
import signal
import threading
import tracemalloc

import jax
import jax.numpy as jnp
import numba
import numpy as np
import pytest

from jaxfront import kmeans
from jaxfront.kmeans._engines.cpu._engine import CpuEngine
from jaxfront.kmeans._engines.xla._engine import XlaEngine

D, K = 20, 8
ENGINES = {"cpu": CpuEngine, "xla": XlaEngine, "pallas": XlaEngine}  # The last inherits the pipeline's part.
CHUNK_NBYTES = 100 * D * 4


@pytest.fixture
def fit(implementation, blobs):
    """Makes five sweeps, in five chunks each: one to check, and four to label."""
    options = {
        "init": blobs[:K],
        "max_iter": 3,
        "tol": 0,
        "chunk_rows": 100,
        "implementation": implementation,
    }
    return lambda data, **more: kmeans.fit(data, K, **options | more)


def test_the_next_chunks_are_read_and_copied_during_a_step(implementation, fit, blobs, monkeypatch, bits):
    # Source and step are slow in the surest way: each holds on until the other has got far enough. Run one
    # after the other, they would wait for ever.
    expected = bits(fit(blobs))
    counts, changed = {"begun": 0, "read": 0, "copied": 0, "ended": 0}, threading.Condition()
    engine = ENGINES[implementation]
    if implementation == "pallas":
        from jaxfront.kmeans._engines.pallas._engine import PallasEngine as engine  # It has its own searcher.
    put, searcher = engine.put, engine.searcher

    def count(name):
        with changed:
            counts[name] += 1
            changed.notify_all()
            return counts[name]

    def hold(**least):
        with changed:
            assert changed.wait_for(lambda: all(counts[n] >= least[n] for n in least), 30), (least, counts)

    class SlowSource:
        shape, dtype = blobs.shape, blobs.dtype

        def __getitem__(self, rows):
            hold(begun=counts["read"] - 6)  # Two chunks ahead of the steps, which follow the five checks.
            count("read")
            return blobs[rows]

    def counted_put(*arguments):
        count("copied")
        return put(*arguments)

    def slow_searcher(*arguments, **options):
        search = searcher(*arguments, **options)

        def slow_search(*given):
            at = 5 + count("begun")
            hold(read=at + 2, copied=at + 1)
            assert (counts["read"], counts["copied"]) == (at + 2, at + 1), "more is in flight than the budget"
            count("ended")
            return search(*given)

        return slow_search

    monkeypatch.setattr(engine, "put", counted_put)
    monkeypatch.setattr(engine, "searcher", slow_searcher)
    result = fit(SlowSource(), memory_nbytes=3 * CHUNK_NBYTES)
    assert (counts["ended"], bits(result)) == (20, expected)

    stages = {
        stage: [event for event in result.timings.events if event.stage == stage and event.chunk >= 0]
        for stage in ("read", "copy", "compute")
    }
    order = [(sweep, chunk) for sweep in range(5) for chunk in range(5)]
    assert all([(event.sweep, event.chunk) for event in events] == order for events in stages.values())
    for i in range(5, 23):  # Also from the end of one iteration into the next.
        assert stages["copy"][i + 1].start_seconds < stages["compute"][i].stop_seconds
        assert stages["read"][i + 2].start_seconds < stages["compute"][i].stop_seconds
        assert stages["read"][i + 2].stop_seconds > stages["compute"][i].start_seconds


def test_without_overlap_one_stage_runs_at_a_time_to_the_same_bits(fit, blobs, view, bits):
    data = view(blobs)
    result = fit(data, memory_nbytes=3 * CHUNK_NBYTES, overlap=False)
    assert bits(result) == bits(fit(blobs))
    events = [event for event in result.timings.events if event.stage != "wait" and event.chunk >= 0]
    assert [event.stage for event in events] == ["read", "copy", "compute"] * 25
    assert all(a.stop_seconds <= b.start_seconds for a, b in itertools.pairwise(events))
    assert len(data.reads) == 25


@pytest.mark.parametrize(("chunks_of_room", "read_again"), [(3, 5), (4, 4), (5, 0)])
def test_chunks_that_fit_stay_between_iterations(fit, blobs, view, chunks_of_room, read_again, bits):
    data = view(blobs)
    result = fit(data, memory_nbytes=chunks_of_room * CHUNK_NBYTES)
    copies = [event.sweep for event in result.timings.events if event.stage == "copy"]
    assert np.bincount(copies, minlength=5).tolist() == [5] + [read_again] * 4
    assert 0 <= len(data.reads) - len(copies) <= (3 if read_again else 0)  # It was reading ahead at the end.
    assert bits(result) == bits(fit(blobs))


def test_chunk_size_follows_from_the_budget(blobs, view):
    data = view(blobs)
    kmeans.fit(data, K, memory_nbytes=3 * 70 * D * 4 + 5)
    assert max(data.reads) == 70


def test_data_on_the_device_is_not_copied(implementation, fit, blobs, monkeypatch, bits):
    x = np.resize(blobs, (512, D))  # The shape of a copied chunk, so that nothing new compiles.
    expected = bits(fit(x))
    monkeypatch.setattr(ENGINES[implementation], "put", lambda *_: pytest.fail("a chunk was copied"))
    result = fit(jax.device_put(x, jax.devices()[0]), memory_nbytes=3 * CHUNK_NBYTES)
    assert bits(result) == expected
    assert result.timings.read_seconds == result.timings.copy_seconds == result.timings.wait_seconds == 0


def test_a_chunk_staged_in_pinned_memory_ends_on_the_device(blobs):
    engine = XlaEngine(cosine=False)
    engine._stages_in_pinned_memory = True
    chunk = engine.put(blobs, len(blobs))
    assert chunk.array.sharding.memory_kind == "device"
    np.testing.assert_array_equal(engine.fetch(chunk, np.arange(5)), blobs[:5])


def test_narrow_data_on_the_device_is_converted_there(blobs):
    narrow, options = jnp.asarray(blobs, jnp.bfloat16), {"chunk_rows": 333, "implementation": "xla"}
    expected = kmeans.predict(np.asarray(narrow, np.float32), blobs[:K], **options)
    np.testing.assert_array_equal(kmeans.predict(narrow, blobs[:K], **options), expected)


def test_a_file_is_never_held_whole(random, tmp_path):
    x = random.standard_normal((150_000, 64), np.float32)
    np.save(tmp_path / "x.npy", x)
    kmeans.fit(x[:9000], K, max_iter=1)  # Compilation allocates too.
    tracemalloc.start()
    kmeans.fit(tmp_path / "x.npy", K, max_iter=2, memory_nbytes=1 << 20)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < x.nbytes / 3


def test_timings_add_up_their_events_and_make_a_trace(fit, blobs, view):
    timings = fit(view(blobs)).timings
    trace = json.loads(json.dumps(timings.trace()))["traceEvents"]
    tracks = {entry["args"]["name"]: entry["tid"] for entry in trace if entry["ph"] == "M"}
    for stage in ("read", "copy", "compute", "wait"):
        bars = [entry for entry in trace if entry["ph"] == "X" and entry["tid"] == tracks[stage]]
        assert 0 < getattr(timings, f"{stage}_seconds") == pytest.approx(sum(b["dur"] for b in bars) / 1e6)
        assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-3 for a, b in itertools.pairwise(bars))
    assert timings.compute_seconds + timings.wait_seconds < timings.total_seconds


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("culprit", ["source", "callback"])
def test_an_error_leaves_no_thread_behind(fit, error, culprit, blobs, view, monkeypatch):
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 4)
    data, before = (
        view(blobs, fail_at=13 if culprit == "source" else None, error=error),
        threading.enumerate(),
    )

    def callback(step):
        assert len(threading.enumerate()) > len(before)
        if culprit == "callback":
            raise error("the callback failed")

    with pytest.raises(error, match=f"the {culprit} failed"):
        fit(data, memory_nbytes=3 * CHUNK_NBYTES, callback=callback, progress=True)
    assert set(threading.enumerate()) <= set(before)


@pytest.mark.skipif(threading.current_thread() is not threading.main_thread(), reason="needs the main thread")
def test_ctrl_c_during_a_read_leaves_no_thread_behind(fit, blobs, view):
    class Interrupting(view):
        def __getitem__(self, rows):
            if len(self.reads) == 13:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            return super().__getitem__(rows)

    before, handler = threading.enumerate(), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            fit(Interrupting(blobs), memory_nbytes=3 * CHUNK_NBYTES)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert set(threading.enumerate()) <= set(before)


def test_a_failed_read_that_nothing_needs_does_no_harm(fit, blobs, view, bits):
    assert bits(fit(view(blobs, fail_at=25), memory_nbytes=3 * CHUNK_NBYTES)) == bits(fit(blobs))


def test_the_progress_bar_goes_to_standard_error_when_asked_for(blobs, capsys):
    kmeans.fit(blobs, K, init=blobs[:K], max_iter=2)
    assert tuple(capsys.readouterr()) == ("", "")
    kmeans.fit(blobs, K, init=blobs[:K], max_iter=2, progress=True)
    out, err = capsys.readouterr()
    assert (out, "iteration 2/2: 100%" in err) == ("", True)
    kmeans.predict(blobs, blobs[:K], progress=True)
    assert "label: 100%" in capsys.readouterr().err
