"""Plans of whole functions, against figures derived by hand. Each plan starts a process, so they are few."""

import collections
import dataclasses
import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from experiments.plan_model import declared_kernel
from jaxfront import InputError, cost
from jaxfront.cost._plan import _partition

H100, PEAK, BANDWIDTH = "NVIDIA H100 80GB HBM3", 989.5e12, 3350e9
NETWORK = cost.Network(cost.Link(400e9, 1e-6), cost.Link(50e9, 5e-6))
LAYERS, BATCH, WIDTH, HIDDEN = 3, 65_536, 2048, 8192
MATRIX, ROWS = 2 * WIDTH * HIDDEN, 2 * BATCH * WIDTH  # Bytes in bfloat16.
PRODUCT = 2 * BATCH * WIDTH * HIDDEN  # FLOPs.

plan = functools.partial(cost.plan, device=H100, analytical=NETWORK, devices_per_node=8)


def half(*dims, sharding=None):
    return jax.ShapeDtypeStruct(dims, jnp.bfloat16, sharding=sharding)


def counts(result, *fields):
    found = collections.Counter()
    for one in result.collectives:
        found[(one.op, one.nbytes, one.devices, *(getattr(one, field) for field in fields))] += one.count
    return found


def plan_training(up, down, rows, *, recompute=False, **options):
    """A step of gradient descent on a scan over two-product layers, with the given specs."""

    def layer(x, weights):
        return lax.with_sharding_constraint(jnp.tanh(x @ weights[0]) @ weights[1], rows), None

    def loss(weights, x):
        return jnp.sin(lax.scan(jax.checkpoint(layer) if recompute else layer, x, weights)[0]).sum()

    specs = P(None, *up), P(None, *down)

    @jax.jit(in_shardings=(specs, rows), out_shardings=specs, donate_argnums=0)
    def step(weights, x):
        return jax.tree.map(jnp.subtract, weights, jax.grad(loss)(weights, x))

    weights = half(LAYERS, WIDTH, HIDDEN), half(LAYERS, HIDDEN, WIDTH)
    return plan(step, weights, half(BATCH, WIDTH), **options)


def linear_profile(*ops):
    """One node of 8, at 100 GB/s."""
    return cost.fit_profile(
        [
            cost.Measurement(op=op, nbytes=size, devices=8, devices_per_node=8, seconds=size / 100e9)
            for op in ops
            for size in (3 * 4**power for power in range(4, 16))
        ]
    )


@pytest.fixture(scope="module")
def data_parallel():
    options = {"profile": linear_profile("all_reduce"), "analytical": None, "devices_per_node": None}
    return plan_training((), (), P("data"), mesh={"data": 8}, **options)


def test_data_parallelism_sums_each_gradient_once_in_bfloat16(data_parallel):
    assert counts(data_parallel, "dtype", "axes") == {
        ("all_reduce", MATRIX, 8, "bfloat16", ("data",)): 2 * LAYERS
    }
    assert data_parallel.caveats == ()
    assert "A real step is usually slower" in str(data_parallel)


