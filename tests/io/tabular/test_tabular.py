import csv
import gzip
import io
import os
import re
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spelling
from jaxfront._io.files import _text
from jaxfront._io.tabular._columns import Expected, TextFormat
from jaxfront._io.tabular._open import open_tabular
from jaxfront._io.tabular.delimited import _open
from jaxfront._run.options._flags import as_flag

NAMES = ["key", "label", "score"]
ROWS = [["1", "Café", "4.5"], ["007", "NA", "3"], ["2", "null", "1"]]
CLEAN = "key,label,score\n1,Café,4.5\n007,NA,3\n2,null,1\n"
BODY = CLEAN.split("\n", 1)[1]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("tabular") / "data"

    def read(content, known_names=(), numbers=False, least_width=1, **form):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        expected = Expected(known_names, numbers, least_width)
        with spelling(as_flag), open_tabular(path, TextFormat(**form), expected) as table:
            rows = [
                [cell.as_py() for cell in row]
                for block in table.blocks(range(table.width))
                for row in zip(*block.columns, strict=True)
            ]
        return table.names, rows, " ".join(table.notes)

    return read


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(_text, "CHUNK_NBYTES", 16)
    monkeypatch.setattr(_open, "_HEAD_CHARACTERS", 32)


def parquet_bytes(table, **options):
    file = io.BytesIO()
    pq.write_table(table, file, **options)
    return file.getvalue()


def zip_bytes():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo("xl/workbook.xml"), "<workbook/>")
    return file.getvalue()


SAME_TABLE = {
    "clean": (CLEAN, ""),
    "semicolons": (CLEAN.replace(",", ";"), ""),
    "tabs": (CLEAN.replace(",", "\t"), ""),
    "colons": (CLEAN.replace(",", "::"), ""),
    "bars": (CLEAN.replace(",", "|"), ""),
    "crlf": (CLEAN.replace("\n", "\r\n"), ""),
    "cr": (CLEAN.replace("\n", "\r"), ""),
    "no last line end": (CLEAN.rstrip(), ""),
    "quoted": ('"' + CLEAN.replace(",", '","').replace("\n", '"\n"')[:-1], ""),
    "blank rows": ("\n" + CLEAN.replace("\n", "\n\n \n"), ""),
    "rows of empty cells": (CLEAN.replace("\n", "\n,,\n"), ""),
    "rows end in a delimiter": ("key,label,score\n" + BODY.replace("\n", ",\n"), ""),
    "gzip": (gzip.compress(CLEAN.encode()), ""),
    "utf-8 mark": (CLEAN.encode("utf-8-sig"), ""),
    "utf-16": (CLEAN.encode("utf-16"), ""),
    "utf-16, big-endian": (("\ufeff" + CLEAN).encode("utf-16-be"), ""),
    "title": ("Ratings, 2024\n\n" + CLEAN, "line 3: 'Ratings, 2024'"),
    "padded title": ("Ratings,,\n,,\n" + CLEAN, "title"),
    "excel's delimiter line": ("sep=;\n" + CLEAN.replace(",", ";"), "'sep=;'"),
    "spaces": (CLEAN.replace(",", " , "), ""),
    "spaces and quotes": (CLEAN.replace(",", ", ").replace("NA", '"NA"'), ""),
    "joined files": (CLEAN.replace("007", "key,label,score\n007"), ""),
    "joined files with marks": (CLEAN.replace("007", '\ufeff"key",label,score\n007'), ""),
    "lined up": ("  key   label score\n    1   Café  4.5 \n  007   NA    3\n    2   null  1\n", ""),
    "spaces with quotes": (CLEAN.replace(",", " ").replace("NA", '"NA"'), ""),
    "colons with quotes": (CLEAN.replace(",", "::").replace("NA", '"NA"'), ""),
}


@pytest.mark.parametrize(("content", "note"), SAME_TABLE.values(), ids=SAME_TABLE)
def test_files_as_people_save_them_give_the_clean_table(read, content, note):
    names, rows, notes = read(content, known_names=["key", "label"], least_width=2)
    assert (names, rows) == (NAMES, ROWS)
    assert note in notes if note else not notes


