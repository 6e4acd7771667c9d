import os
import subprocess
import sys


def test_a_gpu_run_fails_without_a_gpu(pytestconfig):
    outcome = subprocess.run(
        [sys.executable, "-m", "pytest", "--gpu"],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
    )
    assert outcome.returncode != 0
    assert "need an NVIDIA GPU" in outcome.stderr
