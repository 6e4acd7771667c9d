import concurrent.futures
import gzip
import json
import lzma
import os
import pickle
import struct
import tracemalloc

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxfront import kmeans
from jaxfront._core import _memory
from jaxfront._core._errors import InputError
from jaxfront._io.matrix import _rows
from jaxfront._io.matrix._files import load_npy
from jaxfront.kmeans import open_matrix

X = np.random.default_rng(0).integers(100, size=(20, 3)).astype(np.float32)
TENSOR_NAMES = {
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "uint8": "U8",
    "int8": "I8",
    "float64": "F64",
}
DTYPES = list(TENSOR_NAMES)
TENSOR_NAMES |= {"float8_e4m3fn": "F8_E4M3", "bool": "BOOL"}
pytestmark = pytest.mark.filterwarnings("error")


def save_tensors(path, tensors, **changes):
    header, offset = {"__metadata__": {"format": "pt"}}, 0
    for name, x in tensors.items():
        entry = {"dtype": TENSOR_NAMES[x.dtype.name], "shape": x.shape}
        header[name] = {**entry, "data_offsets": [offset, offset := offset + x.nbytes], **changes}
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + b"".join(x.tobytes() for x in tensors.values()))
    return path


def save(path, x):
    if path.suffix == ".npy":
        np.save(path, x)
    elif path.suffix == ".safetensors":
        save_tensors(path, {"x": x})
    elif path.suffix == ".parquet":
        pq.write_table(pa.table({"v": pa.FixedSizeListArray.from_arrays(x.ravel(), x.shape[1])}), path)
    elif path.suffix == ".csv":
        np.savetxt(path, x, delimiter=",", header="a,b,c", comments="")
    elif path.suffix.endswith("vecs"):
        path.write_bytes(b"".join(struct.pack("<i", len(row)) + row.tobytes() for row in x))
    else:
        path.write_bytes(struct.pack("<II", *x.shape) + x.tobytes())
    return path


def read(path, **options):
    with open_matrix(path, **options) as matrix:
        return matrix[:]


FORMATS = [
    *((suffix, dtype) for suffix in ("npy", "safetensors") for dtype in DTYPES),
    *(("parquet", dtype) for dtype in DTYPES if dtype != "bfloat16"),
    *zip(("fvecs", "bvecs", "ivecs"), ("float32", "uint8", "int32"), strict=True),
    *zip(("fbin", "f16bin", "u8bin", "i8bin"), ("float32", "float16", "uint8", "int8"), strict=True),
    ("npy", ">f8"),
    ("csv", "float64"),
]


@pytest.mark.parametrize(("suffix", "dtype"), FORMATS)
@pytest.mark.parametrize("sharded", [False, True])
def test_any_rows_of_any_format_come_as_stored_or_converted(tmp_path, monkeypatch, suffix, dtype, sharded):
    monkeypatch.setattr(_rows, "PIECE_NBYTES", 50)
    x = X.astype(getattr(ml_dtypes, dtype, dtype))
    for number, part in zip((2, 9, 10), np.split(x, [7, 8]) if sharded else [x], strict=False):
        path = save(tmp_path / f"part-{number}.{suffix}", part)
    with open_matrix(tmp_path if sharded else path) as matrix:
        assert (matrix.shape, matrix.dtype) == (x.shape, x.dtype)
        for rows in (slice(0, 20), slice(7, 8), slice(15, 99), slice(-3, None), slice(5, 2)):
            np.testing.assert_array_equal(matrix[rows], x[rows], strict=True)
        for out in (np.empty((13, 3), np.float32), np.empty((13, 3), np.float64)):
            matrix.read_into(6, out)
            np.testing.assert_array_equal(out, X[6:19])


@pytest.mark.parametrize("array", [X, np.asfortranarray(X), X[:0]])
@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_kind_of_npy_file_is_known_by_its_content(tmp_path, monkeypatch, array, version):
    monkeypatch.setattr(_rows, "PIECE_NBYTES", 5)
    with (tmp_path / "x").open("wb") as file:
        np.lib.format.write_array(file, array, version)
    with open_matrix(tmp_path / "x") as matrix:
        np.testing.assert_array_equal(matrix[3:], array[3:], strict=True)


