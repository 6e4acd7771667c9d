"""The whole check at toy size. `make test-gpu-check` runs it."""

import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from experiments.gpu_check.parts import STAGES

pytestmark = pytest.mark.large

# A GPU machine may allow no installs, so the check may need only these and what they need.
ALLOWED = "absl-py flax jax matplotlib numba numpy optax pyarrow tqdm jax-cuda13-plugin torch"


def with_requirements(names):
    found, waiting = set(), list(names)
    installed = {canonicalize_name(each.name) for each in metadata.distributions()}
    while waiting:
        name = canonicalize_name(waiting.pop())
        if name in installed - found:
            found.add(name)
            requirements = map(Requirement, metadata.requires(name) or ())
            waiting += [each.name for each in requirements if not each.marker or each.marker.evaluate()]
    return found


def hidden_packages():
    allowed = with_requirements(ALLOWED.split()) | {"jaxfront"}
    owners = metadata.packages_distributions()
    return [package for package in owners if allowed.isdisjoint(map(canonicalize_name, owners[package]))]


def test_every_part_passes_with_only_the_packages_that_it_names(tmp_path, pytestconfig):
    environment = os.environ | {
        "PYTHONPATH": str(Path(__file__).with_name("hiding")),
        "HIDDEN_PACKAGES": " ".join(hidden_packages()),
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",  # Compiling is nearly all of the time.
    }

    def python(*arguments):
        options = {"cwd": pytestconfig.rootpath, "env": environment, "capture_output": True, "text": True}
        return subprocess.run([sys.executable, *arguments], **options)

    assert "ModuleNotFoundError" in python("-c", "import webencodings").stderr
    done = python("-m", "experiments.gpu_check", f"--out={tmp_path}", "--toy", "--minutes=60")
    assert done.returncode == 0, done.stdout + done.stderr + (tmp_path / "log.txt").read_text()
    results = json.loads((tmp_path / "results.json").read_text())
    passed = {name for name, part in results["parts"].items() if part["status"] == "passed"}
    assert passed | {"pytorch"} == {part.name for stage in STAGES for part in stage}
    assert (results["on_gpu"], results["environment"]["device"]) == (False, "cpu")
    assert "No GPU was used" in done.stdout
    assert len(results["benchmarks"]) > 10
    for benchmark in results["benchmarks"].values():
        assert benchmark["share_of_ceiling"].keys() == benchmark["seconds"].keys()
        assert benchmark["targets_met"] == {}
