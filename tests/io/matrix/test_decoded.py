import decimal
import gzip
import io
import os
import re
import resource
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from jaxfront._core._errors import InputError
from jaxfront._io.files import _text
from jaxfront._io.matrix._open import open_matrix
from jaxfront._io.tabular import _parquet
from jaxfront._io.tabular._columns import Expected, TextFormat
from jaxfront._io.tabular._open import open_tabular
from jaxfront._io.tabular.delimited import _open

X = np.array([[1.5, -2.25, 1234.5], [0.125, 3.0, 7.5], [-4.0, 0.5, 0.001], [8.0, 9.5, 2.0]])
ROWS = [",".join(map(str, row)) for row in X]
BODY = "".join(row + "\n" for row in ROWS)
CLEAN = "x,y,z\n" + BODY


def keyed(header, keys):
    return header + "".join(f"{key},{row}\n" for key, row in zip(keys, ROWS, strict=True))


def european(text, delimiter=";"):
    return text.replace(",", delimiter).replace(".", ",")


def quoted(text, delimiter):
    return "".join('"' + line.replace(delimiter, '","') + '"\n' for line in text.splitlines())


def savetxt(**options):
    text = io.StringIO()
    np.savetxt(text, X, **options)
    return text.getvalue()


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """Returns the matrix and the warnings."""
    path = tmp_path_factory.mktemp("matrix") / "data"

    def read(content, **options):
        if isinstance(content, dict):
            pq.write_table(pa.table(content), path, row_group_size=3)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        with (
            warnings.catch_warnings(record=True, action="always") as notes,
            open_matrix(path, **options) as x,
        ):
            return x[:], " ".join(str(note.message) for note in notes)

    return read


SAME_MATRIX = {
    "clean": (CLEAN, ""),
    "no header": (BODY, ""),
    "tabs": (CLEAN.replace(",", "\t"), ""),
    "colons": (BODY.replace(",", "::"), ""),
    "semicolons and points": (CLEAN.replace(",", ";"), ""),
    "decimal commas": (european(CLEAN), "decimal commas"),
    "decimal commas, no header": (european(BODY), "decimal commas"),
    "decimal commas and tabs": (european(BODY, "\t"), "decimal commas"),
    "decimal commas and spaces": (european(BODY, " "), "decimal commas"),
    "decimal commas in quotes": (quoted(european(CLEAN), ";"), "decimal commas"),
    "thousands": (CLEAN.replace("1234.5", '"1,234.5"'), ""),
    "thousands and decimal commas": (european(CLEAN).replace("1234", "1.234"), "decimal commas"),
    "thousands with a narrow space": (european(BODY).replace("1234", "1\u202f234"), "decimal commas"),
    "signs": (CLEAN.replace("-", "\u2212").replace("3.0", "+3").replace("0.001", "1E-03"), ""),
    "spaces": (CLEAN.replace(",", " , "), ""),
    "spaces in the rows only": ("x,y,z\n" + BODY.replace(",", ", "), ""),
    "savetxt": (savetxt(), ""),
    "savetxt, lined up": (savetxt(fmt="%12.4f", newline=" \r\n"), ""),
    "savetxt with a header": (savetxt(header="x y z"), "title"),
    "savetxt with commas and a header": (savetxt(delimiter=",", header="x,y,z"), ""),
    "gzip": (gzip.compress(CLEAN.encode()), ""),
    "utf-16": (BODY.replace("\n", "\r\n").encode("utf-16"), ""),
    "utf-8 mark": (BODY.encode("utf-8-sig"), ""),
    "blank rows": ("\n" + CLEAN.replace("\n", "\n\n,,\n"), ""),
    "title": ("Embeddings, 2024\n\n" + CLEAN, "title"),
    "padded title": ("Embeddings,,\n" + CLEAN, "title"),
    "title and no header": ("Embeddings\n" + BODY, "title"),
    "all lines end in a delimiter": (CLEAN.replace("\n", ",\n"), "Left out"),
    "rows end in a delimiter": ("id,x,y,z\n" + keyed("", "7394").replace("\n", ",\n"), "1 'id'"),
    "only the header ends in a delimiter": (
        "x,y,z,\n" + BODY,
        "4 ''",
    ),
    "pandas's index": (keyed(",x,y,z\n", range(4)), "1 ''"),
    "pandas's index, saved twice": (keyed("Unnamed: 0,x,y,z\n", range(4)), "1 'Unnamed: 0'"),
    "pandas's index and column numbers": (keyed(",0,1,2\n", [5, 3, 8, 1]), "1 ''"),
    "pandas's column numbers": ("0,1,2\n" + BODY, ""),
    "words and pandas's column numbers": (keyed("word,0,1,2\n", "abcd"), "1 'word'"),
    "ids": (keyed(" User ID ,x,y,z\n", [70, 3, 9, 4]), "User ID"),
    "classes": (keyed("label,x,y,z\n", [0, 1, 1, 0]), "'label'"),
    "dates": (keyed("day,x,y,z\n", ["2024-01-31"] * 4), "'day'"),
    "a vector in a cell": ("n,text,vector\n" + "".join(f'3,"a, b","[{row}]"\n' for row in ROWS), "only"),
    "a vector in a cell, with tabs": ("".join(f"a\t{list(map(float, row))}\n" for row in X), "Left out"),
    "numpy's print of a vector": ("vector\n" + "".join(f'"{row}"\n' for row in X), ""),
}


