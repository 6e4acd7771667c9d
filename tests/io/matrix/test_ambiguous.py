"""What in a table is no point or no dimension, and the ways in which programs write vectors."""

import gzip
import os
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxfront._core._errors import InputError
from jaxfront._io.files import _text
from jaxfront._io.matrix._open import open_matrix
from jaxfront._io.matrix.decoded import _columns

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((40, 3)).round(3)
COUNTS = RANDOM.poisson(20, X.shape)
pytestmark = pytest.mark.filterwarnings("ignore:.*these columns")


def lines(rows, between=","):
    return "".join(between.join(map(str, row)) + "\n" for row in rows)


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "data"
        if isinstance(content, dict):
            pq.write_table(pa.table(content), path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        with open_matrix(path, **options) as matrix:
            return matrix[:].tolist()

    return read


def advised(read, content):
    """What each option that the refusal names gives."""
    with pytest.raises(InputError) as refusal:
        read(content)
    options = re.findall(r"(select)='(.*?)'|(footer)=(\d+)", str(refusal.value))
    return [read(content, **{a or c: b or int(d)}) for a, b, c, d in options]


IDS = {
    "member": RANDOM.permutation(10**6)[:40] + 4 * 10**8,
    "patient": RANDOM.integers(5000, size=8).repeat(5),
    "when": 1.7e9 + np.arange(40) / 4,
    "day": np.repeat([20240101, 20240102], 20),
    "position": RANDOM.permutation(40) + 7,
    "CustomerNo": RANDOM.integers(100, 200, 40),
}


@pytest.mark.parametrize("name", IDS)
@pytest.mark.parametrize("x", [X, COUNTS], ids=["fractions", "counts"])
def test_ids_and_times_are_no_dimension_until_they_are_selected(read, name, x):
    name = name if x is X or name != "patient" else "patient_number"
    ids = IDS[name.removesuffix("_number")]
    columns = {"a": x[:, 0], name: ids, "b": x[:, 1], "c": x[:, 2]}
    text = lines([columns, *zip(*columns.values(), strict=True)])
    for content in (columns, text):
        assert advised(read, content) == [x.tolist(), np.insert(x * 1.0, 1, ids, axis=1).tolist()]
    assert len(read(text, strict=False)[0]) == 4


def test_several_columns_of_ids_are_named_at_once(read):
    rows = [(*row, a, b) for row, a, b in zip(X, IDS["member"], IDS["day"], strict=True)]
    assert advised(read, lines(rows))[0] == X.tolist()


ORDINARY = {
    "pixels": ("", RANDOM.integers(256, size=(40, 30)) * (RANDOM.random((40, 30)) < np.arange(30) / 40)),
    "counts": ("", np.rint(RANDOM.lognormal(np.arange(8), 1, (40, 8)))),
    "an income": ("age,Annual Income\n", np.c_[COUNTS[:, 0], RANDOM.integers(20_000, 150_000, 40)]),
    "a flag among small values": ("a,b,c,d\n", np.c_[X / 1000, COUNTS[:, 0] % 2]),
    "a mileage among other whole numbers": (
        "price,mileage,doors\n",
        np.c_[X[:, 0], RANDOM.integers(50_000, size=40), COUNTS[:, 0] // 5],
    ),
    "a yield beside small fractions": ("nitrogen,yield\n", np.c_[X[:, 0] / 8, RANDOM.integers(50, 180, 40)]),
    "a textbook's points": ("x,y\n", np.array([[1, 2], [2, 1], [3, 5], [4, 4], [5, 7]])),
    "a few people": ("age,height\n", np.array([[25, 1.75], [47, 1.62], [32, 1.8], [61, 1.7]])),
    "equal rows": ("", np.full((9, 3), 2.5)),
    "a row of zeros after centred ones": ("", np.vstack([X, -X, [0, 0, 0]])),
    "ratings that end in their mean": ("a,b\n", np.array([[1, 5], [5, 1], [2, 4], [4, 2], [3, 3]])),
}


@pytest.mark.parametrize(("header", "x"), ORDINARY.values(), ids=ORDINARY)
def test_ordinary_data_is_not_doubted(read, header, x):
    assert read(header + lines(x)) == x.tolist()


@pytest.mark.parametrize("x", [X, COUNTS], ids=["fractions", "counts"])
@pytest.mark.parametrize("kinds", [["sum"], ["mean"], ["sum", "mean", "max"]], ids=str)
def test_rows_of_totals_are_refused_until_a_footer_is_given(read, monkeypatch, x, kinds):
    monkeypatch.setattr(_text, "CHUNK_NBYTES", 300)
    rows = np.vstack([x, *(getattr(x, kind)(0).round(2) for kind in kinds)])
    assert advised(read, "a,b,c\n" + lines(rows)) == [x.tolist(), rows.tolist()]


def test_totals_are_found_above_the_rows_and_between_them(read):
    with pytest.raises(InputError, match=r"row 1 of its 41 is the sum .* remove it"):
        read("a,b,c\n" + lines([X.sum(0), *X]))
    named = [("total recall", *row) for row in X]
    assert read("name,a,b,c\n" + lines(named)) == X.tolist()
    with pytest.raises(InputError, match="row 21 of its 41 is the sum"):
        read("name,a,b,c\n" + lines([*named[:20], ("North Total", *X[:20].sum(0)), *named[20:]]))


@pytest.mark.parametrize(
    "names",
    [["Total"], ["count", "mean", "std", "min", "25%", "50%", "75%", "max"]],
    ids=["stale", "describe"],
)
def test_a_footer_is_told_by_its_name_alone(read, names):
    text = lines(
        [["", *"abc"], *((i, *row) for i, row in enumerate(X)), *((name, 9, 8, 7) for name in names)]
    )
    assert advised(read, text) == [X.tolist(), X.tolist() + [[9, 8, 7]] * len(names)]


def test_one_column_with_commas_between_thousands_is_not_several(read):
    assert read("1,050,300\n22,100,007\n") == [[1050300], [22100007]]
    assert read("net\n1,050.5\n950.25\n2,100.0\n") == [[1050.5], [950.25], [2100]]
    assert read("100,150,200\n120,130,140\n") == [[100, 150, 200], [120, 130, 140]]


SPELLINGS = {
    "Postgres": "{%s,%s,%s}",
    "pgvector": "[%s,%s,%s]",
    "NumPy's str": "[ %s  %s\n %s ]",
    "NumPy's repr": "array([ %s, %s,\n       %s], dtype=float32)",
    "NumPy's scalars": "[np.float32(%s), np.float32(%s), np.float32(%s)]",
    "torch": "tensor([[%s, %s, %s]], device='cuda:0', grad_fn=<SelectBackward0>)",
    "TensorFlow": "tf.Tensor([%s %s %s], shape=(3,), dtype=float32)",
    "a tuple": "(%s, %s, %s)",
    "strings": "['%s', '%s', '%s']",
    "Spark": "DenseVector([%s, %s, %s])",
    "R": "c(%s, %s, %s)",
    "bare": "%s %s %s",
}


@pytest.mark.parametrize("spelling", SPELLINGS.values(), ids=SPELLINGS)
def test_vectors_are_read_as_programs_spell_them(read, spelling):
    cells = [spelling % tuple(row) for row in X]
    assert read("score,v\n" + "".join(f'0.5,"{cell}"\n' for cell in cells)) == X.tolist()
    assert read({"score": X[:, 0], "v": cells}) == X.tolist()


def test_pixels_in_one_cell_are_a_vector(read):
    pixels = COUNTS.reshape(10, 12)
    cells = lines(pixels, " ").splitlines()
    assert read("emotion,pixels\n" + lines((3, cell) for cell in cells)) == pixels.tolist()


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("[0.5 0.25 ... 1. 2.]", "cut short"),
        ("tensor([0.5, 1.0,  ..., 2.0])", "cut short"),
        ("[0.5, 0.25, 0.1...", "cut short"),
        ("(5,[0,2],[1.0,2.0])", "sparse vector"),
        ("{1:0.5,3:1}/5", "sparse vector"),
        ("[0,5; 1,5]", "decimal marks"),
        ("[[1, 2], [3, 4]]", "finite number"),
    ],
)
def test_text_that_is_not_the_whole_vector_is_refused(read, cell, message):
    with pytest.raises(InputError, match=f"row 1 .*{message}"):
        read({"score": X[:3, 0], "v": [cell] * 3})


