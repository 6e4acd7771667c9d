import ast
import dataclasses
import logging
import os
import pathlib
import re

import jax
import numpy as np
import pytest
from sklearn import metrics

from experiments import criteo, criteo_generated, dlrm, dlrm_metrics

pytestmark = pytest.mark.usefixtures("unoptimised")

ROWS = 30_000


@pytest.fixture(autouse=True)
def ordinary_promotion():
    """Optax's Adam mixes its integer count with floats."""
    with jax.numpy_dtype_promotion("standard"):
        yield


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    path = str(tmp_path_factory.mktemp("clicks") / "generated.tsv.gz")
    return path, *criteo_generated.write(path, ROWS)


@pytest.mark.slow
def test_the_model_learns_the_planted_signal_and_compiles_only_at_first(log, caplog, monkeypatch):
    """Not for other ids, nor evictions, nor the short last batch. Large batches spare at least the model."""
    path, labels, logits = log
    trainers, compiled = [], []

    class Watched(dlrm.Trainer):
        def train(self, batches):
            trainers.append(self)
            with jax.log_compiles(), caplog.at_level(logging.WARNING):
                for count in super().train(batches):
                    compiled.append(re.findall(r"Compiling (?:jit\()?(\w+)", caplog.text))
                    caplog.clear()
                    yield count

    monkeypatch.setattr(dlrm, "Trainer", Watched)
    results = dlrm.run(dlrm.Options(data=[path], cache_rows=8192, dim=8))
    assert "dense_step" in compiled[0]
    assert compiled[1:] == [[]] * 105
    assert (results["rows"], results["held_out_rows"], results["steps"]) == (27_000, 3000, 106)
    assert 0.7 < results["auc"] < dlrm_metrics.auc(labels[9::10], logits[9::10])
    assert results["log_loss"] < results["constant_log_loss"] - 0.05

    (rows,) = criteo.batches(criteo.read(path), ROWS)
    trained = rows.take(np.arange(ROWS) % 10 != 9)
    assert results["ids"] == sum(
        len(set(ids[has])) for ids, has in zip(trained.ids.T, trained.has_id.T, strict=True)
    )
    assert results["bytes_to_cache"] > results["bytes_to_host"] > results["evictions"] > 0
    assert 0 < results["stalled_seconds"] < results["seconds"]
    assert f"AUC {results['auc']:.4f}" in dlrm.summary(results)

    list(trainers[0].train(criteo.batches([rows.take(slice(2100))], 2048)))
    counts = [(names.count("_vectors"), names.count("dense_step")) for names in compiled[106:]]
    assert counts == [(1, 1), (1, 0)]


def test_the_files_are_checked_before_training(log, tmp_path, monkeypatch):
    monkeypatch.setattr(dlrm, "Trainer", None)
    options = dlrm.Options(data=[log[0]], test_data=[str(tmp_path / "absent")])
    with pytest.raises(criteo.BadLog, match="absent cannot be read"):
        dlrm.run(options)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(criteo.BadLog, match="only once"):
        dlrm.run(dataclasses.replace(options, data=[str(tmp_path / "pipe")], epochs=2))


def test_the_metrics_are_scikit_learn_s():
    random = np.random.default_rng(0)
    labels = random.integers(2, size=500)
    logits = (labels + random.normal(size=500)).round(1)
    assert dlrm_metrics.auc(labels, logits) == pytest.approx(metrics.roc_auc_score(labels, logits))
    assert dlrm_metrics.log_loss(labels, logits) == pytest.approx(
        metrics.log_loss(labels, 1 / (1 + np.exp(-logits)))
    )
    assert dlrm_metrics.constant_log_loss(labels) == pytest.approx(
        metrics.log_loss(labels, np.full(500, labels.mean()))
    )
    assert np.isnan(dlrm_metrics.auc(labels * 0, logits))


def test_only_the_public_interface_is_used():
    folder = pathlib.Path(dlrm.__file__).parent
    source = "\n".join(path.read_text() for path in [*folder.glob("dlrm*.py"), *folder.glob("criteo*.py")])
    assert re.findall(r"(?m)^\s*(?:from|import) jaxfront.*", source) == ["from jaxfront import embedding"]
    attributes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute)]
    assert {ast.unparse(node.value) for node in attributes if node.attr.startswith("_")} == {"self"}
