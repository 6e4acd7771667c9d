import csv
import re

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxfront._io.store import _csv_output
from jaxfront._io.store._csv_output import write_csv


def read(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("container", [list, np.array, pa.array, lambda names: pa.chunked_array([names])])
def test_ordinary_names_come_back_unchanged(tmp_path, monkeypatch, container):
    monkeypatch.setattr(_csv_output, "_BLOCK_ROWS", 4)
    names = ["-5", "-1.5", "007", "a,b", 'say "hi"', "東京", "a\nb", "a\rb", " x ", "'Til Dawn", "a=b", "NA"]
    write_csv(tmp_path / "out.csv", {"item": container(names), "cluster": np.arange(len(names)) - 1})
    expected = [[name, str(i - 1)] for i, name in enumerate(names)]
    assert read(tmp_path / "out.csv") == [["item", "cluster"], *expected]


def test_numbers_are_written_as_numbers(tmp_path):
    write_csv(tmp_path / "out.csv", {"a": np.array([-1e-9]), "b": np.array([2**64 - 1], np.uint64)})
    assert read(tmp_path / "out.csv")[1] == ["-1e-09", "18446744073709551615"]


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1+1", "-x", "@A1", " =A1", "\tx", "\rx", "'=A1", "-1\n"])
def test_formulas_stay_text(tmp_path, text):
    write_csv(tmp_path / "out.csv", {text: [text]})
    assert read(tmp_path / "out.csv") == [["'" + text]] * 2


def test_a_formula_stays_text_where_semicolons_separate_cells(tmp_path):
    new = tmp_path / "new.csv"
    write_csv(new, {"item": ["a;=1+1", "a;b"], "cluster": np.arange(2)})
    assert new.read_bytes() == b'item,cluster\r\n"a;=1+1",0\r\na;b,1\r\n'


@settings(max_examples=50)
@given(st.lists(st.text("'=-+@1. \ta\r\n\",", max_size=4), max_size=30))
def test_the_documented_rule_restores_every_name(tmp_path, names):
    write_csv(tmp_path / "out.csv", {"item": names})
    rule = r"\A'(?='*(?!-[0-9]+(\.[0-9]+)?\Z)(\s*[-+=@]|[\t\r]))"
    assert [re.sub(rule, "", cell) for (cell,) in read(tmp_path / "out.csv")[1:]] == names


@pytest.mark.parametrize(
    ("columns", "message"), [({"a": [1], "b": []}, "same length"), ({"a": ["\ud800"]}, "surrogates")]
)
def test_a_failed_write_leaves_the_old_file(tmp_path, columns, message):
    path = tmp_path / "out.csv"
    path.write_text("old")
    with pytest.raises(ValueError, match=message):
        write_csv(path, columns)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")
