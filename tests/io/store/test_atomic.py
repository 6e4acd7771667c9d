import errno
import os
import resource
import stat

import numpy as np
import pytest

from jaxfront._io.store._atomic import atomic_write


@pytest.mark.parametrize("length", [100, 100_000])
def test_an_array_that_does_not_fit_is_named_and_replaces_nothing(tmp_path, length):
    path, limits = tmp_path / "array.npy", resource.getrlimit(resource.RLIMIT_FSIZE)
    path.write_text("before")
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        with pytest.raises(OSError, match="too large") as caught, atomic_write(path) as file:
            np.save(file, np.zeros(length))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(path))
    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == {"array.npy": "before"}


def write_where_folder_syncs_fail(path, number, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", fsync)
    with atomic_write(path) as file:
        file.write(b"text")


@pytest.mark.parametrize("number", [errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, 524])
def test_a_file_system_need_not_sync_folders(tmp_path, monkeypatch, number):
    write_where_folder_syncs_fail(tmp_path / "file", number, monkeypatch)
    assert (tmp_path / "file").read_text() == "text"


@pytest.mark.parametrize("number", [errno.EIO, errno.ENOSPC, errno.EDQUOT])
def test_a_folder_sync_that_fails_is_raised_with_the_folder(tmp_path, monkeypatch, number):
    with pytest.raises(OSError, match=f"{os.strerror(number)}.*{tmp_path}"):
        write_where_folder_syncs_fail(tmp_path / "file", number, monkeypatch)
