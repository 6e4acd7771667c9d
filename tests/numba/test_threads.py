import contextlib
import threading

import numba
import pytest

from jaxfront._numba._threads import ThreadPool


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 3)
    with contextlib.closing(ThreadPool()) as pool:
        yield pool


def test_all_threads_work_at_once_and_each_task_runs_once(pool):
    together, done = threading.Barrier(3, timeout=60), []

    def work(thread, task):
        together.wait()
        done.append((thread, task))

    pool.run(work, range(9))
    assert sorted(task for _, task in done) == list(range(9))
    assert sorted(thread for thread, _ in done) == [0, 0, 0, 1, 1, 1, 2, 2, 2]


@pytest.mark.parametrize("failing", [0, 2])
def test_an_error_reaches_the_caller_after_the_others_finish(pool, failing):
    together, finished = threading.Barrier(3, timeout=60), []

    def work(thread, task):
        together.wait()
        if thread == failing:
            raise KeyError(task)
        finished.append(thread)

    with pytest.raises(KeyError):
        pool.run(work, range(3))
    assert len(finished) == 2
