import types

import jax

from jaxfront.cost._mfu import _measure
from jaxfront.cost._mfu._measure import Bandwidth, device_bandwidth


def test_a_published_bandwidth_is_not_measured():
    device = types.SimpleNamespace(device_kind="NVIDIA H200")
    assert device_bandwidth(device) == Bandwidth(4.8e12, "published")


def test_a_measured_bandwidth_is_the_best_pass_s_reads_and_writes_over_its_time(monkeypatch):
    readings = iter([0, 9, 10, 14, 20, 22, 30, 33, 40, 45])
    monkeypatch.setattr(_measure, "time", types.SimpleNamespace(perf_counter=readings.__next__))
    monkeypatch.setattr(_measure, "_STREAM_NBYTES", 4096)
    assert device_bandwidth(jax.devices("cpu")[0]) == Bandwidth((4096 + 4096) / 2, "measured")
