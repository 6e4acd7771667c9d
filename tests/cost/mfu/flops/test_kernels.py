"""FLOP counts of Pallas kernels, which are traced and never run."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.sharding import AbstractMesh, AxisType
from jax.sharding import PartitionSpec as P

from jaxfront.cost import count_flops

X, W = jax.ShapeDtypeStruct((256, 64), jnp.bfloat16), jax.ShapeDtypeStruct((64, 64), jnp.bfloat16)
PRODUCT = 2 * 256 * 64 * 64
ESTIMATE = pl.CostEstimate(flops=12345, transcendentals=0, bytes_accessed=0)


def multiply(x, w, out):
    out[...] = x[...] @ w[...]


def tiled(body=multiply, grid=4, **options):
    rows = pl.BlockSpec((64, 64), lambda i: (i, 0))
    specs = {"in_specs": [rows, pl.BlockSpec((64, 64), lambda i: (0, 0))], "out_specs": rows}
    return pl.pallas_call(body, out_shape=X, grid=(grid,), **specs, **options)


def looping(x, w, out):
    out[...] = lax.while_loop(lambda y: y[0, 0] < 9, lambda y: y @ w[...], x[...])


def test_a_kernel_counts_its_body_times_its_grid():
    count = count_flops(tiled(), X, W)
    assert (count.matmul_by_type, count.uncounted) == ({"bfloat16": PRODUCT}, ())
    many = jax.ShapeDtypeStruct((5, *X.shape), X.dtype)
    assert count_flops(jax.vmap(tiled(), (0, None)), many, W).matmul == 5 * PRODUCT


def test_a_kernel_without_products_costs_nothing():
    count = count_flops(tiled(lambda x, w, out: out.__setitem__(..., x[...] + w[...])), X, W)
    assert (count.matmul, count.uncounted) == (0, ())


@pytest.mark.parametrize("body", [multiply, looping, lambda x, w, out: None])
def test_the_author_s_estimate_comes_first(body):
    count = count_flops(tiled(body, cost_estimate=ESTIMATE), X, W)
    assert (count.matmul_by_type, count.hardware, count.uncounted) == ({"bfloat16": 12345}, 12345, ())


def test_a_kernel_whose_work_depends_on_its_data_is_named():
    count = count_flops(tiled(looping), X, W)
    assert (count.matmul, count.uncounted) == (0, ("pallas_call", "while"))
    count = count_flops(lambda n, x, w: tiled(grid=n)(x, w), jnp.int32(4), X, W)
    assert (count.matmul, count.uncounted) == (0, ("pallas_call",))


def test_a_kernel_under_shard_map_counts_on_every_device():
    mesh = AbstractMesh((8,), ("data",), axis_types=(AxisType.Auto,))
    specs = {"in_specs": (P("data"), P()), "out_specs": P("data"), "check_vma": False}
    rows = jax.ShapeDtypeStruct((8 * 256, 64), X.dtype)
    assert count_flops(jax.shard_map(tiled(), mesh=mesh, **specs), rows, W).matmul == 8 * PRODUCT


def on_tensor_cores(x, w, out, tiles):
    def accumulate(accumulator):
        lax.fori_loop(0, 3, lambda i, _: plgpu.wgmma(accumulator, tiles.at[i], tiles.at[3]), None)

    pl.run_scoped(accumulate, plgpu.ACC((64, 64), jnp.float32))


def gpu_kernel(body, **options):
    transforms = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))
    tiles = plgpu.SMEM((4, 64, 64), jnp.bfloat16, transforms=transforms)
    threads = {"grid": (4,), "grid_names": ("rows",), "num_threads": 2, "thread_name": "thread"}
    return plgpu.kernel(body, out_type=X, scratch_types=[tiles], **threads, **options)


def test_a_gpu_kernel_counts_its_tensor_core_instructions_in_every_thread():
    count = count_flops(gpu_kernel(on_tensor_cores), X, W)
    assert (count.matmul_by_type, count.uncounted) == ({"bfloat16": 2 * 3 * PRODUCT}, ())


def specialised(*refs):
    pl.when(lax.axis_index("thread") == 0)(functools.partial(on_tensor_cores, *refs))


def test_a_gpu_kernel_whose_threads_differ_is_named():
    count = count_flops(gpu_kernel(specialised), X, W)
    assert count.matmul == 0
    assert count.uncounted in [("core_map",), ("mpmd_map",)]


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="plgpu.kernel takes no estimate")
def test_a_gpu_kernel_s_estimate_is_for_the_whole_launch():
    count = count_flops(gpu_kernel(specialised, cost_estimate=ESTIMATE), X, W)
    assert (count.matmul_by_type, count.uncounted) == ({"bfloat16": 12345}, ())
