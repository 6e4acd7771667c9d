"""Which checkpoints a table may replace."""

import gc
import json

import numpy as np
import optax
import pytest

from jaxfront import embedding
from jaxfront._io.store._document import read_document, write_document
from jaxfront._io.store._table_file import FORMAT
from tests.embedding.optimizers import ADAM, SGD


@pytest.fixture(autouse=True)
def collect_only_this_test_s_garbage():
    """A save that meets a twin runs the collector, which would walk all that earlier tests have left."""
    gc.freeze()
    yield
    gc.unfreeze()


def restore(path, **options):
    return embedding.Table.restore(path, cache_rows=128, **options)


@pytest.fixture
def filled(make_table):
    def make(features=("user",), steps=0, **options):
        table = make_table(**options)
        table.lookup({name: [1, 2] for name in features})
        for _ in range(steps):
            table.update(table.lookup({features[0]: [1]}), np.ones((128, table.dim)))
        return table

    return make


@pytest.mark.parametrize(
    "other",
    [
        {"dim": 300, "optimizer": ADAM},
        {"seed": 1, "steps": 2},
        {"features": ["item"], "steps": 2},
        {"optimizer": optax.sgd(0.123), "steps": 2},
        {"steps": 1},
        {"features": []},
    ],
)
def test_another_table_s_checkpoint_is_replaced_only_on_request(filled, tmp_path, other):
    filled(steps=2).save(tmp_path, extra="first")
    table, before = filled(**other), {path: path.read_bytes() for path in tmp_path.iterdir()}
    for incremental in (False, True):
        with pytest.raises(ValueError, match=r"another table.*dim 4.*'user'.*step 2.*overwrite=True"):
            table.save(tmp_path, incremental=incremental)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    table.save(tmp_path, overwrite=True)
    table.lookup({"user": [9]})
    table.save(tmp_path, extra="second")
    assert restore(tmp_path, optimizer=other.get("optimizer", SGD)).extra == "second"


def test_two_tables_that_start_alike_do_not_share_a_folder(filled, tmp_path):
    users, items = filled(), filled()
    users.save(tmp_path / "filled")
    with pytest.raises(ValueError, match="another table"):
        items.save(tmp_path / "filled")

    def run(ids):
        table = filled([])
        table.save(tmp_path / f"empty{ids}")
        table.lookup(ids)
        table.save(tmp_path / "empty")

    run(1)
    with pytest.raises(ValueError, match="another table"):
        run(2)


def test_a_script_that_is_run_again_replaces_its_checkpoints(filled, tmp_path):
    for new_id in (3, 4):
        table = filled(steps=1)
        table.save(tmp_path, extra=new_id)
        table.lookup({"user": [new_id]})
        table.save(tmp_path, incremental=True)
    assert restore(tmp_path, optimizer=SGD).ids("user").tolist() == [1, 2, 4]


def test_checkpoints_of_version_1_are_told_apart_by_their_options(filled, tmp_path):
    def saved_then(name, table):
        table.save(tmp_path / name)
        content = read_document(tmp_path / name / "checkpoint.json", FORMAT)
        del content["origin"]
        write_document(tmp_path / name / "checkpoint.json", FORMAT._replace(version=1), content)

    for name, options in {"best": {}, "last": {"steps": 1}, "again": {}, "items": {"features": "i"}}.items():
        saved_then(name, filled(**options))
    filled().save(tmp_path / "again")
    resumed = restore(tmp_path / "last", optimizer=SGD)
    resumed.save(tmp_path / "best")
    for table, name in [(resumed, "items"), (filled(), "last")]:
        with pytest.raises(ValueError, match="another table"):
            table.save(tmp_path / name)


def test_a_restored_table_replaces_what_its_original_saved(filled, tmp_path):
    original = filled(steps=1)
    original.save(tmp_path / "best")
    original.lookup({"user": [3]})
    original.save(tmp_path / "last")
    changed = restore(tmp_path / "best", optimizer=SGD, seed=5, min_count=2)
    for table in (changed, original):
        table.save(tmp_path / "last")
        assert len(restore(tmp_path / "last", optimizer=SGD)) == len(table)
    changed.save(tmp_path / "best")
    del original, changed, table
    restore(tmp_path / "best", optimizer=SGD, seed=6).save(tmp_path / "best")
    assert json.loads((tmp_path / "best/checkpoint.json").read_text())["seed"] == 6
