import pytest

from jaxfront._run.figures import labels
from tests.figures import workdirs as made


@pytest.mark.parametrize("command", ["train", "cluster", "generate"])
def test_a_file_that_changed_between_runs_shows_in_their_labels(tmp_path, command):
    paths = [made.workdir(tmp_path / str(n), command, {}, {"seed": n}, sha256="ab"[n]) for n in range(2)]
    assert list(labels(list(map(made.read, paths))).values()) == ["seed=0, data a", "seed=1, data b"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([{"seed": 0}], [""]),
        ([{"seed": 0, "dim": 8}, {"seed": 1, "dim": 8}], ["seed=0", "seed=1"]),
        ([{"chat": True}, {"chat": False}, {"chat": None}], ["chat", "nochat", "chat unset"]),
        ([{"data": "/home/me/a/x.csv"}, {"data": "/home/me/b/x.csv"}], ["data=a/x.csv", "data=b/x.csv"]),
        ([{"seed": 0}, {"seed": 0, "younger": 1}], ["run0", "run1"]),
        ([{"seed": 0}, {"seed": 0}, {"seed": 1}], ["seed=0 (run0)", "seed=0 (run1)", "seed=1"]),
    ],
)
def test_runs_are_labelled_by_what_differs(tmp_path, flags, expected):
    runs = [made.read(made.workdir(tmp_path / f"run{n}", "train", {}, each)) for n, each in enumerate(flags)]
    assert list(labels(runs).values()) == expected