def test_what_could_be_the_dimensions_is_not_left_out(read):
    numbers = dict(zip("abc", X.T, strict=True))
    assert advised(read, {**numbers, "place": ["(48.8, 2.3)"] * 40}) == [[[48.8, 2.3]] * 40, X.tolist()]
    assert read({**numbers, "place": ["(48.8, 2.3)"] * 40}, strict=False) == X.tolist()
    assert advised(read, {**numbers, "is_red": X[:, 0] > 0, "is_blue": X[:, 0] < 0}) == [X.tolist()]
    assert advised(read, {**numbers, "d": ["0.5"] * 40}) == [X.tolist()]
    assert advised(read, {**numbers, "embedding": [row.tobytes() for row in X]}) == [X.tolist()]
    assert advised(read, {**numbers, "d": ["ARRAY[0.5, -1.5, 2.5, 3.5]"] * 40}) == [X.tolist()]
    assert read({**numbers, "zip": ["02139"] * 40, "bin": ["(0, 5]"] * 40, "ok": X[:, 0] > 0}) == X.tolist()


def test_spark_s_dense_and_sparse_vectors(read, monkeypatch):
    def vector(kind, size, indices, values):
        return {"type": kind, "size": size, "indices": indices, "values": values}

    monkeypatch.setattr(_columns, "_DENSE_VALUES", 6)
    vectors = [vector(0, 3, [0, 2], [1.5, 2.5]), vector(1, None, None, [4.0, 5.0, 6.0]), vector(0, 3, [], [])]
    assert read({"rating": [1, 2, 3], "features": vectors}) == [[1.5, 0, 2.5], [4, 5, 6], [0, 0, 0]]
    for wrong in (vector(0, 3, [3], [1.0]), vector(0, 3, [0], []), vector(0, 4, [], []), None):
        with pytest.raises(InputError, match="row 4 has"):
            read({"features": [*vectors, wrong]})


