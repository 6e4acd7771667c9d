import numpy as np
import pytest

from jaxfront._errors import InputError
from jaxfront.io._matrix import open_matrix

X = np.arange(60, dtype=np.float32).reshape(20, 3)


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "x.npy", X)
    return tmp_path / "x.npy"


@pytest.mark.parametrize("array", [X, np.asfortranarray(X), X.astype(">f8"), X.astype(np.uint8), X[:0]])
@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_slices_of_a_file_are_slices_of_its_array(path, array, version):
    with path.open("wb") as file:
        np.lib.format.write_array(file, array, version)
    with open_matrix(path) as matrix:
        assert (matrix.shape, matrix.dtype) == (array.shape, array.dtype)
        for rows in (slice(0, 20), slice(7, 8), slice(15, 99)):
            np.testing.assert_array_equal(matrix[rows], array[rows])


@pytest.mark.parametrize(("nbytes", "message"), [(-1, "truncated"), (40, "header"), (0, "not a .npy file")])
def test_a_truncated_file_is_refused(path, nbytes, message):
    path.write_bytes(path.read_bytes()[:nbytes])
    with pytest.raises(InputError, match=message), open_matrix(path):
        pass


def test_a_file_that_shrinks_while_open_is_refused(path):
    with open_matrix(path) as matrix:
        path.write_bytes(path.read_bytes()[:-4])
        with pytest.raises(InputError, match="truncated"):
            matrix[10:20]


@pytest.mark.parametrize(("array", "message"), [(X[0], "shape"), (X.astype(object), "dtype object")])
def test_a_file_of_anything_else_is_refused(path, array, message):
    np.save(path, array)
    with pytest.raises(InputError, match=message), open_matrix(path):
        pass


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"absent\.npy: No such file"), open_matrix(tmp_path / "absent.npy"):
        pass
