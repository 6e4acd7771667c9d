"""Several devices and processes, which need Pythons of their own."""

import json
from pathlib import Path

import numpy as np
import pytest

from jaxfront.determinism import Recorder, diff
from tests import launch

pytestmark = pytest.mark.slow


def test_sharding_changes_no_digest_and_no_bit_of_an_invariant_op_and_gathers_no_rows(tmp_path):
    launch.run(Path(__file__).with_name("on_four_devices.py"), tmp_path, devices=4)


def test_two_processes_each_log_the_requests_that_they_hold(tmp_path):
    launch.run(Path(__file__).with_name("in_two_processes.py"), tmp_path / "two", devices=1, processes=2)
    lines = map(json.loads, (tmp_path / "two" / "fingerprints.process-1.jsonl").read_text().splitlines())
    assert [line["request"] for line in lines if "kind" not in line] == ["c", "d"]
    with Recorder(tmp_path / "one") as log:
        slots = {"requests": list("abcd"), "positions": [0] * 4, "stage": "prefill"}
        log.record_batch(0, np.arange(4), **slots)
        log.record(0, {"logits": np.eye(4, dtype=np.float32)}, **slots)
    result = diff(tmp_path / "one", tmp_path / "two")
    assert (result.identical, [request.inputs_differ for request in result.requests]) == (True, [False] * 4)