WORDS = ["the", ",", '"', "1", "nan", "#", ". . .", '"a', "\u00a0", "\u2028", *(f"w{i}" for i in range(30))]


@pytest.mark.parametrize(
    ("first", "words", "between", "end"),
    [
        ("", WORDS, " ", "\n"),
        ("", WORDS[1:] + WORDS[:1], "\t", "\r\n"),
        ("40 3\n", WORDS, " ", " \n"),
        ("40 3\n", IDS["member"], " ", "\n"),
    ],
    ids=["GloVe", "tabs", "fastText", "node2vec"],
)
def test_word_vectors_have_any_words(read, first, words, between, end):
    text = first + lines(([word, *row] for word, row in zip(words, X, strict=True)), between).replace(
        "\n", end
    )
    assert read(text) == read(gzip.compress(text.encode("utf-16"))) == X.tolist()
    assert read(text, select="3:") == X[:, 1:].tolist()
    for wrong in (["w", 1.5, 2.5], ["w", 1.5, 2.5, 3.5, 4.5]):
        with pytest.raises(InputError, match=f"line {41 + bool(first)} is not a word and 3 numbers"):
            read(text + lines([wrong], between))


def test_word_vectors_may_come_from_a_pipe():
    reader, writer = os.pipe()
    with open(writer, "w", encoding="utf-8") as file:
        file.write(lines(([word, *row] for word, row in zip(WORDS, X, strict=True)), " "))
    with open(reader, "rb"), open_matrix(f"/dev/fd/{reader}") as matrix:
        assert matrix[:].tolist() == X.tolist()


def test_word_vectors_that_were_cut_short_are_refused(read):
    text = "41 3\n" + lines((["w", *row] for row in X), " ")
    with pytest.raises(InputError, match=r"promises 41 vectors, and it has 40.* strict=False"):
        read(text)
    assert read(text, strict=False) == X.tolist()
