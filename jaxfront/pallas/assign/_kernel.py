"""Each row's most promising centroids, from a float16 product that never leaves the registers."""

import functools
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxfront.pallas._mosaic import Accumulator, BarrierRef, Layout, Ref, interpret_params, pl, plgpu
from jaxfront.pallas.assign._pipeline import Pipeline, SharedMemory, shared_memory_types
from jaxfront.pallas.assign._plan import BLOCK_ROWS, COLUMN_MULTIPLE, TILE_CENTROIDS, Plan, Target, plan_for
from jaxfront.pallas.assign._ranking import CANDIDATES, Ranking, merge

_Buffer = TypeVar("_Buffer")


class Operands(NamedTuple, Generic[_Buffer]):
    """The terms of the bounds `x @ factors.T + offsets - sizes[:, None] * margins`: arrays, or their refs.

    Attributes:
        x: The rows, float16 [n, d].
        sizes: What the rows' errors grow with, float32 [n].
        factors: The centroids' side of the product, float16 [k, d].
        offsets: float32 [k].
        margins: The centroids' errors for each unit of size, float32 [k].
    """

    x: _Buffer
    sizes: _Buffer
    factors: _Buffer
    offsets: _Buffer
    margins: _Buffer


@functools.partial(jax.jit, static_argnames="target")
def shortlist(operands: Operands[jax.Array], target: Target) -> tuple[jax.Array, jax.Array]:
    """Ranks each row's bounds. A NaN spoils its own row.

    A block is one warpgroup. It takes `BLOCK_ROWS` rows past its part of the centroids, a tile at a time, and
    has its own part of the results, so blocks cannot race. Within it, a slot of shared memory is refilled
    only once the step that read it has ended, and Mosaic makes the four warps meet before each copy.

    Returns:
        int32 labels [CANDIDATES, n] and float32 bounds [CANDIDATES + 1, n], as `Ranking.result` describes.
    """
    n, columns = operands.x.shape
    k = len(operands.factors)
    if n % BLOCK_ROWS or k % TILE_CENTROIDS or columns % COLUMN_MULTIPLE:
        multiples = (BLOCK_ROWS, TILE_CENTROIDS, COLUMN_MULTIPLE)
        raise ValueError(f"Pad (n, k, d) = {(n, k, columns)} to multiples of {multiples}.")
    plan = plan_for(target, k // TILE_CENTROIDS, columns)

    @jax.enable_x64(False)  # `vmap` traces it again, under the caller's setting.
    def assignment(*refs: Ref, rows: Ref, centroids: Ref, **barriers: BarrierRef) -> None:
        *inputs, labels, bounds = refs
        shared = SharedMemory(rows, centroids, **barriers)
        _block(plan, target, Operands(*inputs), (labels, bounds), shared)

    with jax.enable_x64(False):
        labels, bounds = plgpu.kernel(
            assignment,
            out_type=(
                jax.ShapeDtypeStruct((plan.splits, CANDIDATES, n), jnp.int32),
                jax.ShapeDtypeStruct((plan.splits, CANDIDATES + 1, n), jnp.float32),
            ),
            scratch_types=shared_memory_types(plan, columns),
            grid=(n // BLOCK_ROWS * plan.splits,),
            grid_names=("block",),
            compiler_params=plgpu.CompilerParams(reduction_scratch_bytes=0),
            interpret=interpret_params(target.interpret),
        )(*operands)
    return merge(labels, bounds)


def _block(
    plan: Plan, target: Target, operands: Operands[Ref], outputs: tuple[Ref, Ref], shared: SharedMemory
) -> None:
    layout: Layout = plgpu.Layout.WGMMA if plan.wgmma else plgpu.Layout.MMA_ACC(jnp.float16)
    pipeline = Pipeline(plan, lax.axis_index("block"), operands.x, operands.factors, shared)
    pipeline.start()
    sizes = plgpu.load(operands.sizes.at[pipeline.rows], layout=layout.reduce(1), optimized=False)

    def rank_tile(tile: jax.Array, ranking: Ranking) -> Ranking:
        if plan.wgmma:
            products = _products_by_wgmma(pipeline, tile)
        else:
            products = _products_by_mma(pipeline, tile, _interpreted_mma if target.interpret else plgpu.mma)
        first = (pipeline.first_tile + tile) * TILE_CENTROIDS

        def of_centroids(values: Ref) -> jax.Array:
            row = plgpu.load(
                values.at[pl.ds(first, TILE_CENTROIDS)], layout=layout.reduce(0), optimized=False
            )
            return plgpu.layout_cast(lax.broadcast_in_dim(row, products.shape, (1,)), layout)

        errors = lax.broadcast_in_dim(sizes, products.shape, (0,)) * of_centroids(operands.margins)
        return ranking.add(products + (of_centroids(operands.offsets) - errors), first)

    ranking = lax.fori_loop(0, pipeline.tiles, rank_tile, Ranking.empty(BLOCK_ROWS, layout))
    pipeline.finish()
    for output, results in zip(outputs, ranking.result(layout), strict=True):
        for rank, values in enumerate(results):
            output[pipeline.split, rank, pipeline.rows] = values


def _products_by_wgmma(pipeline: Pipeline, tile: jax.Array) -> jax.Array:
    def multiply(products: Accumulator) -> jax.Array:
        @pl.loop(0, pipeline.tile_steps)
        def _(part: jax.Array) -> None:
            step = tile * pipeline.tile_steps + part
            rows, centroids = pipeline.wait(step)
            plgpu.wgmma(products, rows, centroids.transpose((1, 0)))
            plgpu.wgmma_wait(1)
            pipeline.refill(step)

        return products[...]  # type: ignore[index]

    return pl.run_scoped(multiply, plgpu.ACC((BLOCK_ROWS, TILE_CENTROIDS), jnp.float32))


def _products_by_mma(
    pipeline: Pipeline, tile: jax.Array, mma: Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
) -> jax.Array:
    def multiply(part: jax.Array, products: jax.Array) -> jax.Array:
        step = tile * pipeline.tile_steps + part
        rows, centroids = pipeline.wait(step)
        pipeline.fence_loads()
        pipeline.refill(step)
        left = plgpu.load(rows, layout=plgpu.Layout.MMA_LHS(jnp.float16))
        right = plgpu.load(centroids.T, layout=plgpu.Layout.MMA_RHS(jnp.float16))
        return mma(products, left, right)

    zeros = jnp.zeros((BLOCK_ROWS, TILE_CENTROIDS), jnp.float32)
    zeros = plgpu.layout_cast(zeros, plgpu.Layout.MMA_ACC(jnp.float16))
    # The barrier hides the count. Unrolled, the loop would take the last free registers and overflow the
    # instruction cache.
    return lax.fori_loop(0, pipeline.tile_steps + lax.optimization_barrier(tile) - tile, multiply, zeros)


def _interpreted_mma(products: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    """The interpreter has no rule for the instruction."""
    return products + jnp.dot(a.astype(jnp.float32), b.astype(jnp.float32), precision=lax.Precision.HIGHEST)
