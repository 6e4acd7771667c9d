import contextlib
import threading

import numba
import pytest

from jaxfront._numba._threads import Team


@pytest.fixture
def team(monkeypatch):
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 3)
    with contextlib.closing(Team()) as team:
        yield team


def test_all_members_work_at_once_and_each_task_runs_once(team):
    together, done = threading.Barrier(3, timeout=60), []

    def work(member, task):
        together.wait()
        done.append((member, task))

    team.run(work, range(9))
    assert sorted(task for _, task in done) == list(range(9))
    assert sorted(member for member, _ in done) == [0, 0, 0, 1, 1, 1, 2, 2, 2]


@pytest.mark.parametrize("failing", [0, 2])
def test_an_error_reaches_the_caller_after_the_others_finish(team, failing):
    together, finished = threading.Barrier(3, timeout=60), []

    def work(member, task):
        together.wait()
        if member == failing:
            raise KeyError(task)
        finished.append(member)

    with pytest.raises(KeyError):
        team.run(work, range(3))
    assert len(finished) == 2
