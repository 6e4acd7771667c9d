"""A header that claims more than its file holds, or a size that cannot fit, gets one line and status 2."""

import gzip
import io
import json
import re
import shutil
import struct
from pathlib import Path
from unittest import mock

import numpy as np
import optax
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxfront import embedding, kmeans
from jaxfront._core import _memory
from jaxfront._io.store._document import read_document, write_document
from jaxfront._io.store._table_file import FORMAT
from tests.tiny_model import save

HUGE = 10**12


def npy(dtype, *shape):
    header = {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    return file.getvalue() + bytes(64)


def safetensors():
    text = json.dumps({"x": {"dtype": "F32", "shape": [HUGE, 1], "data_offsets": [0, 4 * HUGE]}}).encode()
    return struct.pack("<Q", len(text)) + text + bytes(64)


def parquet():
    """In the footer, the file's count of 1,000 rows comes before those of its row group."""
    pq.write_table(pa.table({"x": [0.0] * 1000}), file := io.BytesIO())
    return file.getvalue().replace(b"\x16\xd0\x0f", b"\x16\xd0\x7f", 1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sizes")
    files = {
        "x.npy": npy("<f4", HUGE, 4),
        "x.npy.gz": gzip.compress(npy("<f4", HUGE, 4)),
        "ids.npy": npy("<i8", HUGE),
        "x.fbin": struct.pack("<II", 2**32 - 1, 2**32 - 1) + bytes(64),
        "x.fvecs": struct.pack("<i", 2**31 - 1) + bytes(64),
        "x.safetensors": safetensors(),
        "long.safetensors": struct.pack("<Q", HUGE) + b"{}",
        "x.parquet": parquet(),
        "ids.txt": b"id\n1\n2\n",
        "prompts.txt": b"".join(b"%d\n" % number for number in range(64)),
        "long.txt": gzip.compress(b"a\n" * 300_000),
    }
    for name, content in files.items():
        (folder / name).write_bytes(content)
    np.save(folder / "good.npy", np.eye(600, dtype=np.int8))
    save(folder / "model")
    for name in ("cut", "altered"):
        shutil.copytree(Path(__file__).parents[1] / "released/e336510/table_incremental", folder / name)
    next((folder / "cut").glob("*-rows.npy")).write_bytes(b"")
    manifest = read_document(folder / "altered" / "checkpoint.json", FORMAT)
    manifest["parts"][0]["length"] = HUGE
    write_document(folder / "altered" / "checkpoint.json", FORMAT, manifest)
    return folder


@pytest.fixture
def one_mebibyte(monkeypatch):
    monkeypatch.setattr(_memory, "memory_nbytes", lambda: 1 << 20)


@pytest.mark.usefixtures("one_mebibyte")
@pytest.mark.parametrize(
    ("command", "cause"),
    [
        *((f"cluster --k=1 --data=x.{kind}", "truncated") for kind in ("npy", "npy.gz", "fbin", "fvecs")),
        *((f"cluster --k=1 --data={name}.safetensors", "truncated") for name in ("x", "long")),
        ("cluster --k=1 --data=x.parquet", "claims 8,168 rows"),
        ("cluster --k=1 --data=cut", "truncated"),
        ("cluster --k=1 --data=altered", "claims 1,000,000,000,000 keys"),
        ("cluster --k=1 --data=good.npy --weights=ids.npy", "truncated"),
        ("cluster --data=good.npy --init=x.npy", "truncated"),
        ("replay --trace=ids.npy", "claims 1,000,000,000,000 ids"),
        ("cluster --k=600 --data=good.npy", "memory.*smaller k"),
        (f"replay --trace=ids.txt --cache_rows={1000 * HUGE}", "memory.*--cache_rows"),
        ("replay --flagfile=long.txt", "memory"),
        ("collective fit --data=long.txt", "memory"),
        ("generate --model=model --prompts=long.txt", "memory"),
        (
            f"generate --model=model --prompts=prompts.txt --batch_size=99 --max_tokens={HUGE} --ignore_eos",
            "memory.*--batch_size or --max_tokens",
        ),
    ],
)
def test_the_command_refuses_it_before_a_workdir_is_made(jaxfront, folder, monkeypatch, command, cause):
    monkeypatch.chdir(folder)
    outcome = jaxfront(*command.split())
    (line,) = outcome.err.splitlines()
    assert outcome.status == 2
    assert re.search(cause, line)
    assert not (folder / "runs").exists()


@pytest.mark.usefixtures("one_mebibyte")
def test_a_cache_that_need_not_fill_gets_only_a_warning():
    with pytest.warns(UserWarning, match="once full, would take"):
        table = embedding.Table(64, cache_rows=1 << 14, optimizer=optax.sgd(1.0), implementation="cpu")
    assert table.cache_rows == 1 << 14


@pytest.mark.usefixtures("one_mebibyte")
def test_the_libraries_refuse_it(tmp_path, monkeypatch):
    monkeypatch.setattr(_memory, "mmap", mock.MagicMock(**{"mmap.side_effect": OSError}))  # Not granted
    with pytest.raises(ValueError, match="smaller cache_rows or dim") as refusal:
        embedding.Table(64, cache_rows=1 << 20, optimizer=optax.sgd(1.0), implementation="cpu")
    assert isinstance(refusal.value, MemoryError)
    with pytest.raises(ValueError, match=r"rows of 4,096 values.*smaller dim"):
        embedding.Table(4096, cache_rows=128, optimizer=optax.sgd(1.0))
    np.save(path := tmp_path / "x.npy", np.zeros((1000, 600), np.float32))
    for k, options, remedy in [
        (1000, {}, "smaller k"),
        (1, {"sample_rows": 900}, "fewer sample_rows"),
        (1, {"chunk_rows": 900}, "smaller chunk_rows"),
    ]:
        with pytest.raises(ValueError, match=remedy):
            kmeans.fit(path, k, **{"chunk_rows": 100} | options)
