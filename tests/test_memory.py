import pytest

from jaxfront import _memory
from jaxfront._errors import InputError


@pytest.mark.parametrize(
    ("membership", "files", "limits"),
    [
        ("0::/job/step", {"job/step/memory.max": "max\n", "job/memory.max": "4096\n"}, [4096]),
        ("0::/", {"memory.max": "512\n"}, [512]),
        ("2:cpu:/a\n1:memory:/docker/a", {"memory/memory.limit_in_bytes": "64\n", "a/memory.max": "1"}, [64]),
        ("0::/free", {}, []),
    ],
)
def test_a_containers_limit_is_found(tmp_path, membership, files, limits):
    files = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(_memory.cgroup_limits(tmp_path)) == limits


def test_the_least_limit_decides(monkeypatch):
    monkeypatch.setattr(_memory, "cgroup_limits", lambda root: [1 << 60, 1 << 30])
    monkeypatch.setattr(_memory, "memory_nbytes", _memory.memory_nbytes.__wrapped__)
    _memory.require_memory(1 << 30, "It", "give less")
    with pytest.raises(InputError, match=r"It would take at least 2 GiB .* may have 1 GiB; give less"):
        _memory.require_memory(1 << 31, "It", "give less")
