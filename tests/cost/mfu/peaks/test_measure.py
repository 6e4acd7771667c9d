import itertools
import types

import jax
import pytest

from jaxfront import InputError, cost
from jaxfront.cost._mfu.peaks import _measure


def set_clock(monkeypatch, readings):
    monkeypatch.setattr(_measure, "time", types.SimpleNamespace(perf_counter=iter(readings).__next__))
    monkeypatch.setattr(_measure, "_STREAM_NBYTES", 4096)


def test_published_limits_are_not_measured():
    device = types.SimpleNamespace(device_kind="NVIDIA H200")
    assert cost.device_roofline(device) == cost.Roofline(67e12, "published", 4.8e12, "published")


@pytest.mark.parametrize("dtype", ["tf32", "float64"])
def test_a_measured_peak_is_the_work_done_over_the_time_it_took(monkeypatch, dtype):
    # By this clock every product takes 1/8 s, so there is time for only the first size.
    set_clock(monkeypatch, itertools.count(step=0.125))
    roofline = cost.device_roofline(jax.devices("cpu")[0], dtype)
    assert roofline == cost.Roofline(2 * 256**3 / 0.125, "measured", 2 * 4096 / 0.125, "measured")
    assert cost.measure_peak(dtype) == 2 * 256**3 / 0.125


def test_a_measured_bandwidth_is_the_best_pass_s_reads_and_writes_over_its_time(monkeypatch):
    set_clock(monkeypatch, [0, 9, 10, 14, 20, 22, 30, 33, 40, 45])
    assert _measure._measure_bandwidth(jax.devices("cpu")[0]) == (4096 + 4096) / 2


def test_a_type_that_the_device_may_only_emulate_is_not_measured():
    with pytest.raises(InputError, match="can be measured"):
        cost.device_roofline(jax.devices("cpu")[0], "fp8")


def test_a_name_in_place_of_a_device_is_refused():
    with pytest.raises(InputError, match="device is 'NVIDIA H200'"):
        cost.device_roofline("NVIDIA H200")