@pytest.mark.parametrize("title", ["", "Ratings\n", "Ratings,,\n", "# from, the, old, site\n"])
def test_unknown_names_above_numbers_are_a_header(read, title):
    assert read(title + CLEAN)[:2] == (NAMES, ROWS)


@pytest.mark.parametrize("text", [BODY, "u1,i1\nu2,i2\n", "ann,tea\nann,jam\n"])
def test_a_first_row_like_the_others_is_data(read, text):
    names, rows, notes = read(text)
    assert (names, rows) == (None, [line.split(",") for line in text.splitlines()])
    assert not notes


@pytest.mark.parametrize(
    "text",
    [
        "ann,tea\nbob,jam\n",
        "0,1\n7,3\n",
        "Report,May 2024\nwho,what\n1,2\n3,4\n5,6\n",
        "ann,1\n2,2\n",
        "1,2\n3,4\nkey,label\n5,6\n",
    ],
)
def test_a_doubtful_header_is_refused_until_a_flag_settles_it(read, text):
    rows = [line.split(",") for line in text.splitlines()]
    options = {"known_names": ["key", "label"]}
    with pytest.raises(InputError, match="--header or --noheader"):
        read(text, **options)
    assert read(text, header=True, **options) == (rows[0], rows[1:], "")
    assert read(text, header=False, **options) == (None, rows, "")


def test_a_doubtful_delimiter_is_refused_until_a_flag_settles_it(read):
    with pytest.raises(InputError, match="--delimiter"):
        read("1;2;3,5\n4;5;6,5\n")
    assert read("1;2;3,5\n4;5;6,5\n", delimiter=";")[1] == [["1", "2", "3,5"], ["4", "5", "6,5"]]
    assert read("a;b;c\n1;2;3,5\n4;5;6,5\n")[1] == [["1", "2", "3,5"], ["4", "5", "6,5"]]


@pytest.mark.parametrize(("word", "delimiter"), [("tab", "\t"), ("\\t", "\t"), ("space", " "), ("§", "§")])
def test_delimiters_can_be_named(read, word, delimiter):
    assert read(CLEAN.replace(",", delimiter), delimiter=word)[:2] == (NAMES, ROWS)


def test_a_named_encoding_is_used(read):
    assert read("a,b\n1,чай\n".encode("cp1251"), encoding="cp1251") == (["a", "b"], [["1", "чай"]], "")


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("encoding", ["cp1251", "koi8-r", "shift_jis", "gbk", "utf-16-le", "utf-16-be"])
def test_text_in_an_encoding_that_nothing_names_is_refused_however_late_it_shows(read, encoding):
    content = ("a,b\n" + "1,x\n" * 50 + "2,Иван\n").encode(encoding)
    with pytest.raises(InputError, match=r"line (1|52) .*--encoding"):
        read(content)
    assert read(content, encoding=encoding)[1][-1] == ["2", "Иван"]


def test_a_byte_order_mark_outranks_the_named_encoding(read):
    assert read(CLEAN.encode("utf-8-sig"), encoding="cp1252")[:2] == (NAMES, ROWS)


@pytest.mark.parametrize("names", ["V1,V2", "_c0,_c1", "column0,column1"])
def test_names_that_count_the_columns_are_a_header(read, names):
    assert read(names + "\nu1,i1\nu2,i2\n")[:2] == (names.split(","), [["u1", "i1"], ["u2", "i2"]])


@pytest.mark.parametrize("text", ["1,5\n-2,25\n", "weight\n1,5\n-2,25\n", "1.234,5\n7\n2,25\n"])
def test_one_column_of_decimal_commas_is_not_taken_for_two(read, text):
    with pytest.raises(InputError, match="--delimiter=, for two, or --decimal=, for one"):
        read(text, numbers=True)
    assert read(text, numbers=True, decimal=",")[1] == [[line] for line in text.split() if line != "weight"]


