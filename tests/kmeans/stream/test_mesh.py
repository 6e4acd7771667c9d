from pathlib import Path

import pytest

from tests import launch

SCRIPT = Path(__file__).with_name("on_meshes.py")
WITH_THE_KERNEL = """
import jax, numpy as np
from jaxfront import kmeans
x = np.random.default_rng(0).standard_normal((301, 20), np.float32)
options = {"mesh": jax.make_mesh((2,), ("data",)), "chunk_rows": 100, "implementation": "pallas_interpreter"}
got, expected = (kmeans.fit(x, 9, init=x[:9], max_iter=1, **more) for more in (options, {}))
assert (got.centroids == expected.centroids).all() and (got.labels == expected.labels).all()
"""


@pytest.mark.parametrize(
    ("implementation", "counts"), [("cpu", (1, 2, 3, 8)), pytest.param("xla", (2,), marks=pytest.mark.slow)]
)
def test_no_number_of_devices_changes_a_bit(implementation, counts, tmp_path):
    launch.run(SCRIPT, tmp_path, implementation, *counts, devices=8)


@pytest.mark.slow
def test_two_processes_fit_as_one_does(tmp_path):
    launch.run(SCRIPT, tmp_path, "cpu", 4, devices=2, processes=2)


@pytest.mark.kernels
def test_the_kernel_runs_on_each_device_of_a_mesh(tmp_path):
    (tmp_path / "script.py").write_text(WITH_THE_KERNEL)
    launch.run(tmp_path / "script.py", devices=2)
