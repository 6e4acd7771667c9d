"""The assignment as compiled for each GPU, at real sizes."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct as Shape
from jax.sharding import PartitionSpec as P

from jaxfront import kmeans
from jaxfront.kmeans import _assign
from jaxfront.kmeans._engines.pallas import _search
from jaxfront.kmeans._engines.xla._chunk import DeviceChunk
from jaxfront.kmeans._engines.xla._screen import screen_of
from jaxfront.kmeans._engines.xla._sums import Additions, add_rows
from jaxfront.kmeans._stream._placement import all_reduce
from jaxfront.pallas.assign._kernel import Operands, shortlist
from jaxfront.pallas.assign._plan import Target
from tests.pallas.compiler import GPUS

N, K = 131_072, 2560
SPARE_SHARED_NBYTES = 1024  # The driver's, for each block.


def target_of(gpu):
    major, minor = GPUS[gpu].capability
    return Target(major + minor / 10)


def compile_kernel(compile_for, gpu, k, d):
    rows = Shape((N, d), jnp.float16), Shape((N,), jnp.float32)
    centroids = Shape((k, d), jnp.float16), Shape((k,), jnp.float32), Shape((k,), jnp.float32)
    kernel = functools.partial(shortlist, target=target_of(gpu))
    program = compile_for(gpu, kernel, Operands(*rows, *centroids), name=f"assignment, {N} x {d}, k = {k}")
    program.assert_no_spills()
    program.assert_tensor_cores()
    program.assert_temporaries_below(N * d // 4)
    return program.kernels[0]


@pytest.mark.parametrize("d", [256, 768])
@pytest.mark.parametrize("gpu", GPUS)
def test_two_blocks_fit_a_multiprocessor_and_copies_run_ahead(compile_for, gpu, d):
    kernel = compile_kernel(compile_for, gpu, K, d)
    room = GPUS[gpu].block_shared_nbytes + SPARE_SHARED_NBYTES
    assert room / 4 < kernel.shared_nbytes + SPARE_SHARED_NBYTES <= room / 2
    assert kernel.count("FMNMX") + kernel.count("FMNMX3") + kernel.count("LOP3") < 6 * 128
    if gpu in ("h100", "b200"):
        assert kernel.count("UTMALDG") >= 3
        # The interpreter sees no race within a warpgroup. Its warps must meet before a stage is refilled.
        before_refill = kernel.ptx[: kernel.ptx.rindex("cp.async.bulk.tensor")]
        # A refill follows the last step's reads or, where the loop was rotated, this step's wait.
        since = max(map(before_refill.rfind, ("wgmma.wait_group", "ldmatrix", "mbarrier.try_wait")))
        assert since > 0
        assert "bar.sync" in before_refill[since:]
        return
    # The interpreter lacks cp.async. A step must wait for all but the copies of the steps after it, and the
    # warps must meet before they read what others have copied.
    start, loop = kernel.ptx.split("cp.async.wait_group", 1)
    later, each = int(re.match(r"\s+(\d+)", loop)[1]), loop.count("cp.async.commit_group")
    assert later >= each
    assert start.count("cp.async.commit_group") == later + each
    assert loop.index("bar.sync") < min(loop.index("ldmatrix"), loop.index("cp.async.cg"))


def test_centroids_past_2_to_the_31_entries_have_64_bit_offsets(compile_for):
    # TMA takes a row and a column. Only cp.async needs their product.
    kernel = compile_kernel(compile_for, "a100", 2**20, 4096)
    assert re.search(rf"mul\.wide\.[su]32\s+%rd\d+, %r\d+, {2 * 4096};", kernel.ptx)
    assert not re.search(r"mul\.lo\.[su]32.*, (4096|8192);", kernel.ptx)


def test_a_lloyd_step_on_eight_h100s_has_one_all_reduce_and_no_n_by_k_temporary(compile_for):
    d, tile = 256, 8192

    def search_and_sum(x, centroids):
        chunk, screen = DeviceChunk(x, 0, N, N), screen_of(centroids, K, False)
        labels, distances = _search.search(chunk, screen, False, Target(9.0))
        additions = Additions._make(a.reshape(-1, tile) for a in (jnp.arange(N), labels, jnp.ones(N)))
        sums = jnp.zeros((K, 2, d), jnp.int64)
        sums = add_rows(sums, chunk, additions, N // tile, jnp.ones(d), 2.0**31, False)
        return labels, distances, sums

    def step(x, centroids):
        each = jax.shard_map(
            search_and_sum, in_specs=(P("devices"), P()), out_specs=P("devices"), check_vma=False
        )
        with jax.enable_x64(True):
            *rows, sums = each(x, centroids)
            return rows, all_reduce(jax.sharding.get_abstract_mesh())(sums)

    arrays = Shape((8 * N, d), jnp.float32), Shape((K, d), jnp.float32)
    program = compile_for("h100", step, *arrays, count=8, name=f"Lloyd step, 8 x {N} x {d}, k = {K}")
    program.assert_no_spills()
    program.assert_tensor_cores()
    program.assert_temporaries_below(N * K)
    program.assert_no_float_atomics()
    program.assert_no_expanded_scatters()
    assert re.search(r"\b(atom|red)\.[\w.]*add\.[su]64", program.xla_ptx)
    collectives = r"all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute|collective-broadcast"
    ((result, op),) = re.findall(rf" = (.*?) ({collectives})(?:-start)?\(", program.hlo)
    assert (op, set(re.findall(r"\w+\[[\d,]*\]", result))) == ("all-reduce", {f"s64[{K},2,{d}]"})


@pytest.mark.large
@pytest.mark.parametrize(("gpu", "dtype"), [("a100", "bfloat16"), ("l4", "float16"), ("b200", "float32")])
def test_all_of_assign_has_no_n_by_k_temporary(compile_for, gpu, dtype):
    target = target_of(gpu)

    def assign(x, centroids):
        with jax.enable_x64(True):
            return _assign._search(x, centroids, False, jnp.float32, target)

    program = compile_for(
        gpu, assign, Shape((N, 256), dtype), Shape((K, 256), dtype), name=f"assign, {dtype}"
    )
    program.assert_no_spills()
    program.assert_tensor_cores()
    program.assert_temporaries_below(N * K)


def test_assign_lowers_under_x64_vmap_and_shard_map(monkeypatch):
    monkeypatch.setattr(_search, "target_of", lambda implementation: Target(9.0))
    assign = jax.vmap(functools.partial(kmeans.assign, implementation="pallas_interpreter"), (0, None))
    mesh = jax.sharding.AbstractMesh((2,), ("a",), axis_types=(jax.sharding.AxisType.Auto,))
    sharded = jax.jit(jax.shard_map(assign, mesh=mesh, in_specs=(P("a"), P()), out_specs=P("a")))
    with jax.enable_x64(True):
        traced = sharded.trace(Shape((4, 300, 2), jnp.float16), Shape((9, 2), jnp.float64))
        assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