@pytest.mark.parametrize(("content", "note"), SAME_MATRIX.values(), ids=SAME_MATRIX)
def test_files_as_people_save_them_give_the_clean_matrix(read, content, note):
    x, notes = read(content)
    np.testing.assert_array_equal(x, X, strict=True)
    assert note in notes if note else not notes


DOUBTFUL = [
    ('x,y\n"1,234",5\n', "line 2 has '1,234' in 'x'.*decimal", {"decimal": "."}, [[1234, 5]]),
    ('x,y\n"1,234",5\n', "decimal", {"decimal": ","}, [[1.234, 5]]),
    ("x;y\n1.234;5\n", "decimal", {"decimal": "comma"}, [[1234, 5]]),
    ("0;1\n7;3\n", "header", {"header": True}, [[7, 3]]),
    ("0;1\n7;3\n", "header", {"header": False}, [[0, 1], [7, 3]]),
    ("land,2019,2020\nFR,7,3\n", "header", {"header": True}, [[7, 3]]),
    ("400,450\n.5,.5\n.5,.25\n", "header", {"header": True}, [[0.5, 0.5], [0.5, 0.25]]),
    ("x,1.5\n7,3\n", "header", {"header": True}, [[7, 3]]),
    (keyed("", range(4)), "column 1 counts the rows.*'2:4'", {"select": "2:"}, X),
    (
        keyed("n,x,y,z\n", range(1, 5)),
        "'n' counts the rows",
        {"select": ":X"},
        [[1, 1.5], [2, 0.125], [3, -4], [4, 8]],
    ),
    ("x\n1,5\n2,5\n", "decimal comma", {"delimiter": ";"}, [[1.5], [2.5]]),
    ('a,b\n"[1,2]","[3]"\n', "several columns hold vectors", {"select": "b,a"}, [[3, 1, 2]]),
]


@pytest.mark.parametrize(("text", "message", "option", "expected"), DOUBTFUL)
def test_a_doubtful_file_is_refused_until_an_option_settles_it(read, text, message, option, expected):
    with pytest.raises(InputError, match=message):
        read(text)
    np.testing.assert_array_equal(read(text, **option)[0], expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("month,x\n01,2\n01,3\n", [[1, 2], [1, 3]]),
        ("1,2,3\n4,5,6\n", [[1, 2, 3], [4, 5, 6]]),
        ("0\n5\n", [[0], [5]]),
        ("1.234,2.345", [[1.234, 2.345]]),
    ],
)
def test_small_plain_files_are_not_doubtful(read, text, expected):
    np.testing.assert_array_equal(read(text)[0], expected)


