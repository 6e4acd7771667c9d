import errno
import fcntl
import os
import signal
import subprocess
import sys

import pytest

from jaxfront import determinism
from jaxfront._io.store import _lock
from jaxfront._io.store._lock import sole_writer

KILLED = """
import os, signal, sys, filelock
lease = filelock.SoftFileLease(sys.argv[1])
lease.acquire()
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def flock_fails(monkeypatch):
    def fail_with(number):
        def flock(*_):
            raise OSError(number, os.strerror(number))

        monkeypatch.setattr(fcntl, "flock", flock)

    monkeypatch.setattr(_lock, "_TOUCH_SECONDS", 0.02)
    fail_with(errno.ENOSYS)
    return fail_with


def enter(folder):
    with sole_writer(folder):
        pass
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL, 524])
def test_without_locks_a_folder_still_has_one_writer(tmp_path, flock_fails, number):
    flock_fails(number)
    with sole_writer(tmp_path), pytest.raises(ValueError, match="has another writer"):
        enter(tmp_path)
    assert enter(tmp_path) == [".lock"]


def test_without_locks_a_log_still_has_one_writer(tmp_path, flock_fails):
    path = tmp_path / "log.jsonl"
    with determinism.Recorder(path), pytest.raises(ValueError, match="has another writer"):
        determinism.Recorder(path, resume_at=0)
    with determinism.Recorder(path, resume_at=0):
        pass
    assert not list(tmp_path.glob("*lease*"))


def test_a_killed_writer_s_lease_is_taken_over(tmp_path, flock_fails):
    killed = subprocess.run([sys.executable, "-c", KILLED, tmp_path / ".lease"], check=False)
    assert (killed.returncode, (tmp_path / ".lease").exists()) == (-signal.SIGKILL, True)
    assert enter(tmp_path) == [".lock"]


@pytest.mark.parametrize("is_written", [True, False])
def test_a_lease_that_nobody_touches_runs_out(tmp_path, flock_fails, monkeypatch, is_written):
    """Its process seems alive, as one on another machine does. A kill may also leave the file empty."""
    monkeypatch.setattr(_lock, "_LEASE_SECONDS", 0.5)
    with sole_writer(tmp_path):
        marker = (tmp_path / ".lease").read_bytes()
    (tmp_path / ".lease").write_bytes(marker if is_written else b"")
    assert enter(tmp_path) == [".lock"]


def test_a_writer_learns_that_it_lost_its_lease(tmp_path, flock_fails):
    with pytest.raises(ValueError, match="lost its lease"), sole_writer(tmp_path):
        (tmp_path / ".lease").unlink()


def test_a_real_failure_to_lock_is_raised_with_the_path(tmp_path, flock_fails):
    flock_fails(errno.EIO)
    with pytest.raises(OSError, match=f"Input/output error.*{tmp_path}"):
        enter(tmp_path)
