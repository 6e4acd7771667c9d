import pytest

from jaxfront import InputError, cost


@pytest.mark.parametrize(
    ("options", "peak", "dense", "dtype"),
    [
        ({"device": "NVIDIA H200", "dtype": "bf16"}, 989.5e12, 989.5e12, "bfloat16"),
        ({"device": "NVIDIA H200", "using_sparse_model": True}, 1979e12, 989.5e12, "bfloat16"),
        ({"device": "TPU v4", "using_sparse_model": True}, 275e12, 275e12, "bfloat16"),
        ({"device": "TPU v4", "peak_flops": 1e14, "using_sparse_model": True}, 2e14, 1e14, None),
    ],
)
def test_mfu_is_one_device_s_rate_over_its_peak(options, peak, dense, dtype):
    assert cost.utilization(8e14, devices=8, **options) == cost.Utilization(1e14 / peak, peak, dense, dtype)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "peak is missing"),
        ({"peak_flops": 1}, "8 times the peak of 1 device"),
        ({"peak_flops": True}, "peak_flops is True"),
        ({"peak_flops": 9, "devices": 0}, "devices is 0"),
        ({"device": "cpu"}, "No peak is known"),
    ],
)
def test_figures_that_give_no_mfu_are_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        cost.utilization(8, **options)
