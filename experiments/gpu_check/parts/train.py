"""`jaxfront train` and `jaxfront verify`, as a user runs them. This process does not start JAX."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from experiments.gpu_check.report import Report, require

_GROUPS = 8
_NOTED = ("device", "implementation", "auc", "hit_rate", "samples_per_second", "mfu", "table_digest")


def _write_interactions(path: Path, users: int) -> None:
    """Each user likes one group of items. Popularity tells nothing, so only a model that learns does well."""
    user = np.arange(users).repeat(16)
    item = np.random.default_rng(0).integers(0, users // _GROUPS, len(user)) * _GROUPS + user % _GROUPS
    pq.write_table(pa.table({"user": user, "item": item}), path)


def _jaxfront(*arguments: object) -> dict[str, Any]:
    """The command's messages go straight to the log, so that a hang leaves them there."""
    command = [sys.executable, "-m", "jaxfront", *map(str, arguments), "--json"]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    require(done.returncode == 0, f"it ended with status {done.returncode}; see the log. {done.stdout}")
    return json.loads(done.stdout)


def _train_and_verify(report: Report, data: Path, implementation: str) -> bool:
    """Returns whether training ran to its end."""
    workdir, results = data.with_name(implementation), None
    sizes = report.size(["--steps=300"], toy=["--steps=40", "--dim=8", "--batch_size=64", "--negatives=32"])
    with report.check(f"train learns on {implementation}"):
        flags = [f"--workdir={workdir}", f"--data={data}", f"--implementation={implementation}", *sizes]
        results = _jaxfront("train", *flags, "--nofigures")
        report.note(**{implementation: {name: results[name] for name in _NOTED}})
        require(results["implementation"] == implementation, f"it ran on {results['implementation']}")
        require(report.toy or results["device"] != "cpu", "it ran on the CPU")
        require(results["auc"] > 0.8, f"its AUC is {results['auc']}, where chance gives 0.5")
    if results:
        with report.check(f"verify finds the rerun on {implementation} identical"):
            comparison = _jaxfront("verify", workdir)
            require(comparison["identical"] and comparison["records"], str(comparison))
    return results is not None


def main(report: Report) -> None:
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "interactions.parquet")
        _write_interactions(data, users=report.size(4096, toy=128))
        if not _train_and_verify(report, data, report.implementation) and report.implementation != "xla":
            _train_and_verify(report, data, "xla")  # It tells whether only the kernels are at fault.
