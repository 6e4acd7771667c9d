import resource

import pytest

from jaxfront._core import _memory
from jaxfront._core._errors import InputError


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


def test_swap_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.platform", "linux")
    assert _memory.swap_nbytes(tmp_path) == 0
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/meminfo").write_text("SwapCached:  1 kB\nSwapTotal:   2048 kB\nSwapFree:  3 kB\n")
    assert _memory.swap_nbytes(tmp_path) == 2 << 20


def test_the_address_space_counts_as_it_is_now(monkeypatch):
    before = _memory.memory_nbytes()
    monkeypatch.setattr(resource, "getrlimit", lambda _: (before - 1, resource.RLIM_INFINITY))
    assert _memory.memory_nbytes() == before - 1


def test_the_least_limit_decides_and_swap_adds_to_it(monkeypatch):
    monkeypatch.setattr(_memory, "cgroup_limits", lambda root: [1 << 60, 3 << 28])
    monkeypatch.setattr(_memory, "swap_nbytes", lambda root: 1 << 28)
    monkeypatch.setattr(_memory, "_backed_nbytes", _memory._backed_nbytes.__wrapped__)
    _memory.require_memory(1 << 30, "It", "give less")
    with pytest.raises(InputError, match=r"It would take at least 2 GiB .* may have 1 GiB; give less"):
        _memory.require_memory(1 << 31, "It", "give less")
