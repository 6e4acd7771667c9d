"""Python takes True for 1. Where a number is wanted, it is a switch given by mistake."""

import numpy as np
import pytest

from jaxfront import cost, determinism, kmeans
from jaxfront.determinism import invariant

ROWS = np.ones((2, 2), np.float32)
CALLS = {
    "tol": lambda: kmeans.fit(ROWS, 1, tol=True),
    "bandwidth": lambda: cost.Link(True, 0),
    "latency": lambda: cost.Link(1e9, False),
    "seconds": lambda: cost.Measurement("all_reduce", 8, 2, 2, True),
    "epsilon": lambda: invariant.rms_norm(ROWS, epsilon=True),
    "scale": lambda: invariant.attention(*[ROWS[None, :, None]] * 3, scale=True),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_truth_value_is_no_number(name):
    with pytest.raises(ValueError, match=f"{name} is (True|False)"):
        CALLS[name]()


def test_a_mask_is_no_list_of_requests(tmp_path):
    with determinism.Recorder(tmp_path / "log.jsonl") as log, pytest.raises(ValueError, match="requests is"):
        log.record(0, ROWS, requests=[True, False], positions=np.arange(2))