@pytest.mark.parametrize(
    "cell", ["", "NaN", "NA", "inf", "1e999", "12%", "$5", "1.2.3", "0x10", '"1,5"', "five"]
)
@pytest.mark.parametrize("chunk_nbytes", [16, 1 << 20])
def test_a_cell_that_is_no_number_is_named_by_line_and_column(read, monkeypatch, cell, chunk_nbytes):
    monkeypatch.setattr(_text, "CHUNK_NBYTES", chunk_nbytes)
    monkeypatch.setattr(_open, "_HEAD_CHARACTERS", 32)
    shown = re.escape(repr(cell.strip('"'))) if cell else "no value"
    with pytest.raises(InputError, match=f"line 7 has {shown} in 'y'"):
        read(f"{CLEAN}\n1,{cell},2\n{BODY}")


@pytest.mark.parametrize("cell", ["12%", "$1.50", "NA", "?", ""])
def test_a_whole_column_of_damaged_numbers_is_not_left_out(read, cell):
    with pytest.raises(InputError, match=r"line 2 has .* in 'w'"):
        read(keyed("w,x,y,z\n", [cell] * 4))


@pytest.mark.parametrize(
    ("select", "columns"),
    [("z,x", [2, 0]), (["Z", " x "], [2, 0]), ("2:", [1, 2]), ("x:y,3", [0, 1, 2]), ([3, 1], [2, 0])],
)
def test_columns_are_selected_by_name_position_or_range(read, select, columns):
    for content in (CLEAN, dict(zip("xyz", X.T, strict=True))):
        x, notes = read(content, select=select)
        assert (x.tolist(), notes) == (X[:, columns].tolist(), "")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"select": "w"}, "no column 'w'.* 1 'x', 2 'y', 3 'z'"),
        ({"select": "z:x"}, "backwards"),
        ({"select": "x,1"}, "twice"),
        ({"select": []}, "a list of names"),
        ({"decimal": ";"}, "no decimal mark"),
    ],
)
def test_a_bad_option_is_refused(read, options, message):
    with pytest.raises(InputError, match=message):
        read(CLEAN, **options)


@pytest.mark.parametrize(
    ("text", "message"), [("x,y\n", "no rows"), ("a,b\nc,d\n", "no column holds numbers")]
)
def test_a_table_without_numbers_is_refused(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@settings(max_examples=60)
@given(
    x=arrays.arrays(
        np.float64, arrays.array_shapes(min_dims=2, max_dims=2), elements=st.floats(-1e300, 1e300)
    ),
    delimiter=st.sampled_from([";", "\t", " ", "   "]),
    mark=st.sampled_from(".,"),
    chunk_nbytes=st.sampled_from([7, 1000]),
)
def test_text_gives_back_every_bit_at_any_chunk_size(read, x, delimiter, mark, chunk_nbytes):
    text = "\n".join(delimiter.join(repr(value).replace(".", mark) for value in row) for row in x.tolist())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_text, "CHUNK_NBYTES", chunk_nbytes)
        patch.setattr(_open, "_HEAD_CHARACTERS", 400)
        found, _ = read(
            text.encode("utf-16"), delimiter=delimiter[0], decimal=mark, header=False, strict=False
        )
    assert found.tobytes() == x.tobytes()


def test_text_can_come_from_a_pipe():
    reader, writer = os.pipe()
    with open(writer, "w") as file:
        file.write(CLEAN)
    with open(reader, "rb"), open_matrix(f"/dev/fd/{reader}") as matrix:
        np.testing.assert_array_equal(matrix[:], X)


