import math

import jax.numpy as jnp
import numpy as np
import pytest

from jaxfront import InputError
from jaxfront.cost import Throughput, peak_flops, transformer_flops

pytestmark = pytest.mark.filterwarnings("error")


def test_rates_span_the_window_whatever_the_batch_sizes():
    meter = Throughput(200, 4, 3, "|", using_sparse_model=False)
    assert meter.compute() == {}
    meter.update(time=50, batches=1, samples=1, lengths=9, flops=999)
    meter.update(time=60, batches=2, samples=10, lengths=100, flops=999)
    assert meter.compute() == {"time": 60, "batches": 2, "samples": 10, "lengths": 100}
    meter.update(time=61, batches=3, samples=13, lengths=130, flops=30)
    meter.update(time=np.float32(64), batches=4, samples=jnp.int32(30), lengths=300, flops=170)
    assert meter.compute() == {
        **{"time": 64, "batches": 4, "samples": 30, "lengths": 300, "device|mfu": 0.25},
        **{"device|batches_per_sec": 0.5, "batches_per_sec": 2},
        **{"device|samples_per_sec": 5, "samples_per_sec": 20},
        **{"device|items_per_sec": 50, "items_per_sec": 200},
        **{"device|flops_per_sec": 50, "flops_per_sec": 200},
    }


def test_one_device_without_a_peak_has_only_its_own_rates():
    meter = Throughput(window_size=2, using_sparse_model=True)
    for _ in range(2):
        meter.update(time=0, batches=0, samples=0)
        meter.update(time=2, batches=1, samples=8, flops=6)
        rates = {name: value for name, value in meter.compute().items() if name.endswith(("_sec", "mfu"))}
        assert rates == {
            "device/batches_per_sec": 0.5,
            "device/samples_per_sec": 4,
            "device/flops_per_sec": 3,
        }
        meter.reset()


def test_there_is_no_mfu_while_the_window_holds_an_update_without_flops():
    meter, found = Throughput(10, window_size=3, using_sparse_model=False), []
    for step, flops in enumerate([5, 5, 5, None, 5, 5]):
        meter.update(time=step, batches=step, samples=step, flops=flops)
        found.append(meter.compute().get("device/mfu"))
    assert found == [None, None, 0.5, None, None, 0.5]


def mfu_of(meter, flops=10):
    for step in range(3):
        meter.update(time=step, batches=step, samples=step, flops=flops)
    return meter.compute()["device/mfu"]


@pytest.mark.parametrize(
    ("sparse", "factor", "peak"),
    [(False, {}, 40), (True, {}, 80), (True, {"factor": 1.25}, 50), (False, {"factor": 4}, 40)],
)
def test_sparsity_scales_the_peak(sparse, factor, peak):
    options = {f"sparse_cuda_acceleration_{name}": value for name, value in factor.items()}
    meter = Throughput(40, window_size=2, using_sparse_model=sparse, **options)
    assert (meter.available_flops, mfu_of(meter)) == (peak, 10 / peak)


def test_an_mfu_above_1_is_withheld():
    meter = Throughput(989.5, window_size=2, using_sparse_model=False)
    for step in range(2):
        meter.update(time=step, batches=step, samples=step, flops=4e14)
    with pytest.warns(UserWarning, match="exceed the peak"):
        metrics = meter.compute()
    assert (metrics["device/flops_per_sec"], metrics.get("device/mfu")) == (4e14, None)


def test_an_unstated_sparsity_stays_dense_and_warns_once():
    with pytest.warns(UserWarning, match="MFU assumes dense") as caught:
        meter = Throughput(40, window_size=2)
    assert (len(caught), caught[0].filename, mfu_of(meter)) == (1, __file__, 0.25)
    assert Throughput().available_flops is None


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("sparse_cuda_acceleration_factor", bad) for bad in (0.5, -2, math.nan, math.inf, "2", True, None)),
        *(("available_flops", bad) for bad in (0, math.nan, "H100", 2**1024)),
        ("world_size", 0),
        ("window_size", 1),
        ("separator", None),
        ("using_sparse_model", "no"),
    ],
)
def test_a_bad_option_is_refused_by_name(name, value):
    with pytest.raises(InputError, match=name):
        Throughput(**{name: value})


@pytest.mark.parametrize(
    "fault",
    [
        {"time": 1},
        {"time": math.nan},
        {"batches": 1},
        {"samples": 4},
        {"samples": None},
        {"batches": 9},
        {"lengths": 7},
        {"lengths": None},
        {"flops": -1},
        {"flops": np.ones(2)},
    ],
)
def test_a_bad_update_is_refused_and_changes_nothing(fault):
    meter, good = (
        Throughput(window_size=2),
        {"time": 3, "batches": 2, "samples": 8, "lengths": 16, "flops": 1},
    )
    meter.update(time=1, batches=1, samples=4, lengths=6)
    with pytest.raises(InputError, match=next(iter(fault))):
        meter.update(**good | fault)
    meter.update(**good)
    assert meter.compute()["device/items_per_sec"] == 5


def test_palm_s_published_mfu_follows_from_its_numbers():
    per_token = transformer_flops(540.35e9, layers=118, attention_dim=48 * 256, sequence_length=2048)
    meter = Throughput(peak_flops("TPU v4", "bfloat16"), 6144, 2, using_sparse_model=False)
    assert round(mfu_of(meter, 238_300 * per_token / 6144), 3) == 0.462
