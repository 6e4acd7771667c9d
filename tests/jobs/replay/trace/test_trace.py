import bz2
import gzip
import io
import lzma
import os
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spelling
from jaxfront._jobs.replay.trace import _read
from jaxfront._jobs.replay.trace._read import TraceFormat, read_trace
from jaxfront._run.options._flags import as_flag

RANKS = np.random.default_rng(0).zipf(1.1, 3000) % 900
IDS = np.array([0, -1, 2**63 - 1, -(2**63), 2**53 + 1, *range(5, 900)])[RANKS]
LINES = "".join(f"{i}\n" for i in IDS)
COMPRESSORS = {
    "plain": bytes,
    "gzip": gzip.compress,
    "xz": lzma.compress,
    "bzip2": bz2.compress,
    "zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
}


@pytest.fixture
def read(tmp_path):
    def read(content, max_requests=None, **form):
        (tmp_path / "trace").write_bytes(content.encode() if isinstance(content, str) else content)
        with spelling(as_flag):
            return read_trace(tmp_path / "trace", TraceFormat(**form), max_requests)

    return read


def ids_of(trace):
    assert len(set(trace.ids)) == len(trace.ids)
    return trace.ids[trace.requests].tolist()


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def parquet(**columns):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file)
    return file.getvalue()


def rows(pattern):
    return "".join(pattern.format(id=i, n=n) for n, i in enumerate(IDS))


FORMS = {
    "lines": LINES.encode(),
    "npy": npy(IDS),
    "raw": IDS.astype("<i8").tobytes(),
}


@pytest.mark.parametrize("compressor", COMPRESSORS)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_ids_under_every_compression(read, form, compressor):
    options = {"dtype": "int64", "byte_order": "little"} if form == "raw" else {}
    compress, data = COMPRESSORS[compressor], FORMS[form]
    joined = compress(data[:1001]) + compress(data[1001:])
    assert ids_of(read(joined, **options)) == IDS.tolist()
    assert ids_of(read(joined, 100, **options)) == IDS[:100].tolist()
    if compressor != "plain":
        with pytest.raises(InputError, match=f"trace: this {compressor} file is cut short"):
            read(compress(data)[:-9], **options)


SAVED = {
    "header": "id\n" + LINES,
    "any header": "Page Number\n" + LINES,
    "crlf and blank rows": LINES.replace("\n", "\r\n\r\n"),
    "no last line end": LINES.strip(),
    "aligned": rows("{id:>22}\n"),
    "spaces on some lines": LINES.replace("5\n", "5 \n"),
    "quoted": rows('"{id}"\n'),
    "mark": ("id\n" + LINES).encode("utf-8-sig"),
    "utf-16": LINES.encode("utf-16"),
    "utf-16, big-endian": ("\ufeff" + LINES).encode("utf-16-be"),
    "semicolons": "größe;Item ID\n" + rows("{n},5;{id}\n"),
    "index": ",page\n" + rows("{n},{id}\n"),
    "tabs": "time\t KEY \n" + rows("{n}\t{id}\n"),
    "colons": "time::id\n" + rows("{n}::{id}\n"),
    "title": "Requests of May\n\ntime,id\n" + rows("{n},{id}\n"),
    "title above one column": "Requests of May\nExported: 2024-05-31\n\nid\n" + LINES,
    "title with a comma above one column": "Requests, May\nid\n" + LINES,
    "excel's delimiter line": "sep=,\nid\n" + LINES,
    "comments": "# Requests of May\n# one to a line\n" + LINES,
    "parquet": parquet(time=np.arange(len(IDS)), id=IDS),
    "big-endian npy": npy(IDS.astype(">i8")),
    "unsigned npy": npy(IDS.view(np.uint64)),
    "unsigned text": "".join(f"{i}\n" for i in IDS.view(np.uint64)),
    "npy of steps": npy(IDS.reshape(-1, 30)),
    "npy by column": npy(np.asfortranarray(IDS.reshape(-1, 30))),
}


@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them(read, form):
    assert ids_of(read(SAVED[form])) == IDS.tolist()


