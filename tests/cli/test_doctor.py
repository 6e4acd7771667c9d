import json
import os
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import pytest

from jaxfront import _dispatch


def test_it_reports_versions_devices_and_choices(jaxfront):
    report = json.loads(jaxfront("doctor", "--json").out)
    assert (report["versions"]["jax"], report["versions"]["numpy"]) == (jax.__version__, np.__version__)
    assert [(device["platform"], device["default"]) for device in report["devices"]] == [("cpu", True)]
    choice = {"implementation": "cpu", "reason": "JAX's default device is a CPU"}
    assert report["ops"] == {"embedding": choice, "kmeans": choice}
    outcome = jaxfront("doctor")
    assert outcome.status == 0
    assert "kmeans     cpu, since JAX's default device is a CPU" in outcome.out


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="this JAX never gets the kernels")
def test_on_a_gpu_it_names_the_op_whose_kernels_failed(jaxfront, monkeypatch):
    gpu = mock.Mock(id=0, platform="gpu", device_kind="NVIDIA H100", compute_capability="9.0")
    gpu.memory_stats.return_value = {"bytes_limit": 60 * 2**30}
    monkeypatch.setattr(jax, "local_devices", lambda **_: [gpu])
    monkeypatch.setattr(_dispatch, "_fault", lambda op, _: "3 labels differ" if op.name == "KMeans" else None)
    outcome = jaxfront("doctor")
    assert "NVIDIA H100, compute capability 9.0, 60.0 GiB for JAX, the default" in outcome.out
    assert "embedding  pallas, since" in outcome.out
    assert "kmeans     xla, since 3 labels differ" in outcome.out
    assert not outcome.err


@pytest.mark.parametrize("platform", ["cuda", "abacus"])
def test_a_backend_that_cannot_start_gets_one_line(platform):
    outcome = subprocess.run(
        [sys.executable, "-m", "jaxfront", "doctor"],
        env=os.environ | {"JAX_PLATFORMS": platform, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert outcome.returncode == 2
    assert "cannot start" in outcome.stderr.splitlines()[-1]
