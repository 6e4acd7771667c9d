import numpy as np
import optax
import pytest

from jaxfront import embedding
from jaxfront._core._errors import InputError
from jaxfront._io.matrix import _saved_table
from jaxfront._io.matrix._open import open_matrix
from jaxfront._io.store import _table_file


@pytest.fixture
def table():
    return embedding.Table(dim=3, cache_rows=128, optimizer=optax.adagrad(0.1))


def test_the_rows_are_those_of_a_dictionary_after_each_save(table, tmp_path, monkeypatch):
    monkeypatch.setattr(_saved_table, "_BUCKET_NBYTES", 200)
    monkeypatch.setattr(_table_file, "_BLOCK_NBYTES", 1000)
    random, expected = np.random.default_rng(0), {}
    pool = random.integers(-(2**63), 2**63 - 1, 150)
    for count in (120, 10, 10, 10):
        for feature in ("user", "item"):
            ids, rows = random.choice(pool, count, replace=False), random.random((count, 3), np.float32)
            table.write({feature: ids}, {feature: rows})
            expected |= {(feature, id): row for id, row in zip(ids.tolist(), rows, strict=True)}
        gone = random.choice(pool, 5, replace=False)
        table.delete({"item": gone})
        expected = {key: row for key, row in expected.items() if key[0] != "item" or key[1] not in gone}
        table.save(tmp_path, incremental=True)
        for select, features in (
            (None, {"user", "item"}),
            ("user", {"user"}),
            (["user", "item"], {"user", "item"}),
        ):
            keys = sorted(key for key in expected if key[0] in features)
            with open_matrix(tmp_path, select=select) as matrix:
                names = np.take(matrix.feature_names, matrix.features)
                assert list(zip(names, matrix.ids, strict=True)) == keys
                np.testing.assert_array_equal(
                    matrix[:], np.stack([expected[key] for key in keys]), strict=True
                )
    assert len(_table_file.TableFile(tmp_path).parts) > 4


def test_a_later_save_leaves_an_open_table_as_it_was(table, tmp_path):
    table.write(np.arange(4), np.ones((4, 3), np.float32))
    table.save(tmp_path)
    with open_matrix(tmp_path) as matrix:
        table.write(np.arange(9), np.zeros((9, 3), np.float32))
        table.save(tmp_path)
        np.testing.assert_array_equal(matrix[:], np.ones((4, 3)))


def test_a_key_that_is_only_counted_has_no_row(tmp_path):
    table = embedding.Table(dim=3, cache_rows=128, optimizer=optax.adagrad(0.1), min_count=2)
    table.lookup(np.array([5, 9, 5, 1, 1]))
    table.save(tmp_path)
    with open_matrix(tmp_path) as matrix:
        assert matrix.ids.tolist() == [1, 5]
        np.testing.assert_array_equal(matrix[:], table.read(matrix.ids))


def test_an_empty_table_has_no_rows(table, tmp_path):
    table.save(tmp_path)
    with open_matrix(tmp_path) as matrix:
        assert matrix[:].shape == (0, 3)


def test_an_unknown_feature_and_an_altered_row_are_refused(table, tmp_path):
    table.write({"item": np.arange(4)}, {"item": np.ones((4, 3), np.float32)})
    table.save(tmp_path)
    with (
        pytest.raises(InputError, match=r"no feature 'items'.*: 'item'\."),
        open_matrix(tmp_path, select="items"),
    ):
        pass
    (rows,) = tmp_path.glob("*.npy")
    rows.write_bytes(rows.read_bytes().replace(np.float32(1).tobytes(), np.float32(2).tobytes(), 1))
    with pytest.raises(InputError, match="checksum"), open_matrix(tmp_path):
        pass
