import gzip
import math

import numpy as np
import pytest

from experiments import criteo

CELLS = [
    ["1", "5", "", "-3", *["0"] * 10, "68fd1e64", "", "0", "FFFFFFFFFFFFFFFF", *["a"] * 22],
    ["0", *[""] * 39],
    ["0", "260.0", "1e3", *["7"] * 11, *["00000001"] * 26],
]
LOG = "".join("\t".join(cells) + "\n" for cells in CELLS)
HEADER = "\t".join(["label", *criteo.DENSE, *criteo.CATEGORICAL]) + "\n"


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setattr(criteo, "_BLOCK_NBYTES", 150)

    def read(content, **options):
        (tmp_path / "log").write_bytes(content.encode() if isinstance(content, str) else content)
        return list(criteo.read(str(tmp_path / "log"), **options))

    return read


SAVED = {
    "plain": LOG,
    "gzip": gzip.compress(LOG.encode()),
    "header and commas": (HEADER + LOG).replace("\t", ","),
    "windows": LOG.replace("\n", "\r\n").replace("\t", ";").encode("utf-8-sig"),
    "utf-16": LOG.encode("utf-16"),
    "blank lines, and none at the end": "\n" + LOG.replace("\n", "\n\n").rstrip("\n"),
}


@pytest.mark.parametrize("form", SAVED)
def test_every_cell_is_read_and_the_last_batch_is_padded(read, form):
    first, last = criteo.batches(read(SAVED[form]), 2)
    labels, dense, ids, has_id = map(np.concatenate, zip(first, last, strict=True))
    np.testing.assert_array_equal(labels, [1, 0, 0, math.nan])
    for row, cells in enumerate([*CELLS, [""] * 40]):
        numbers = [float(cell or "nan") for cell in cells[1:14]]
        np.testing.assert_allclose(dense[row], [math.copysign(math.log1p(abs(x)), x) for x in numbers], 1e-6)
        assert has_id[row].tolist() == [cell != "" for cell in cells[14:]]
        assert ids[row].view(np.uint64).tolist() == [int(cell or "0", 16) for cell in cells[14:]]


def line_with(column, cell):
    return "\t".join([*CELLS[0][:column], cell, *CELLS[0][column + 1 :]]) + "\n"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (line_with(0, "2"), "'2' for label"),
        (line_with(0, ""), "'' for label"),
        (line_with(3, "nan"), "'nan' for I3"),
        (line_with(39, "xyz"), "'xyz' for C26"),
        (line_with(14, "f" * 17), "for C1"),
        (line_with(14, "a\tb"), "41 cell"),
        (line_with(0, "")[1:], "39 cell"),
        (line_with(14, "\0"), "not text"),
    ],
)
def test_a_bad_line_is_named_whether_it_stops_the_run_or_is_skipped(read, capsys, line, cause):
    content = HEADER + LOG * 3 + "\n" + line + LOG
    with pytest.raises(criteo.BadLog, match=f"log: line 12 .*{cause}"):
        read(content)
    assert sum(len(block.labels) for block in read(content, skip_bad_lines=True)) == 12
    assert "line 12 " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "cause"),
    [("", "no rows"), (HEADER, "no rows"), (SAVED["gzip"][:-9], "cut short"), ("1" * 70_000, "no end")],
    ids=["empty", "header", "gzip", "endless"],
)
def test_a_bad_file_is_refused(read, content, cause):
    with pytest.raises(criteo.BadLog, match=cause):
        read(content)