F32 = X.astype(np.float32)
COLUMNS = dict(zip("xyz", F32.T, strict=True))
PARQUET = {
    "lists": ({"id": range(4), "score": X[:, 0], "tags": [["a"]] * 4, "v": list(F32)}, F32),
    "large lists": ({"v": pa.array(X.tolist(), pa.large_list(pa.float64()))}, X),
    "tensors": ({"v": pa.FixedShapeTensorArray.from_numpy_ndarray(F32)}, F32),
    "columns": ({"name": list("abcd"), **COLUMNS, "__index_level_0__": [5, 1, 2, 9]}, F32),
    "columns of several types": (
        {"a": np.int8([7, 3]), "b": np.float16([0.5, 1])},
        np.float32([[7, 0.5], [3, 1]]),
    ),
    "decimals": ({"a": [decimal.Decimal("0.3"), decimal.Decimal("1.1")]}, np.array([[0.3], [1.1]])),
}


@pytest.mark.parametrize(("columns", "expected"), PARQUET.values(), ids=PARQUET)
def test_parquet_keeps_its_type(read, monkeypatch, columns, expected):
    monkeypatch.setattr(_parquet, "_BLOCK_VALUES", 9)
    np.testing.assert_array_equal(read(columns)[0], expected, strict=True)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ([[1.0, 2.0]] * 3 + [[1.0]], "row 4 has 1 values in 'v', and the first row has 2"),
        ([[1.0, 2.0]] * 3 + [None], "row 4 has 0 values"),
        ([[1.0, 2.0]] * 3 + [[1.0, None]], "row 4 has no value in 'v'"),
        ([1.0, 2.0, 3.0, None], "row 4 has no value in 'v'"),
        ([[[1.0]]] * 4, "not numbers"),
        ([b"1"] * 4, "not numbers"),
        ([1, 2, 3, 2**53 + 1], "float64 would round"),
    ],
)
def test_parquet_that_is_no_matrix_is_refused(read, monkeypatch, column, message):
    monkeypatch.setattr(_parquet, "_BLOCK_VALUES", 6)
    with pytest.raises(InputError, match=message):
        read({"v": column, "w": X[:, 0]}, select="v,w")


def test_a_named_index_of_pandas_is_no_dimension(read):
    file = io.BytesIO()
    metadata = {"pandas": '{"index_columns": ["film"]}'}
    pq.write_table(pa.table({**COLUMNS, "film": [7, 3, 9, 4]}, metadata=metadata), file)
    x, notes = read(file.getvalue())
    np.testing.assert_array_equal(x, F32, strict=True)
    assert "4 'film'; open_matrix's select=" in notes


def test_wide_parquet_comes_in_blocks_of_fewer_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(_parquet, "_BLOCK_VALUES", 1000)
    pq.write_table(pa.table({"id": range(50), "v": list(np.ones((50, 100)))}), tmp_path / "x")
    for column, rows in ((0, [50]), (1, [10] * 5)):
        with open_tabular(tmp_path / "x", TextFormat(), Expected()) as table:
            assert [len(block.columns[0]) for block in table.blocks([column])] == rows


def test_shards_of_a_table_may_be_empty_and_have_its_columns_in_any_order(tmp_path):
    for number, text in enumerate(["x,y,z\n", CLEAN, BODY]):
        (tmp_path / f"{number}.csv").write_text(text)
    with open_matrix(tmp_path, select="z") as matrix:
        assert matrix[:][:, 0].tolist() == X[:, 2].tolist() * 2
    (tmp_path / "3.csv").write_text("z,x,y\n" + BODY)
    (tmp_path / "part-00004.csv").touch()
    with open_matrix(tmp_path) as matrix:
        np.testing.assert_array_equal(matrix[:], np.vstack([X, X, X[:, [1, 2, 0]]]))
    (tmp_path / "3.csv").write_text("z,x,w\n" + BODY)
    with (
        pytest.raises(InputError, match=r"3\.csv: its columns .* not the first shard's"),
        open_matrix(tmp_path),
    ):
        pass


def test_a_full_disk_is_named(tmp_path):
    (tmp_path / "x.csv").write_text(CLEAN + BODY * 500)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(OSError, match=r"no room .* Set TMPDIR"), open_matrix(tmp_path / "x.csv"):
            pass
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
