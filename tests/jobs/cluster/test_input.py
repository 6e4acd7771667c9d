"""The files that `jaxfront cluster` reads beside its data."""

import gzip
import io

import numpy as np
import pytest

from jaxfront._core._errors import InputError
from jaxfront._jobs.cluster._input import open_input
from jaxfront._jobs.cluster._options import ClusterOptions


@pytest.fixture
def read(tmp_path):
    np.save(tmp_path / "x.npy", np.eye(2))

    def read(flag, content, name="beside", **flags):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        flags |= {"data": str(tmp_path / "x.npy"), "k": "2", flag: str(tmp_path / name)}
        with open_input(ClusterOptions(**flags)) as found:
            return (found.weights if flag == "weights" else found.codebooks[0]).tolist()

    return read


@pytest.mark.parametrize(
    ("flag", "text", "name", "value", "expected"),
    [
        ("weights", "0,5\n1,25\n", "delimiter", ";", [0.5, 1.25]),
        ("weights", "Gewicht\n0,5\n1,25\n", "delimiter", ";", [0.5, 1.25]),
        ("weights", "a,b\n3,4\n5,6\n", "weights_select", "b", [4, 6]),
        ("init", "1.234;5\n6;7\n", "decimal", ",", [[1234, 5], [6, 7]]),
        ("init", "0;1\n2;3\n", "header", False, [[0, 1], [2, 3]]),
    ],
)
def test_the_flag_that_a_message_names_settles_it(read, flag, text, name, value, expected):
    with pytest.raises(InputError, match=f"--{flag}.*--{name}"):
        read(flag, text)
    assert read(flag, text, **{name: value}) == expected


def test_a_clear_file_is_read_on_its_own_terms(read):
    assert read("weights", "0.5\n2\n", header=True, decimal=",") == [0.5, 2]
    np.save(file := io.BytesIO(), [0.5, 2])
    assert read("weights", gzip.compress(file.getvalue()), "w.npy.gz") == [0.5, 2]
