import json
import subprocess
import sys

import numpy as np
import pytest

from tests import launch


@pytest.mark.slow
def test_two_processes_resume_and_write_what_one_device_does(jaxfront, tmp_path):
    np.save(tmp_path / "rows.npy", np.random.default_rng(0).normal(size=(1001, 6)).astype(np.float32))
    flags = ["cluster", f"--data={tmp_path / 'rows.npy'}", "--max_iter=3", "--json"]
    alone = jaxfront(*flags, "--k=5,4", f"--workdir={tmp_path / 'alone'}")

    for k in ("5", "5,4"):
        shared = [*flags, f"--k={k}", f"--workdir={tmp_path / 'shared'}", "--devices=4", "--num_processes=2"]
        command = [sys.executable, "-m", "jaxfront", *shared, f"--coordinator={launch.free_address()}"]
        options = {
            "env": launch.environment(1),
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            "text": True,
        }
        children = [subprocess.Popen([*command, f"--process_id={i}"], **options) for i in range(2)]
        (out, err), (other_out, other_err) = (child.communicate() for child in children)
        assert [child.returncode for child in children] == [0, 0], err + other_err
    assert "Resuming from step 4" in err
    assert (json.loads(out)["digest"], other_out) == (alone.results["digest"], "")
    for name in ("centroids.npy", "labels.npy"):
        assert (tmp_path / "shared" / name).read_bytes() == (tmp_path / "alone" / name).read_bytes()