def test_two_columns_of_whole_numbers_are_read_once_anything_shows_it(read):
    for text, options in [("x,y\n1,5\n", {}), ("1,5\n", {"delimiter": ","}), ("1,5\n", {"decimal": "."})]:
        assert read(text, numbers=True, **options)[1] == [["1", "5"]]
    assert read("1,5\n2,50\n", numbers=True)[1] == [["1", "5"], ["2", "50"]]
    assert read("1,5\n2,-5\n", numbers=True)[1] == [["1", "5"], ["2", "-5"]]


def test_single_spaces_keep_the_empty_cells_between_them(read):
    assert read("a b c\n1  3\n4 5 6\n", delimiter="space")[1] == [["1", "", "3"], ["4", "5", "6"]]


def test_a_quoted_cell_after_a_space_keeps_its_delimiter(read):
    assert read('1, "a, b"\n2, "c, d"\n')[1] == [["1", "a, b"], ["2", "c, d"]]


def test_quotes_keep_the_spaces_that_padding_drops(read):
    assert read('a, b\n1, " x "\n2,  y \n')[1] == [["1", " x "], ["2", "y"]]


def test_a_long_cell_is_read_and_the_csv_modules_limit_is_left_alone(read):
    limit = csv.field_size_limit()
    assert read(f"a,b\n1,{'x' * 2 * limit}\n,\n")[1] == [["1", "x" * 2 * limit]]
    assert csv.field_size_limit() == limit


def test_quotes_in_a_file_that_never_quotes_are_kept(read):
    rows = [["1", '"Weird Al" Live'], ["2", '12" single'], ["3", "x"]]
    assert read("a\tb\n" + "".join("\t".join(row) + "\n" for row in rows))[1] == rows


@pytest.mark.parametrize("delimiter", ",\t")
def test_two_stray_quotes_that_pair_up_are_refused(read, delimiter):
    with pytest.raises(InputError, match="lines 3 to 5 could be one row"):
        read('a,b\n0,w\n1,"x\n2,y\n3,z"\n'.replace(",", delimiter))


@pytest.mark.parametrize("cell", ["x\ny", "Hello\nworld, hi", "x,y\n2,z"])
def test_a_cell_of_several_lines_is_read(read, cell):
    assert read(f'a,b\n0,w\n1,"{cell}"\n')[1] == [["0", "w"], ["1", cell]]


@settings(max_examples=150)
@given(
    rows=st.lists(
        st.lists(st.text('ab1é\ufeff😀 ,;:\t"\r\n', max_size=5), min_size=2, max_size=2), max_size=12
    ),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-16"]),
    chunk_nbytes=st.sampled_from([4, 23, 1000]),
)
def test_reads_what_python_writes_at_any_chunk_size(read, rows, delimiter, quoting, encoding, chunk_nbytes):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([["key", "label"], *rows])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_text, "CHUNK_NBYTES", chunk_nbytes)
        patch.setattr(_open, "_HEAD_CHARACTERS", 20)
        try:
            found = read(text.getvalue().encode(encoding), known_names=["key", "label"])
        except InputError as error:
            # Without regard to quotes, the text must then be a table too.
            lines = filter(str.strip, re.split("[\r\n]", text.getvalue()))
            if "stray quote" in str(error) and {line.count(delimiter) for line in lines} == {1}:
                return
            raise
    assert found[:2] == (["key", "label"], [row for row in rows if "".join(row).strip(" \t")])


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize(
    ("row", "message"),
    [
        (b"1,2,3", "line 45 .* has 3 cell"),
        (b"1", "line 45 .* has 1 cell"),
        (b'1,"open\n2,"x"', "line 45 .* quote"),
        (b"1,\xe9", "line 45 is not utf-8 .* --encoding"),
        (b"1,\0", "line 45 holds a zero byte"),
    ],
)
def test_a_bad_row_is_named_by_its_line(read, line_end, row, message):
    start = "Title\nkey,label\n\n0,é\n" + '1,"two\nlines"\n' * 20
    with pytest.raises(InputError, match=message):
        read((start.encode() + row + b"\n5,6\n").replace(b"\n", line_end), known_names=["key", "label"])


