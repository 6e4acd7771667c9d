"""Each check passes a sound program and catches the same program with a fault planted in it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxfront.pallas._mosaic import interpret_params, plgpu

Shape = jax.ShapeDtypeStruct


def swap_rows(rows, *, collide, **parallelism):
    def body(rows_ref, out_ref):
        me = lax.axis_index("worker")
        out_ref[0 if collide else 1 - me] = rows_ref[me]

    return plgpu.kernel(body, out_type=jax.typeof(rows), interpret=interpret_params(), **parallelism)(rows)


@pytest.mark.parametrize(
    "parallelism",
    [{"grid": (2,), "grid_names": ("worker",)}, {"num_threads": 2, "thread_name": "worker"}],
    ids=["blocks", "warpgroups"],
)
def test_a_race_is_caught(parallelism):
    rows = jnp.arange(256).reshape(2, 128)
    with pytest.raises(Exception, match="RACE DETECTED"):
        swap_rows(rows, collide=True, **parallelism).block_until_ready()
    # A failed callback would otherwise be reported again by the next ordered one.
    jax._src.dispatch.runtime_tokens.clear()
    np.testing.assert_array_equal(swap_rows(rows, collide=False, **parallelism), rows[::-1])


def iterate(values, copies=1):
    """Keeps all of `values` in one warpgroup's registers through a loop, and stages them in shared memory."""

    def body(values_ref, out_ref, staged_ref):
        staged_ref[0] = values_ref[...]
        out_ref[...] = lax.fori_loop(0, 1000, lambda _, held: held * held + 1, staged_ref[0])

    scratch = [plgpu.SMEM((copies, *values.shape), values.dtype)]
    return plgpu.kernel(body, out_type=Shape(values.shape, values.dtype), scratch_types=scratch)(values)


def test_a_spill_is_caught(compile_for):
    sound = compile_for("h100", iterate, Shape((128 * 32,), jnp.float32), name="planted: nothing")
    sound.assert_no_spills()
    (kernel,) = sound.kernels
    assert kernel.registers >= 32
    assert 128 * 32 * 4 <= kernel.shared_nbytes <= 128 * 32 * 4 + 1024

    # A thread has at most 255 registers.
    faulty = compile_for("h100", iterate, Shape((128 * 272,), jnp.float32), name="planted: a spill")
    with pytest.raises(AssertionError, match=r"spills \d+ bytes"):
        faulty.assert_no_spills()


@pytest.mark.parametrize(("gpu", "opcode"), [("l4", "HMMA"), ("h100", "HGMMA")])
def test_a_kernel_without_tensor_cores_is_caught(compile_for, gpu, opcode):
    program = compile_for(gpu, iterate, Shape((128 * 32,), jnp.float32), name="planted: nothing")
    assert program.kernels[0].count("FFMA") >= 32
    with pytest.raises(AssertionError, match=f"no kernel has {opcode}"):
        program.assert_tensor_cores()


def test_too_much_shared_memory_is_caught(compile_for):
    with pytest.raises(RuntimeError, match="shared memory, more than l4 has"):
        compile_for("l4", functools.partial(iterate, copies=8), Shape((128 * 32,), jnp.float32))


def test_a_program_without_kernels_does_not_pass_for_one_without_spills(compile_for):
    with pytest.raises(AssertionError, match="no Mosaic kernel"):
        compile_for("h100", jnp.negative, Shape((8,), jnp.float32)).assert_no_spills()


def test_a_matrix_of_all_distances_is_caught(compile_for):
    n, k = 4096, 512

    def nearest(points, centroids, *, fused):
        distances = jnp.abs(points[:, None] - centroids[None, :])
        return (distances if fused else lax.optimization_barrier(distances)).min(1)

    shapes = Shape((n,), jnp.float32), Shape((k,), jnp.float32)
    compile_for("h100", functools.partial(nearest, fused=True), *shapes).assert_temporaries_below(n * k)
    with pytest.raises(AssertionError, match="temporaries take"):
        compile_for("h100", functools.partial(nearest, fused=False), *shapes).assert_temporaries_below(n * k)


def test_a_copied_table_is_caught(compile_for):
    table, nbytes = Shape((2**20, 128), jnp.int32), 2**29

    def clear_a_row(table):
        ref = jax.new_ref(table)

        def body():
            ref[3] = jnp.zeros(128, jnp.int32)

        plgpu.kernel(body, out_type=())()
        return jax.freeze(ref)

    def and_read_the_old_table(table):
        cleared = clear_a_row(table)
        return cleared, (cleared != table).sum()

    compile_for("h100", clear_a_row, table, donate_argnums=0, name="planted: nothing").assert_in_place(nbytes)
    for function, donated in [(clear_a_row, ()), (and_read_the_old_table, 0)]:
        program = compile_for("h100", function, table, donate_argnums=donated, name="planted: a copy")
        with pytest.raises(AssertionError, match="the table is copied"):
            program.assert_in_place(nbytes)


def test_floating_point_atomics_are_caught(compile_for):
    def sums(dtype):
        add = functools.partial(jax.ops.segment_sum, num_segments=100)
        shapes = Shape((4096, 64), dtype), Shape((4096,), jnp.int32)
        return compile_for("h100", add, *shapes, xla_gpu_exclude_nondeterministic_ops=False)

    sums(jnp.int32).assert_no_float_atomics()
    for dtype in (jnp.float32, jnp.bfloat16):
        with pytest.raises(AssertionError, match="floating-point atomics"):
            sums(dtype).assert_no_float_atomics()


def test_a_scatter_that_becomes_a_sort_or_a_loop_is_caught(compile_for):
    def write(unique, **options):
        def scatter(records, slots, words):
            return records.at[slots].set(words, mode="drop", unique_indices=unique)

        shapes = Shape((2**26, 128), jnp.uint32), Shape((8,), jnp.int32), Shape((8, 128), jnp.uint32)
        return compile_for("h100", scatter, *shapes, donate_argnums=0, **options)

    write(unique=True).assert_no_expanded_scatters()
    with pytest.raises(AssertionError, match=r"XLA added \['sort'\]"):
        write(unique=False).assert_no_expanded_scatters()
    with pytest.raises(AssertionError, match=r"XLA added \['while'\]"):
        write(
            unique=False, xla_disable_hlo_passes="scatter_determinism_expander"
        ).assert_no_expanded_scatters()
