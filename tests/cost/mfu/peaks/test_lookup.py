import csv
import os
import re
from pathlib import Path

import jax.numpy as jnp
import pytest

from jaxfront import InputError
from jaxfront.cost import device_spec, peak_flops
from jaxfront.cost._mfu.peaks._lookup import dense_peaks, mixed_peak
from jaxfront.cost._mfu.peaks._table import BY_KIND


@pytest.mark.parametrize(
    ("kind", "dtype", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", "bfloat16", 989.5),
        ("NVIDIA H200", jnp.bfloat16, 989.5),
        ("NVIDIA H100 NVL", "bf16", 835.5),
        ("NVIDIA H200 NVL", "bf16", 835.5),
        ("NVIDIA A10G", "bfloat16", 70),
        ("AMD Instinct MI300X", jnp.float8_e4m3fnuz, 2614.9),
        ("NVIDIA H20", "bfloat16", 148),
        ("NVIDIA H200", jnp.float8_e4m3fn, 1979),
        ("NVIDIA L4", "float16", 121),
        ("NVIDIA L40S", "float16", 362),
        ("NVIDIA A100-SXM4-80GB", jnp.dtype("float32"), 19.5),
        ("NVIDIA A100-SXM4-80GB", "tf32", 156),
        ("TPU v4", "bfloat16", 275),
    ],
)
def test_peaks_are_the_published_dense_figures(kind, dtype, teraflops):
    assert peak_flops(kind, dtype) == pytest.approx(teraflops * 1e12)


def test_every_peak_is_in_the_public_table():
    if "JAXFRONT_TEST_DATA" not in os.environ:
        pytest.skip("JAXFRONT_TEST_DATA is not set")
    with Path(os.environ["JAXFRONT_TEST_DATA"], "device_peaks.csv").open() as file:
        rows = {kind: row for row in csv.DictReader(file) for kind in row["device_kinds"].split(";")}
    columns = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
    for kind, device in BY_KIND.items():
        row = {**rows[kind], "float64": rows[kind]["fp64_tensor"] or rows[kind]["fp64"]}
        assert device.sparse_factor in (0, int(row["sparse_factor"]))
        assert device_spec(kind).memory_bytes_per_second == float(row["mem_bw_GBps"]) * 1e9
        for name, flops in dense_peaks(kind).items():
            assert flops == pytest.approx(float(row[columns.get(name, name)]) * 1e12), (kind, name)


@pytest.mark.parametrize(
    ("kind", "dtype", "factor"),
    [("NVIDIA H200", "bfloat16", 2), ("NVIDIA H200", "float32", 1), ("Tesla T4", "float16", 1)],
)
def test_sparsity_helps_only_tensor_cores_that_have_it(kind, dtype, factor):
    assert peak_flops(kind, dtype, sparse=True) == factor * peak_flops(kind, dtype)


@pytest.mark.parametrize(
    "arguments",
    [
        ("cpu", "float32"),
        ("H100", "bfloat16"),
        ("NVIDIA H20-3e", "bfloat16"),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", "bfloat16"),
        ("Tesla T4", "bfloat16"),
        ("NVIDIA H200", "complex64"),
        ("NVIDIA H200", None),
        ("NVIDIA H200", 16),
    ],
)
def test_nothing_is_guessed_and_the_error_says_what_to_do(arguments):
    with pytest.raises(InputError, match=r"datasheet.*measure"):
        peak_flops(*arguments)


def test_an_unconfirmed_sparse_peak_is_refused():
    with pytest.raises(InputError, match="sparse"):
        peak_flops("NVIDIA H20", "bfloat16", sparse=True)


def test_a_near_miss_is_told_the_real_names():
    with pytest.raises(InputError, match="as in 'NVIDIA H100 80GB HBM3', 'NVIDIA H100 PCIe'"):
        device_spec("h100-pcie")


def test_a_device_s_memory_is_the_size_in_its_name():
    sizes = {kind: re.search(r"[- ](\d\d)GB", kind) for kind in BY_KIND}
    named = {kind: int(size[1]) * 2**30 for kind, size in sizes.items() if size}
    assert len(named) > 10
    assert {kind: device_spec(kind).memory_nbytes for kind in named} == named


@pytest.mark.parametrize(
    ("kind", "mix", "teraflops"),
    [
        ("NVIDIA A100-SXM4-80GB", {"tf32": 5}, 156),
        ("NVIDIA A100-SXM4-80GB", {"float32": 5}, 19.5),
        ("NVIDIA A100-SXM4-80GB", {"bfloat16": 312, "tf32": 156}, (312 + 156) / 2),  # A second of each.
        ("NVIDIA A100-SXM4-80GB", {"bfloat16": 3120, "int32": 1}, 312.1),
        ("Tesla T4", {"tf32": 5}, 8.1),
        ("TPU v4", {"tf32": 5, "float32": 1}, 275),
    ],
)
def test_a_mix_of_types_runs_each_at_its_own_peak(kind, mix, teraflops):
    assert mixed_peak(kind, mix) == pytest.approx(teraflops * 1e12)


def test_a_mix_with_much_of_an_unknown_type_has_no_peak():
    with pytest.raises(InputError, match="complex64"):
        mixed_peak("NVIDIA H200", {"bfloat16": 10, "complex64": 1})