def test_rows_above_a_table_without_a_header_are_never_skipped(read):
    with pytest.raises(InputError, match="line 1 "):
        read("1\n2,3\n4,5\n")


PARQUET = parquet_bytes(pa.table({"a": range(1000)}), write_page_checksum=True)
UNREADABLE = {
    "empty": (b"", {}, "empty"),
    "blank": (b"\xef\xbb\xbf\n \n", {}, "empty"),
    "empty gzip": (gzip.compress(b""), {}, "empty"),
    "open quote": (b'"a,b\n1,2\n', {}, "quote"),
    "cut gzip": (gzip.compress(CLEAN.encode())[:-5], {}, "gzip file is cut short"),
    "cut parquet": (PARQUET[:-20], {}, "Parquet file is cut short"),
    "damaged parquet": (PARQUET[:500] + b"\xff" * 4 + PARQUET[504:], {}, "damaged"),
    "gzipped twice": (gzip.compress(gzip.compress(PARQUET)), {}, "twice"),
    "xlsx": (zip_bytes(), {}, "Excel"),
    "xls": (b"\xd0\xcf\x11\xe0\xa1\xb1", {}, "Excel"),
    "json lines": (b'{"a": 1, "b": 2}\n{"a": 3, "b": 4}\n', {}, "JSON"),
    "web page": (b"<!DOCTYPE html>\n<p>Sign in, please", {}, "web page"),
    "binary": (bytes(range(256)), {}, "not utf-8 text"),
    "utf-32": (CLEAN.encode("utf-32"), {}, "zero byte.*save it as UTF-8"),
    "zeros": (bytes(100), {}, "binary"),
    "unknown encoding": (CLEAN, {"encoding": "klingon"}, "--encoding=klingon"),
    "not a text encoding": (CLEAN, {"encoding": "hex"}, "--encoding=hex"),
    "wrong encoding": (CLEAN, {"encoding": "ascii"}, "line 2 is not ascii"),
    "bad delimiter": (CLEAN, {"delimiter": ""}, "--delimiter"),
}


@pytest.mark.parametrize(("content", "options", "cause"), UNREADABLE.values(), ids=UNREADABLE)
def test_an_unreadable_file_gets_one_line_with_its_path_and_the_cause(read, content, options, cause):
    with pytest.raises(InputError, match=rf"\A.*data: .*{cause}.*\Z"):
        read(content, **options)


@pytest.mark.parametrize(
    ("name", "cause"), [("absent", "no such file"), ("", "a folder"), ("loop", "cannot be read")]
)
def test_a_path_that_is_no_file_is_refused(tmp_path, name, cause):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(InputError, match=cause), open_tabular(tmp_path / name, TextFormat(), Expected()):
        pass


def test_text_can_come_from_a_pipe():
    reader, writer = os.pipe()
    with open(writer, "wb") as file:
        file.write(CLEAN.encode())
    with open(reader, "rb"), open_tabular(f"/dev/fd/{reader}", TextFormat(), Expected()) as table:
        assert [block.columns[0].to_pylist() for block in table.blocks([0])] == [["1", "007", "2"]]


def test_text_that_starts_like_parquet_is_text(read):
    assert read("PAR1,1\nPAR2,2\n")[1] == [["PAR1", "1"], ["PAR2", "2"]]


def test_parquet_columns_keep_their_types_and_may_share_a_name(read):
    table = pa.table([[1, 2], ["x", "y"], [0.5, 1.5]], names=["a", "b.c", "a"])
    assert read(gzip.compress(parquet_bytes(table))) == read(parquet_bytes(table))
    assert read(parquet_bytes(table)) == (["a", "b.c", "a"], [[1, "x", 0.5], [2, "y", 1.5]], "")