def test_a_column_is_chosen_by_name_or_position(read):
    assert ids_of(read("user,page\n" + rows("{n},{id}\n"), id_column="Page")) == IDS.tolist()
    assert ids_of(read(rows("{n} {id} 9\n"), id_column="2", delimiter="space")) == IDS.tolist()


def test_ids_that_are_not_plain_integers_are_compared_as_text(read):
    trace = read("id\n7\n007\n7\n7.0\n/index.html\n007\n")
    assert trace.requests.tolist() == [0, 1, 0, 2, 3, 1]
    assert read(f"-1\n{2**64 - 1}\n-1\n").requests.tolist() == [0, 1, 0]


def test_a_title_above_one_column_of_text_is_no_request(read):
    assert read("Requests of May\nKey\n007\n/a\n007\n").requests.tolist() == [0, 1, 0]
    assert read("Requests, May\nid\nGET /a\nGET /b\nGET /a\n").requests.tolist() == [0, 1, 0]


def test_a_pipe_is_read_whole(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")

    def write():
        with open(path, "wb", buffering=0) as pipe:
            for byte in lzma.compress(FORMS["npy"]):
                pipe.write(bytes([byte]))

    writer = threading.Thread(target=write)
    writer.start()
    assert ids_of(read_trace(path)) == IDS.tolist()
    writer.join()


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(
    ("kind", "ids"),
    [
        *((kind, RANKS) for kind in ("i2", "i4", "i8")),
        *((kind, RANKS - 5) for kind in ("i4", "i8")),
        *((kind, RANKS * 20_011) for kind in ("i4", "i8")),
        ("i8", RANKS * 3**27),
    ],
)
def test_the_type_of_raw_integers_is_read_where_the_bytes_prove_it(read, kind, order, ids):
    trace = read(ids.astype(order + kind).tobytes())
    assert ids_of(trace) == ids.tolist()
    assert f"{np.dtype(kind)}, {'big' if order == '>' else 'little'}-endian" in trace.source


@pytest.mark.parametrize("kind", ["int32", "int64"])
def test_hashed_ids_have_a_width_but_no_byte_order(read, kind):
    ids = np.frombuffer(np.random.default_rng(0).bytes(7200), kind)[RANKS]
    data = ids.astype(ids.dtype.newbyteorder(">")).tobytes()
    trace = read(data)
    assert ids_of(trace) == ids.byteswap().tolist()
    assert trace.requests.tolist() == read(ids.tobytes()).requests.tolist()
    settled = read(data, dtype=kind, byte_order="big")
    assert (ids_of(settled), settled.notes) == (ids.tolist(), ())


NOISE = np.random.default_rng(0).bytes(14_400)
REFUSED = {
    "ids that never repeat": (NOISE, "ambiguous.*--dtype"),
    "two ids packed in one": ((RANKS + 1 | RANKS[::-1] + 2000 << 32).tobytes(), "ambiguous.*--dtype"),
    "records": (np.stack([np.arange(3000) + 900, RANKS, RANKS * 0 + 4096], 1).tobytes(), "--dtype"),
    "uuids": (np.frombuffer(NOISE, "V16")[RANKS].tobytes(), "--dtype"),
    "too few to tell": ((RANKS[:9] % 100).tobytes(), "ambiguous.*--dtype"),
    "ids and zeros in turn": (np.stack([RANKS + 1, RANKS * 0], 1).tobytes(), "ambiguous.*--dtype"),
    "utf-16 with no mark": (LINES.encode("utf-16-be"), "--encoding"),
    "utf-32": (LINES.encode("utf-32"), "save it as UTF-8"),
    "windows-1252": (("größe;id\n" + rows("{n};{id}\n")).encode("cp1252"), "--encoding"),
    "numbered requests": ("id,page\n" + rows("{n},{id}\n"), "no id in 'id' repeats.*--id_column"),
    "a total": ("id\n" + LINES + "Total\n", "row of totals"),
    "npy of records": (npy(np.stack([np.arange(3000), IDS], 1)), "column 1 .* never falls"),
    "zeros": (bytes(800), "--dtype"),
    "raw cut short": (RANKS.tobytes()[:-4], "not a whole number of int64"),
    "empty": (b"", "empty"),
    "empty and compressed": (bz2.compress(b""), "empty"),
    "only a header": ("id\n", "no rows"),
    "empty npy": (npy(IDS[:0]), "no ids"),
    "float npy": (npy(IDS.astype(float)), "float64"),
    "object npy": (npy(IDS.astype(object)), "object"),
    "npy header cut short": (FORMS["npy"][:40], "header"),
    "npy cut short": (FORMS["npy"][:-8], "claims 3,000 ids and it holds 2,999"),
    "npy that claims a petabyte": (
        FORMS["npy"].replace(b"3000,), }" + b" " * 11, b"3" * 15 + b",), }"),
        "claims",
    ),
    "two npys": (FORMS["npy"] * 2, "more than its header"),
    "which column": ("a,b\n1,2\n3,4\n", "--id_column.*'a'.*'b'"),
    "missing id": ("time,id\n1,5\n2,\n", "line 3 has no id"),
    "ragged": ("time,id\n1,5\n2\n3,6\n", "line 3"),
    "spaces between columns": (rows("{n} {id}\n"), "--delimiter=space"),
    "one line of ids": (LINES.replace("\n", " "), "one id on a line"),
    "rounded by a spreadsheet": ("id\n5\n9.22337E+18\n", "rounded"),
    "damaged text": (LINES[:900] + "\0" + LINES[900:], "line .* zero byte"),
    "compressed twice": (gzip.compress(lzma.compress(NOISE)), "twice"),
    "zip": (b"PK\x03\x04" + NOISE, "zip"),
    "json": ('{"id": 1}\n{"id": 2}\n', "JSON"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_or_ambiguous_file_is_refused_with_its_cause(read, case):
    content, cause = REFUSED[case]
    with pytest.raises(InputError, match=f"trace: .*{cause}"):
        read(content)


@pytest.mark.parametrize("form", FORMS)
def test_a_trace_too_long_for_memory_is_refused_and_its_start_is_not(read, monkeypatch, form):
    monkeypatch.setattr(_read, "memory_nbytes", lambda: 32_000)
    content = RANKS.tobytes() if form == "raw" else FORMS[form]
    with pytest.raises(InputError, match=r"over 1,000 requests.*--max_requests"):
        read(content)
    assert len(read(content, 1000).requests) == 1000


@pytest.mark.parametrize("first", ["home,", "#tag,", "home,5,"])
def test_a_first_row_with_gaps_is_no_title(tmp_path, first):
    (tmp_path / "trace").write_text(f"{first}\np1,5\np2,3\np1,4\n")
    found = read_trace(tmp_path / "trace", TraceFormat(id_column="1", header=False))
    assert len(found.requests) == 4


def test_text_is_not_read_as_raw_integers(read):
    with pytest.raises(InputError, match=r"this is text.*leave --dtype out"):
        read(LINES, dtype="uint8")


@pytest.mark.parametrize("suffix", ["csv", "parquet", "npy", "bin"])
def test_a_folder_of_shards_is_one_trace(tmp_path, suffix):
    for number, ids in zip((1, 2, 10), np.split(RANKS, [2000, 2990]), strict=True):
        text = "id\n" + "".join(f"{i}\n" for i in ids)
        forms = {"csv": text.encode(), "parquet": parquet(id=ids), "npy": npy(ids)}
        (tmp_path / f"day-{number}.{suffix}").write_bytes(forms.get(suffix, ids.astype(">i4").tobytes()))
    assert ids_of(read_trace(tmp_path)) == RANKS.tolist()
    for most in (2000, 2500):
        assert ids_of(read_trace(tmp_path / "day-*", max_requests=most)) == RANKS[:most].tolist()


@pytest.mark.parametrize(("header", "index"), [("timestamp", ""), (",size_bytes", "0,")])
def test_the_only_column_is_no_trace_if_it_is_named_like_something_else(read, header, index):
    text = f"{header}\n{index}7\n{index}8\n"
    with pytest.raises(InputError, match=r"not taken for the ids; set --id_column"):
        read(text)
    assert ids_of(read(text, id_column=header.strip(","))) == ids_of(read("value\n7\n8\n")) == [7, 8]
