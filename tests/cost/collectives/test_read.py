"""Profiles from several files, and a format that is added to the list."""

import pytest

from jaxfront import InputError, cost
from jaxfront.cost._collectives.readers import _formats
from jaxfront.cost._collectives.readers._source import PrintedFormat
from jaxfront.cost._collectives.readers._table import TableFormat

REDUCE = cost.Measurement("reduce", 1024, 4, 4, 0.5)


def test_a_saved_profile_and_a_table_join_whatever_their_names(tmp_path):
    saved, table = tmp_path / "a,b.json", tmp_path / "c,d.csv"
    cost.fit_profile([REDUCE]).save(saved)
    table.write_text("op,nbytes,devices,seconds\nbroadcast,64,2,0.25\n")
    both = cost.read_profile([saved, table])
    assert [(curve.op, curve.seconds) for curve in both.curves] == [
        ("broadcast", (0.25,)),
        ("reduce", (0.5,)),
    ]
    assert len(cost.read_profile([saved, table], op="reduce").curves) == 2
    assert len(cost.read_profile([saved, table], op="reduce", select=True).curves) == 1
    assert cost.read_profile(saved) == cost.Profile.load(saved)


def test_a_profile_needs_a_file():
    with pytest.raises(InputError, match="paths is empty"):
        cost.read_profile([])


def read_sentence(text, source):
    _, op, nbytes, seconds = text.split()
    return [cost.Measurement(op, int(nbytes), 4, 4, float(seconds))]


@pytest.mark.parametrize(
    ("new", "text"),
    [
        (
            TableFormat(
                title="New", size="size_b", time="t_us", units_per_second=1e6, op="kind", devices="n"
            ),
            "kind,size_b,n,t_us\nreduce,1024,4,500000\n",
        ),
        (PrintedFormat(lambda text: text.startswith("TIMED"), read_sentence), "TIMED reduce 1024 0.5"),
    ],
)
def test_a_new_format_takes_one_entry_in_the_list(new, text, tmp_path, monkeypatch):
    (tmp_path / "timings").write_text(text)
    with pytest.raises(InputError):
        cost.read_measurements(tmp_path / "timings")
    monkeypatch.setattr(_formats, "FORMATS", (*_formats.FORMATS, new))
    assert cost.read_measurements(tmp_path / "timings") == [REDUCE]
