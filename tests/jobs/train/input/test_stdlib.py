import sysconfig

import numpy as np
import pytest

from jaxfront._core._errors import InputError
from jaxfront._jobs.train.input._stdlib import stdlib_interactions

SOURCES = {
    "socket.py": """
raise SystemExit("never run")
pattern = "\\d"
class socket:
    def accept(self):
        def nested():
            return fd, fd
        return self._accept()
if pattern:
    async def wait():
        return fd
""",
    "json/__init__.py": "def loads(): return text",
    "json/broken.py": "def (",
    "json/tests/test_it.py": "def test(): return excluded",
    "test/support.py": "def test(): return excluded",
    "tkinter/__init__.py": "def show(): return excluded",
    "site-packages/other.py": "def run(): return excluded",
}


@pytest.fixture
def library(tmp_path, monkeypatch):
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    return tmp_path


def test_a_small_library_gives_exactly_its_pairs_and_no_warning(library, recwarn):
    for name, source in SOURCES.items():
        (library / name).parent.mkdir(parents=True, exist_ok=True)
        (library / name).write_text(source)
    data = stdlib_interactions()
    assert data.user_names.to_pylist() == ["json.loads", "socket.socket.accept", "socket.wait"]
    assert data.item_names.to_pylist() == ["text", "_accept", "fd", "self"]
    assert (data.users.tolist(), data.items.tolist()) == ([0, 1, 1, 1, 2], [0, 1, 2, 3, 2])
    assert ["broken.py" in note for note in data.notes] == [True]
    assert not recwarn.list


def test_a_library_without_sources_is_refused(library):
    (library / "socket.pyc").write_bytes(b"")
    with pytest.raises(InputError, match=r"no \.py sources.*--data"):
        stdlib_interactions()


@pytest.mark.slow
def test_the_real_library_is_large_enough_to_train_on():
    data = stdlib_interactions()
    assert 90_000 < len(data.users) < 180_000
    assert 24_000 < len(data.user_names) + len(data.item_names) < 45_000
    assert (data.users.dtype, data.items.dtype, data.notes) == (np.int32, np.int32, ())
    accept = data.user_names.to_pylist().index("socket.socket.accept")
    assert {"_accept", "addr", "family"} <= set(
        data.item_names.take(data.items[data.users == accept]).to_pylist()
    )