@pytest.mark.parametrize(("suffix", "dtype"), [("safetensors", ml_dtypes.bfloat16), ("bvecs", np.uint8)])
def test_a_fit_of_a_path_has_the_bits_of_a_fit_of_its_array(tmp_path, suffix, dtype):
    path = save(tmp_path / f"x.{suffix}", X.astype(dtype))
    expected, found = kmeans.fit(X, 3), kmeans.fit(path, 3, chunk_rows=7)
    np.testing.assert_array_equal(found.centroids, expected.centroids, strict=True)
    np.testing.assert_array_equal(kmeans.predict(path, found.centroids), expected.labels)


@pytest.mark.parametrize("name", ["x.npy", "x.fvecs", "x.fbin"])
def test_converting_takes_a_small_buffer_whatever_the_chunk(tmp_path, name):
    x = np.arange(2**21, dtype=np.float32).reshape(-1, 1024)
    out = np.empty(x.shape, np.float64)
    with open_matrix(save(tmp_path / name, x)) as matrix:
        tracemalloc.start()
        matrix.read_into(0, out)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < x.nbytes / 4
    assert (out == x).all()


def test_every_float16_is_converted_as_numpy_does_it(tmp_path):
    x = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(-1, 1024)  # Two rows are not finite.
    out = np.empty(x.shape, np.float32)
    with open_matrix(save(tmp_path / "x.npy", x)) as matrix:
        for row in range(len(x)):
            matrix.read_into(row, out[row : row + 1])
    assert out.tobytes() == x.astype(np.float32).tobytes()


def test_rows_beyond_4_gib_are_found(tmp_path):
    rows = 2**31 + 5
    with (tmp_path / "x.u8bin").open("wb") as file:  # Sparse, so it takes no room.
        file.write(struct.pack("<II", rows, 3))
        file.seek(8 + (rows - 20) * 3)
        file.write(X.astype(np.uint8).tobytes())
    with open_matrix(tmp_path / "x.u8bin") as matrix:
        np.testing.assert_array_equal(matrix[rows - 20 :], X)


@pytest.mark.parametrize("suffix", ["npy", "safetensors", "fbin", "fvecs", "parquet"])
def test_a_file_cut_anywhere_is_refused_at_once(tmp_path, suffix):
    path = save(tmp_path / f"x.{suffix}", X[:2])
    whole = path.read_bytes()
    for nbytes in range(len(whole)):
        if (suffix, nbytes) != ("fvecs", 16):  # That is a whole file of one row.
            path.write_bytes(whole[:nbytes])
            with pytest.raises(InputError, match=rf"x\.{suffix}.*(truncated|cut|empty|no rows)"):
                read(path)


def test_a_header_that_claims_terabytes_is_refused_at_once(tmp_path):
    (tmp_path / "x.fbin").write_bytes(struct.pack("<II", 10**9, 1000) + X.tobytes())
    (tmp_path / "x.fvecs").write_bytes(struct.pack("<i", 2**31 - 1) + X.tobytes())
    (tmp_path / "header.safetensors").write_bytes(struct.pack("<Q", 2**60) + b"{}")
    save_tensors(tmp_path / "shape.safetensors", {"x": X}, shape=[10**12, 3])
    save_tensors(tmp_path / "end.safetensors", {"x": X}, shape=[10**12, 3], data_offsets=[0, 12 * 10**12])
    with (tmp_path / "x.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (10**12, 3)}
        )
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match=rf"{path.name}.*(truncated|damaged)"), open_matrix(path):
            pass


@pytest.mark.parametrize("suffix", ["npy", "fbin"])
def test_a_second_array_in_the_file_is_not_dropped(tmp_path, suffix):
    path = save(tmp_path / f"x.{suffix}", X)
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(InputError, match="bytes after the 20 x 3 float32 values"):
        read(path)