def test_the_bounds_are_the_longer_and_the_sum_of_kernels_and_collectives(data_parallel):
    result, moving = data_parallel, 2 * LAYERS * MATRIX / 100e9
    flops = 6 * LAYERS * PRODUCT
    assert (result.model_flops, result.flops, result.peak_flops) == (flops, flops // 8, pytest.approx(PEAK))
    assert result.compute_seconds == pytest.approx(flops / 8 / PEAK)
    assert result.memory_seconds == pytest.approx(result.accessed_nbytes / BANDWIDTH)
    assert result.compute_seconds < result.roofline_seconds < result.compute_seconds + result.memory_seconds
    assert result.collective_seconds_by_source == {"interpolated": pytest.approx(moving, rel=0.01)}
    roofline = result.roofline_seconds
    assert result.step_seconds == pytest.approx((max(roofline, moving), roofline + moving), rel=0.01)
    assert result.mfu == pytest.approx([flops / 8 / PEAK / seconds for seconds in result.step_seconds[::-1]])


def test_memory_holds_arguments_gradients_and_what_the_backward_pass_needs(data_parallel):
    memory, weights = data_parallel.memory, 2 * LAYERS * MATRIX
    assert (memory.argument_nbytes, memory.output_nbytes) == (weights + ROWS // 8, weights)
    # Each layer keeps its input and two hidden arrays: tanh and a factor of its derivative.
    hidden = 2 * BATCH * HIDDEN // 8
    kept = memory.argument_nbytes + weights + LAYERS * (ROWS // 8 + 2 * hidden)
    assert kept < memory.peak_nbytes < kept + weights + 4 * hidden
    assert memory.fits


def test_tensor_parallelism_sums_activations_once_in_each_direction():
    result = plan_training((None, "model"), ("model",), P(), mesh={"model": 4})
    assert counts(result, "dtype") == {("all_reduce", ROWS, 4, "bfloat16"): 2 * LAYERS}


def test_full_sharding_gathers_twice_and_scatters_once():
    result = plan_training(("data",), ("data",), P("data"), recompute=True, mesh={"data": 16})
    assert counts(result, "dtype", "devices_per_node", "source") == {
        ("all_gather", MATRIX, 16, "bfloat16", 8, "analytical"): 4 * LAYERS,
        ("reduce_scatter", MATRIX, 16, "bfloat16", 8, "analytical"): 2 * LAYERS,
    }
    # The backward pass computes the first product again, but does not need the second.
    assert (result.model_flops, result.flops) == (6 * LAYERS * PRODUCT, 7 * LAYERS * PRODUCT // 16)


def test_groups_inside_a_node_are_measured_and_those_across_nodes_are_not():
    specs = ("data", "model"), ("model", "data"), P("data")
    options = {"mesh": {"data": 4, "model": 8}, "profile": linear_profile("all_reduce"), "recompute": True}
    assert counts(plan_training(*specs, **options), "devices_per_node", "axes", "source") == {
        ("all_gather", MATRIX // 8, 4, 1, ("data",), "analytical"): 4 * LAYERS,
        ("reduce_scatter", MATRIX // 8, 4, 1, ("data",), "analytical"): 2 * LAYERS,
        ("all_reduce", ROWS // 4, 8, 8, ("model",), "interpolated"): 2 * LAYERS,
    }
    with pytest.raises(InputError, match=r"needs all_gather along 'data'.*all_reduce"):
        plan_training(*specs, **options, analytical=None)


def test_shard_map_s_collectives_are_counted_through_loops_and_conditionals():
    mesh = AbstractMesh((4, 4), ("a", "b"), (AxisType.Auto,) * 2)
    shift = [(i, (i + 1) % 4) for i in range(4)]

    def inner(x, _):
        return lax.fori_loop(2, 7, lambda _, x: lax.ppermute(x, "a", shift), x), None

    def part(total, axis):
        return lax.dynamic_slice_in_dim(total, lax.axis_index(axis) * (len(total) // 4), len(total) // 4)

    @jax.shard_map(mesh=mesh, in_specs=P(("a", "b")), out_specs=P(("a", "b")), check_vma=False)
    def fn(x):
        x = lax.ppermute(lax.scan(inner, x, length=3)[0], "b", shift)
        x = lax.all_to_all(x, "b", 1, 0, tiled=True)
        x = lax.cond(x[0, 0] > 0, lambda x: lax.psum(x, ("a", "b")), lambda x: lax.pmax(x, "b"), x)
        x = lax.while_loop(lambda x: x[0, 0] < 9, lambda x: lax.all_gather(x[::4], "a", tiled=True), x)
        x = lax.psum_scatter(x, "b", tiled=True)
        # Only a slice along the sum's own axis makes a reduce-scatter.
        return part(lax.psum(part(lax.psum(x, "a"), "a"), "a"), "b")

    result, shard = plan(fn, half(16 * 64, 128), mesh=mesh), 2 * 64 * 128
    assert counts(result, "devices_per_node", "axes", "count_known") == {
        ("send_recv", shard, 4, 2, ("a",), True): 3 * 5,
        ("send_recv", shard, 4, 4, ("b",), True): 1,
        ("all_to_all", shard, 4, 4, ("b",), True): 1,
        ("all_reduce", shard, 16, 8, ("a", "b"), True): 1,
        ("all_gather", shard, 4, 2, ("a",), False): 1,
        ("reduce_scatter", shard, 4, 4, ("b",), True): 1,
        ("reduce_scatter", shard // 4, 4, 2, ("a",), True): 1,
        ("all_reduce", shard // 16, 4, 2, ("a",), True): 1,
    }
    branches, loop = result.caveats
    assert "slowest" in branches
    assert "while has no fixed trip count" in loop
    assert "1 x ?" in str(result)
    assert (result.step_seconds.high, result.mfu.high) == (None, 0)
    assert "Step         at least" in str(result)


def test_the_bounds_span_a_cond_s_branches_and_its_mfu_needs_the_flops():
    def fn(x):
        return lax.cond(x[0, 0] > 0, lambda: x @ x, lambda: x @ x @ x @ x)

    one = 2 * 8192**3
    result = plan(fn, half(8192, 8192), mesh={"x": 1})
    assert result.step_seconds == pytest.approx((one / PEAK, 3 * one / PEAK), rel=0.01)
    assert (result.model_flops, result.mfu) == (None, (None, None))
    given = plan(fn, half(8192, 8192), mesh={"x": 1}, model_flops=2 * one)
    assert given.mfu == pytest.approx((2 / 3, 1), rel=0.01)
    with pytest.raises(InputError, match="exceed the devices' peak"):
        plan(fn, half(8192, 8192), mesh={"x": 1}, model_flops=4 * one)


def test_callbacks_leave_the_program_the_planned_device_s():
    def fn(x):
        jax.debug.print("{}", x[0, 0], ordered=True)
        x = io_callback(abs, x, x, ordered=True)
        return lax.platform_dependent(x, cpu=lambda x: x, default=lambda x: x @ x)

    result = plan(fn, half(64, 64), mesh={"x": 1})
    assert (result.flops, result.step_seconds.high) == (2 * 64**3, None)


def test_a_permutation_takes_its_ring_s_measured_time_or_else_a_pair_s():
    @jax.shard_map(in_specs=P("x"), out_specs=P("x"))
    def fn(x):
        x = lax.ppermute(x, "x", [(i, i // 8 * 8 + (i + 1) % 8) for i in range(16)])
        x = lax.ppermute(x, "x", [(1, 2), (0, 1), (4, 5), (9, 9)])
        return lax.ppermute(x, "x", [(i, i + 1) for i in range(15)])

    times = {(8, 8): 1.0, (2, 2): 2.0, (2, 1): 3.0}
    points = [cost.Measurement("send_recv", n, *group, times[group]) for group in times for n in (64, 128)]
    result = plan(fn, half(16 * 64), mesh={"x": 16}, profile=cost.fit_profile(points), analytical=None)
    found = {(one.devices, one.devices_per_node): one.seconds for one in result.collectives}
    assert found == pytest.approx({(8, 8): 1.0, (3, 3): 2.0, (16, 8): 3.0})


@pytest.mark.filterwarnings("ignore:.*[Pp]allas.*:DeprecationWarning")
def test_work_that_devices_repeat_is_counted_whole_and_named():
    def kernel(x):
        return declared_kernel([x], results=1, flops=1000 * x.size)[0]

    def fn(x, w):
        split = jax.shard_map(kernel, in_specs=P("x"), out_specs=P("x"), check_vma=False)
        return lax.scan(lambda x, _: (split(x), None), x, length=3)[0], kernel(w @ w)

    result = plan(jax.jit(fn, in_shardings=(P("x"), P())), half(64, 64), half(64, 64), mesh={"x": 8})
    sharded, repeated = 3 * 1000 * 64**2, 1000 * 64**2 + 2 * 64**3
    assert result.flops == sharded // 8 + repeated
    assert f"{(sharded + 8 * repeated) / (sharded + repeated):.3g} times its share" in result.caveats[-1]


def test_a_thin_margin_of_memory_and_arguments_on_the_host_get_caveats():
    mesh = AbstractMesh((4,), ("x",), (AxisType.Auto,))
    x = half(4 * 12 * 2**10, 2**20, sharding=NamedSharding(mesh, P("x"), memory_kind="pinned_host"))
    result = plan(lambda x: jax.device_put(x, jax.memory.Space.Device) + 1, x, mesh=mesh)
    assert result.memory.fits is None
    host, *_, margin = result.caveats
    assert "on the host" in host
    assert result.step_seconds.high is None
    assert "may not fit" in margin


@pytest.mark.filterwarnings("ignore:.*[Ss]hardy:DeprecationWarning")
def test_replicated_arrays_stay_whole_with_shardy_turned_off():
    @jax.jit(in_shardings=(P("x"), P()), out_shardings=(None, P()))
    def fn(x, w):
        return lax.with_sharding_constraint(w * 2, P("x")), x + 1

    before = jax.config.jax_use_shardy_partitioner
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        result = plan(fn, half(64), half(1024), mesh={"x": 4})
    finally:
        jax.config.update("jax_use_shardy_partitioner", before)
    assert (result.memory.argument_nbytes, result.memory.output_nbytes) == (32 + 2048, 512 + 128)
    assert counts(result) == {("all_gather", 128, 4): 1}


def test_arrays_on_a_small_explicit_mesh_move_to_the_plan_s():
    small = jax.make_mesh((1,), ("data",), (AxisType.Explicit,))
    x = jax.device_put(jnp.ones((64, 32), jnp.bfloat16), NamedSharding(small, P("data")))
    weights = jnp.ones((32, 16), jnp.bfloat16)
    with jax.set_mesh(small):
        result = plan(lambda x: jax.sharding.reshard(x @ weights, P()), x, mesh={"data": 8})
        assert jax.sharding.get_mesh() == small
    assert counts(result) == {("all_gather", 2 * 64 * 16, 8): 1}


def test_one_device_with_given_figures_static_arguments_and_a_callback():
    @jax.jit(static_argnums=2)
    def fn(x, w, repeats):
        jax.debug.print("{}", repeats)
        return [lax.dot(x + i, w, precision="highest") for i in range(repeats)], lax.dot(x, x), x @ w.T

    device = cost.DeviceSpec(
        kind="NVIDIA Next",
        flops={jnp.float32: 1e12, "tf32": 4e12},
        memory_bytes_per_second=1e15,
        memory_nbytes=100,
    )
    x, flops = jax.ShapeDtypeStruct((512, 512), jnp.float32), 2 * 512**3
    result = cost.plan(lambda x, w: fn(x, w, 2)[:2], x, x, mesh={"x": 1}, device=device, efficiency=0.5)
    assert (result.model_flops, result.collectives, result.roofline_source) == (3 * flops, (), "given")
    assert result.compute_seconds == pytest.approx(2 * (2 * flops / 1e12 + flops / 4e12))
    assert result.mfu == pytest.approx((0.5, 0.5), rel=0.01)
    assert result.caveats == ()
    assert "DOES NOT FIT" in str(result)


def test_a_strided_convolution_and_its_gradient_on_tpus():
    def loss(kernel, images):
        numbers = "NHWC", "HWIO", "NHWC"
        return jnp.sin(lax.conv_general_dilated(images, kernel, (2, 2), "SAME", None, None, numbers)).sum()

    step = jax.jit(jax.grad(loss), in_shardings=(P(), P("data")))
    result = plan(step, half(3, 3, 4, 8), half(16, 32, 32, 4), mesh={"data": 4}, device="TPU v4")
    assert result.flops == 2 * (2 * 4 * 16 * 16 * 8 * 3 * 3 * 4)
    assert counts(result) == {("all_reduce", 2 * 3 * 3 * 4 * 8, 4): 1}


def test_a_function_bound_to_other_devices_is_refused_with_the_remedy():
    bound = jax.jit(jnp.sin, in_shardings=NamedSharding(Mesh(jax.devices()[:1], "data"), P("data")))
    with pytest.raises(InputError, match="bare PartitionSpecs"):
        plan(bound, half(8), mesh={"data": 8})


def test_custom_partitioning_is_refused_since_its_rules_stay_behind():
    fn = custom_partitioning(lambda x: x * 2)
    fn.def_partition(partition=lambda *_: None, sharding_rule="i -> i")
    with pytest.raises(InputError, match="custom_partitioning"):
        plan(jax.jit(fn, in_shardings=P("data")), half(8), mesh={"data": 8})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"mesh": (4, 2)}, "each axis's size"),
        ({"mesh": {"data": 0}}, "axis 'data' is 0"),
        ({"mesh": {"data": 3}}, "divi"),
        ({"mesh": {"rows": 4}}, "data"),
        ({"device": "H100"}, "H100 PCIe.*DeviceSpec"),
        ({"device": None}, "device is None"),
        ({"profile": "profile.json"}, "Profile.load"),
        ({"analytical": True}, "Network"),
        ({"devices_per_node": None}, "devices_per_node is missing"),
        ({"efficiency": 70}, "at most 1"),
        ({"model_flops": float("nan")}, "model_flops"),
    ],
)
def test_bad_options_are_named(options, cause):
    with pytest.raises(InputError, match=cause):
        plan(jax.jit(jnp.sin, in_shardings=P("data")), half(8), **{"mesh": {"data": 4}, **options})


@pytest.mark.parametrize(
    ("figures", "cause"),
    [
        ({"flops": {"bfloat16": True}}, "The bfloat16 peak is True"),
        ({"flops": 1e15}, "flops is"),
        ({"memory_bytes_per_second": True}, "memory_bytes_per_second is True"),
        ({"memory_bytes_per_second": float("inf")}, "memory_bytes_per_second is inf"),
        ({"memory_nbytes": True}, "memory_nbytes is True"),
        ({"memory_nbytes": -1}, "memory_nbytes is -1"),
    ],
)
def test_a_device_s_figures_must_be_numbers_above_0(figures, cause):
    device = dataclasses.replace(cost.device_spec(H100), **figures)
    with pytest.raises(InputError, match=cause):
        plan(jnp.sin, half(8), mesh={"data": 4}, device=device)


def test_the_compiler_s_refusal_comes_back():
    with pytest.raises(InputError, match=r"XLA cannot partition the function for 2 devices: ."):
        _partition.partition("not a program", 2)


def test_a_crash_of_the_compiler_comes_back(tmp_path, monkeypatch):
    child = tmp_path / "child.py"
    child.write_text(
        r"import os; os.write(2, b'Check failed' + b'\n  @ 0x7f xla' * 500); os.kill(os.getpid(), 9)"
    )
    monkeypatch.setattr(_partition, "_CHILD", child)
    with pytest.raises(ChildProcessError, match=r"signal 9.*Check failed$"):
        _partition.partition("", 2)
