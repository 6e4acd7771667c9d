import hashlib
import os

import pytest

from jaxfront._core._errors import InputError
from jaxfront._figures import remove_figures, replace_figures
from jaxfront._io.store._document import Format, write_document


def shown(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.startswith(".")}


def test_only_our_own_files_are_replaced_and_removed(tmp_path):
    (tmp_path / "paper.tex").write_bytes(b"theirs")
    replace_figures(tmp_path, ["a"], {"a.pdf": b"1", "a_2.pdf": b"1", "a_2.csv": b"1"})
    (tmp_path / "a_2.csv").write_bytes(b"edited")
    assert replace_figures(tmp_path, ["a"], {"a.pdf": b"2"}) == ([], ["a_2.pdf"])
    assert shown(tmp_path) == {"paper.tex": b"theirs", "a.pdf": b"2", "a_2.csv": b"edited"}


def test_other_figures_stay_and_stay_ours(tmp_path):
    replace_figures(tmp_path, ["a_b"], {"a_b.pdf": b"1", "a_b_2.pdf": b"1"})
    assert replace_figures(tmp_path, ["a"], {"a.pdf": b"2"}) == (["a_b.pdf", "a_b_2.pdf"], [])
    replace_figures(tmp_path, [], {})
    assert replace_figures(tmp_path, ["a_b"], {"a_b.pdf": b"3"}) == (["a.pdf"], ["a_b_2.pdf"])
    assert shown(tmp_path) == {"a.pdf": b"2", "a_b.pdf": b"3"}


@pytest.mark.parametrize("make", [lambda p: p.write_bytes(b"x"), os.mkdir, lambda p: p.symlink_to("nowhere")])
def test_a_file_in_the_way_stops_all_writing(tmp_path, make):
    replace_figures(tmp_path, ["a"], {"a.pdf": b"1"})
    make(tmp_path / "b.pdf")
    with pytest.raises(InputError, match=r"b\.pdf would be overwritten"):
        replace_figures(tmp_path, ["a", "b"], {"a.pdf": b"2", "b.pdf": b"2"})
    assert (tmp_path / "a.pdf").read_bytes() == b"1"


@pytest.mark.parametrize("renames", range(3))
def test_an_interrupted_drawing_mixes_no_versions_and_can_be_redone(tmp_path, monkeypatch, renames):
    replace_figures(tmp_path, ["a"], {"a.pdf": b"1", "a.csv": b"1", "a_2.pdf": b"1"})
    allowed, replace = iter(range(renames)), os.replace

    def failing(source, target):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", failing)
        with pytest.raises(KeyboardInterrupt):
            replace_figures(tmp_path, ["a"], {"a.pdf": b"2", "a.csv": b"2"})
    assert len(set(shown(tmp_path).values())) <= 1
    replace_figures(tmp_path, ["a"], {"a.pdf": b"3"})
    assert shown(tmp_path) == {"a.pdf": b"3"}


def test_a_manifest_with_two_versions_of_a_file_opens(tmp_path):
    """Earlier releases leave one when they are killed."""
    versions = [hashlib.sha256(content).hexdigest() for content in (b"1", b"2")]
    listed = {"files": {"a.pdf": versions, "a.csv": versions}}
    write_document(tmp_path / ".jaxfront-figures.json", Format("jaxfront.figures", 1), listed)
    (tmp_path / "a.pdf").write_bytes(b"1")
    (tmp_path / "a.csv").write_bytes(b"2")
    remove_figures(tmp_path, ["a"])
    assert shown(tmp_path) == {}


def test_no_figures_make_no_folder(tmp_path):
    assert replace_figures(tmp_path / "figures", ["a"], {}) == ([], [])
    assert list(tmp_path.iterdir()) == []
