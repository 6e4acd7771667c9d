import itertools
import types

import jax
import numpy as np
import pytest

from jaxfront import InputError, cost
from jaxfront.cost._collectives import _measure


def test_compilation_and_dispatch_stay_out_of_the_time(monkeypatch):
    clock, compiling = [0.0], itertools.chain([3.0], itertools.repeat(0.0))

    def program(x, more_calls):
        clock[0] += next(compiling) + 50e-6 + 10e-6 * (1 + int(more_calls))
        return x

    monkeypatch.setattr(_measure.time, "perf_counter", lambda: clock[0])
    assert _measure._seconds(program, jax.numpy.zeros(1), 3) == pytest.approx(10e-6, rel=0.02)


def test_one_device_is_refused():
    with pytest.raises(InputError, match="2 devices or more"):
        cost.measure_collectives([1024], devices=jax.devices()[:1])


@pytest.mark.parametrize(
    ("nbytes", "devices", "cause"),
    [
        (1024, None, "nbytes is 1024; give a list"),
        ([1024], 4, "devices is 4; give a list"),
        ([1024], [0, 1], "devices is"),
    ],
)
def test_a_number_in_place_of_a_list_or_a_device_is_refused(nbytes, devices, cause):
    with pytest.raises(InputError, match=cause):
        cost.measure_collectives(nbytes, devices=devices)


def test_a_device_given_twice_is_refused():
    with pytest.raises(InputError, match="distinct"):
        cost.measure_collectives([1024], devices=jax.devices()[:1] * 2)


def test_a_gpu_s_broadcast_is_no_all_reduce():
    gpus = types.SimpleNamespace(devices=np.array([types.SimpleNamespace(platform="gpu")]))
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("devices",))
    program = _measure.repeated(_measure._variant("broadcast", gpus), mesh)
    text = program.trace(np.zeros(4, np.float32), 1).lower(lowering_platforms=("cuda",)).as_text()
    assert (text.count("collective_broadcast"), text.count("all_reduce")) == (2, 0)
