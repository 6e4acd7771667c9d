"""Reruns a finished run from its stored flags, and compares."""

import dataclasses
import filecmp
import shutil
import tempfile

import optax

from jaxfront import determinism, embedding
from jaxfront._errors import InputError
from jaxfront.determinism._diff import Comparison, Difference
from jaxfront.determinism._digest import hex_digest
from jaxfront.runs._options import TrainOptions
from jaxfront.runs._progress import say
from jaxfront.runs._train import read_data, table_digest, train
from jaxfront.runs._workdir import Workdir

# The results that are decided by the flags and the data. The others describe speed.
_REPEATABLE = ("auc", "recall", "popularity_auc", "popularity_recall", "inertia", "table_digest")


def verify(workdir: Workdir, *, data_path: str | None = None) -> Comparison:
    """Writes nothing in `workdir`. The rerun has a temporary folder, which is kept if it differs."""
    source = workdir.description()["input"]
    results = workdir.stored_results()
    if results is None:
        raise InputError(
            f"The run in {workdir.path} is not finished. Finish it with: "
            f"jaxfront train --workdir={workdir.path} --flagfile={workdir.flags}"
        )
    for path in (workdir.fingerprints, workdir.clusters):
        if not path.exists():
            raise InputError(f"{path} is missing, so the run cannot be checked. Use an intact copy.")
    options = workdir.stored_options(TrainOptions)
    stored_table = _checkpoint_digest(workdir)
    options = dataclasses.replace(options, data=data_path or options.data, checkpoint_every=0)
    data = read_data(options)
    if data.checksum() != source["sha256"]:
        remedy = "Give the original with --data." if options.data else "Use the Python that made the run."
        raise InputError(f"The data, {data.source}, is not what the run in {workdir.path} read. {remedy}")

    rerun, keep = Workdir(tempfile.mkdtemp(prefix="jaxfront-verify-")), False
    try:
        again = train(options, data, rerun)
        comparison = determinism.diff(workdir.fingerprints, rerun.fingerprints)
        faults = [
            f"{name} in {workdir.results} is {results[name]}, and the rerun's is {again[name]}"
            for name in _REPEATABLE
            if results[name] != again[name]
        ]
        if stored_table != again["table_digest"]:
            faults.append(f"the table in {workdir.checkpoint} is not the rerun's")
        if not filecmp.cmp(workdir.clusters, rerun.clusters, shallow=False):
            faults.append(f"{workdir.clusters} is not the rerun's")
        if comparison.identical and faults:
            first = Difference(reason=f"the fingerprints agree, but {faults[0]}")
            comparison = dataclasses.replace(comparison, identical=False, first=first)
        keep = not comparison.identical
        return comparison
    finally:
        if keep:
            say(f"The rerun is kept in {rerun.path}")
        else:
            shutil.rmtree(rerun.path)


def _checkpoint_digest(workdir: Workdir) -> str:
    table = embedding.Table.restore(workdir.checkpoint, cache_rows=1, optimizer=optax.adagrad(0.0))
    return hex_digest(table_digest(table))