def test_a_vector_of_another_length_is_named(tmp_path):
    (tmp_path / "x.fvecs").write_bytes(np.array([3, 0, 0, 0] * 2 + [7] + [0] * 7, "<i4").tobytes())
    with pytest.raises(InputError, match="row 2 claims 7 values, and row 0 has 3"):
        read(tmp_path / "x.fvecs")


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(("rows", "message"), [(19, "truncated"), (20, "changed")])
def test_a_file_that_is_rewritten_while_open_is_refused(tmp_path, sharded, rows, message):
    path = save(tmp_path / "a.npy", X)
    save(tmp_path / "b.npy", X)
    os.utime(path, (0, 0))
    with open_matrix(tmp_path if sharded else path) as matrix:
        save(path, X[:rows] + 1)
        with pytest.raises(InputError, match=rf"a\.npy was {message}"):
            matrix[0:5]


OTHER_FILES = {
    "x.npy": (lambda file: np.save(file, X[0]), r"shape \(3,\)"),
    "objects.npy": (lambda file: np.save(file, X.astype(object)), "dtype object"),
    "text.npy": (lambda file: file.write(b"1,2\n3,4\n"), "not a .npy file"),
    "x.npz": (lambda file: np.savez(file, X), "npz archive"),
    "x.pkl": (lambda file: pickle.dump(X, file), "a pickle"),
    "x.h5": (lambda file: file.write(b"\x89HDF\r\n\x1a\n"), "HDF5"),
    "x.bvecs.gz": (lambda file: file.write(gzip.compress(b"\2\0\0\0\7")), "x.bvecs.gz is truncated"),
    "x.bin": (lambda file: file.write(X.tobytes()), "binary"),
}


@pytest.mark.parametrize("suffix", ["npy", "safetensors", "parquet", "fvecs", "fbin", "csv"])
def test_any_format_may_be_compressed(tmp_path, suffix):
    (shards := tmp_path / "shards").mkdir()
    for number, part in enumerate((X[:7], X[7:])):
        content = save(tmp_path / f"x.{suffix}", part).read_bytes()
        (shards / f"{number}.{suffix}.xz").write_bytes(lzma.compress(content, preset=0))
    np.testing.assert_array_equal(read(shards), X)


def test_a_count_of_rows_that_looks_like_gzip_is_a_count(tmp_path):
    assert read(save(tmp_path / "x.u8bin", np.ones((0x088B1F, 1), np.uint8))).shape == (0x088B1F, 1)


def test_rows_that_cannot_fit_in_memory_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(_memory, "memory_nbytes", lambda: X.nbytes - 1)
    with pytest.raises(InputError, match="60 values would take at least 240 B"):
        load_npy(str(save(tmp_path / "x.npy", X)))


@pytest.mark.parametrize("name", OTHER_FILES)
def test_a_file_of_anything_else_is_refused(tmp_path, name):
    write, message = OTHER_FILES[name]
    with (tmp_path / name).open("wb") as file:
        write(file)
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "message"),
    [("absent.npy", "absent.npy: No such file"), ("*.npy", "No file matches"), ("", "no shards")],
)
def test_a_missing_file_is_refused(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


def test_an_option_that_means_nothing_for_the_data_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"is a \.npy file, so open_matrix's select= means nothing"):
        read(save(tmp_path / "x.npy", X), select="1")
    with pytest.raises(InputError, match="not a path"):
        read(X, header=True)


def test_a_tensor_is_picked_by_name_unless_it_is_the_only_matrix(tmp_path):
    path = save_tensors(tmp_path / "m.safetensors", {"bias": X[0], "wpe": X[:4], "wte": X + 1})
    np.testing.assert_array_equal(read(path, select="wte"), X + 1)
    for select in (None, "wt"):
        with pytest.raises(InputError, match=r"select= to one of these: 'wte' \[20, 3\], 'wpe' \[4, 3\]\.$"):
            read(path, select=select)
    with pytest.raises(InputError, match=r"'bias' .* has shape \(3,\)"):
        read(path, select="bias")
    with pytest.warns(UserWarning, match="Took 'wte'"):
        np.testing.assert_array_equal(read(save_tensors(tmp_path / "blob", {"bias": X[0], "wte": X})), X)


