import errno
import importlib
import os
import shutil
import sys
import warnings

import numba
import pytest

from jaxfront._numba import _kernel_cache

SOURCES = {
    "__init__": "",
    "_constants": "FACTOR = 2",
    "_callee": "from ._constants import FACTOR\nSCALE = FACTOR * 10",
    "_unrelated": "",
    "_caller": """
from jaxfront._numba._jit import kernel
from cached_kernels import _callee
@kernel
def scale(x):
    return x * _callee.SCALE
""",
}


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A package with one kernel. Its own folder for kernels is `beside`, and the user's is in `home`."""
    folder = tmp_path / "cached_kernels"
    folder.mkdir()
    for name, source in SOURCES.items():
        (folder / f"{name}.py").write_text(source)
    (tmp_path / "home").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setattr(_kernel_cache, "_PACKAGE_CACHE", tmp_path / "beside")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield folder


def call(x=1):
    """Imports the kernel as a new process would. Returns its result, and whether it had to be compiled."""
    for name in [name for name in sys.modules if name.startswith("cached_kernels")]:
        del sys.modules[name]
    for memory in (_kernel_cache._hash_of_sources, _kernel_cache._read_module, _kernel_cache._warn_once):
        memory.cache_clear()
    scale = importlib.import_module("cached_kernels._caller").scale
    return scale(x), bool(scale.stats.cache_misses)


def kept(folder):
    return list(folder.glob("jaxfront-kernels-*/*"))


def test_a_kernel_is_compiled_again_only_when_something_that_it_imports_changes(package):
    assert [call(), call(0.5), call(), call(0.5)] == [(20, True), (10.0, True), (20, False), (10.0, False)]
    (package / "_unrelated.py").write_text("FACTOR = 5")
    assert call() == (20, False)
    (package / "_constants.py").write_text("FACTOR = 3")
    assert [call(), call()] == [(30, True), (30, False)]
    assert len(kept(package.parent / "beside")) == 2


def test_a_constant_is_followed_through_the_package_that_exports_it(package):
    (package / "inner").mkdir()
    (package / "inner/__init__.py").write_text("from .._constants import FACTOR")
    (package / "_callee.py").write_text("from .inner import FACTOR\nSCALE = FACTOR * 10")
    assert call() == (20, True)
    (package / "_constants.py").write_text("FACTOR = 3")
    assert call() == (30, True)


def test_a_copy_elsewhere_shares_the_kernels_until_it_differs_and_then_evicts_none(package, monkeypatch):
    assert call() == (20, True)
    copy = shutil.copytree(package, package.parent / "elsewhere" / package.name)
    with monkeypatch.context() as patch:
        patch.syspath_prepend(copy.parent)
        assert call() == (20, False)
        (copy / "_constants.py").write_text("FACTOR = 3")
        assert [call(), call()] == [(30, True), (30, False)]
    assert call() == (20, False)


def test_a_cut_file_and_another_numbas_are_replaced(package, monkeypatch):
    call()
    (file,) = kept(package.parent / "beside")
    file.write_bytes(file.read_bytes()[:-100])
    assert [call(), call()] == [(20, True), (20, False)]
    monkeypatch.setattr(numba, "__version__", "99.0")
    assert call() == (20, True)


def test_nothing_is_loaded_from_a_folder_that_others_can_write(package, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(package.parent / "chosen"))
    call()
    (file,) = kept(package.parent / "chosen")
    file.parent.chmod(0o770)
    with pytest.warns(UserWarning, match="Other users have access"):
        assert call() == (20, True)
    file.parent.chmod(0o700)
    assert call() == (20, False)
    someone_else = os.geteuid() + 1
    file.parent.rename(file.parent.with_name(f"jaxfront-kernels-{someone_else}"))
    monkeypatch.setattr(os, "geteuid", lambda: someone_else)
    with pytest.warns(UserWarning, match="Other users have access"):
        assert call() == (20, True)


def test_it_falls_back_to_the_users_cache_and_then_to_none(package, monkeypatch):
    (package.parent / "beside").touch()  # No folder can be made there, not even by root.
    assert [call(), call()] == [(20, True), (20, False)]
    assert len(kept(package.parent / "home/.cache")) == 1
    monkeypatch.setenv("HOME", str(package.parent / "absent"))
    with pytest.warns(UserWarning, match="beside.* Set NUMBA_CACHE_DIR"):
        assert call() == (20, True)
    assert not (package.parent / "absent").exists()


def test_a_full_disk_stops_nothing_and_leaves_nothing(package, monkeypatch):
    def replace(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "replace", replace)
    with pytest.warns(UserWarning, match="No space left"):
        assert call() == (20, True)
    assert kept(package.parent / "beside") == []