@pytest.mark.parametrize(
    "change",
    [{"shape": [-20, -3]}, {"shape": "20,3"}, {"data_offsets": [-8, 232]}, {"dtype": "C64"}, {"dtype": 4}],
)
def test_a_damaged_tensor_entry_is_refused(tmp_path, change):
    with pytest.raises(InputError, match=r"damaged|has dtype 'C64'"):
        read(save_tensors(tmp_path / "x.safetensors", {"x": X}, **change))


def test_a_tensor_is_found_among_others_of_any_type(tmp_path):
    eighths = (X % 8).astype(ml_dtypes.float8_e4m3fn)
    tensors = {
        "z": X[0],
        "none": X[0, :0],
        "mask": X[0] > 50,
        "a.weight": eighths,
        "a.weight_scale": X[0, :1],
    }
    path = save_tensors(tmp_path / "m.safetensors", {**tensors, "last": X})
    np.testing.assert_array_equal(read(path, select="last"), X)
    with pytest.raises(InputError, match=r"quantized.* strict=False"):
        read(path, select="a.weight")
    np.testing.assert_array_equal(read(path, select="a.weight", strict=False), eighths, strict=True)


@pytest.mark.parametrize("claimed", [20, 10**9])
def test_a_cropped_benchmark_file_has_the_rows_that_its_name_says(tmp_path, claimed):
    path = tmp_path / "base.1B.u8bin.crop_nb_20"
    path.write_bytes(struct.pack("<II", claimed, 3) + X.astype(np.uint8).tobytes())
    np.testing.assert_array_equal(read(path), X.astype(np.uint8), strict=True)
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(InputError, match="truncated"):
        read(path)


def test_many_shards_hold_no_file_open_and_serve_several_threads(tmp_path):
    for number, row in enumerate(X):
        save(tmp_path / f"{number}.npy", row[None])
    save(tmp_path / "5-empty.npy", X[:0])
    before = len(os.listdir("/dev/fd"))
    with open_matrix(tmp_path) as matrix, concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert len(os.listdir("/dev/fd")) <= before
        for start, rows in enumerate(pool.map(lambda start: matrix[start:], range(20))):
            np.testing.assert_array_equal(rows, X[start:])


def test_shards_of_several_types_lose_no_digit(tmp_path):
    save(tmp_path / "0.npy", X.astype(ml_dtypes.bfloat16))
    save(tmp_path / "1.npy", (X + 0.25).astype(np.float16))
    np.testing.assert_array_equal(read(tmp_path), np.vstack([X, X + 0.25]), strict=True)
    save(tmp_path / "2.npy", np.full((1, 3), 2**53 + 1))
    with pytest.raises(InputError, match="float64 would round"):
        read(tmp_path)


def test_a_folder_s_other_files_are_named_or_refused_and_a_pattern_picks(tmp_path):
    folder = tmp_path / "run[1]"
    folder.mkdir()
    for name in ("_SUCCESS", ".x.npy.crc", "README.md"):
        (folder / name).touch()
    save(folder / "x-0-of-2.npy", X[:5])
    with pytest.raises(InputError, match=r"1 of the 2 shards.* strict=False"):
        read(folder)
    np.testing.assert_array_equal(read(folder, strict=False), X[:5])
    save(folder / "x-1-of-2.npy", X[5:])
    (folder / "ids.txt").touch()
    with pytest.warns(UserWarning, match=r"Left out .*: 'ids.txt'\.$"):
        np.testing.assert_array_equal(read(folder), X)
    save(folder / "y.npy", X[:, :2])
    with pytest.raises(InputError, match=r"y\.npy has 2 columns"):
        read(folder)
    save(folder / "ids.csv", X)
    with pytest.raises(InputError, match="several kinds"):
        read(folder)
    np.testing.assert_array_equal(read(folder / "x-*.npy"), X)
    np.testing.assert_array_equal(read(tmp_path / "**" / "x-*.npy"), X)
