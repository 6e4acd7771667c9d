"""Each row's most promising centroids, from a float16 product that never leaves the registers."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxfront.pallas._mosaic import interpret_params, pl, plgpu
from jaxfront.pallas.assign._ranking import CANDIDATES, Ranking, merge

ROWS, TILE, DEPTH = 128, 128, 64
"""What the numbers of rows, centroids and columns must be multiples of."""

_HOPPER = 9.0
_MOST_STAGES = 4
_COLUMNS_A_SHARE = 256


class Target(NamedTuple):
    """The GPU to write for, by its compute capability, and whether the interpreter stands in for it."""

    capability: float
    interpret: bool = False

    @property
    def instruction(self) -> str:
        return "wgmma" if self.capability == _HOPPER else "mma"


class _Plan(NamedTuple):
    """A step multiplies `depth` columns of a block's rows with those of a tile of centroids.

    Rows that do not stay in shared memory are read again for each tile. So that L2 holds those of all running
    blocks, the centroids are then cut into `shares`, and neighbouring blocks take the same rows.
    """

    wgmma: bool
    tma: bool
    depth: int
    stages: int
    rows_stay: bool
    shares: int


def _plan(capability: float, tiles: int, columns: int) -> _Plan:
    """The deepest pipeline with which two blocks share a multiprocessor.

    One block then ranks its products while the other keeps the tensor cores busy.
    """
    shared_kib = {8.0: 164, 8.7: 164, 9.0: 228, 10.0: 228, 10.3: 228}.get(capability, 100)
    nbytes = (shared_kib // 2 - 2) << 10  # The driver keeps 1 KiB a block, and barriers take a little.
    wgmma = capability == _HOPPER
    depth = DEPTH if wgmma else DEPTH // 2  # The operands of mma take registers too.
    beside_rows = (nbytes - 2 * ROWS * columns) // (2 * TILE * depth)
    rows_stay = beside_rows >= 3
    stages = beside_rows if rows_stay else nbytes // (2 * (ROWS + TILE) * depth)
    shares = 1 if rows_stay else min(tiles, -(-columns // _COLUMNS_A_SHARE))
    return _Plan(wgmma, capability >= _HOPPER, depth, min(stages, _MOST_STAGES), rows_stay, shares)


class _Pipeline:
    """Brings each step's operands to shared memory, `stages - 1` steps ahead, by TMA or by cp.async."""

    def __init__(
        self, plan: _Plan, rows: Any, share: Any, x: Any, factors: Any, scratch: dict[str, Any]
    ) -> None:
        self._plan, self._rows, self._x, self._factors = plan, rows, x, factors
        self._left, self._right, self._arrived = scratch["left"], scratch["right"], scratch.get("arrived")
        self._rows_arrived = scratch.get("rows_arrived")
        tiles, self.parts = factors.shape[0] // TILE, x.shape[1] // plan.depth
        self.first_tile: Any = 0
        self.tiles: Any = tiles
        if plan.shares > 1:
            self.first_tile = lax.div(share * tiles, plan.shares)
            self.tiles = lax.div((share + 1) * tiles, plan.shares) - self.first_tile

    @staticmethod
    def scratch(plan: _Plan, columns: int) -> dict[str, Any]:
        tiling = plgpu.TilingTransform((8, plan.depth))  # type: ignore[abstract]
        swizzle = plgpu.SwizzleTransform(2 * plan.depth)  # type: ignore[abstract]
        parts = columns // plan.depth
        shapes = {"left": (parts if plan.rows_stay else plan.stages, ROWS), "right": (plan.stages, TILE)}
        scratch: dict[str, Any] = {
            name: plgpu.SMEM((*shape, plan.depth), jnp.float16, transforms=(tiling, swizzle))
            for name, shape in shapes.items()
        }
        if plan.tma:
            scratch["arrived"] = plgpu.Barrier(num_arrivals=2 - plan.rows_stay, num_barriers=plan.stages)
            if plan.rows_stay:
                scratch["rows_arrived"] = plgpu.Barrier(num_arrivals=parts)
        return scratch

    def start(self) -> None:
        if self._plan.rows_stay:
            for part in range(self.parts):
                self._copy(
                    self._x.at[self._rows, self._columns(part)], self._left.at[part], self._rows_arrived
                )
        for step in range(self._plan.stages - 1):
            self._fetch(jnp.int32(step))
        if self._rows_arrived is not None:
            plgpu.barrier_wait(self._rows_arrived)

    def wait(self, step: jax.Array) -> tuple[Any, Any]:
        """The step's part of the rows, [ROWS, depth], and of the centroids, [TILE, depth]."""
        plan, slot = self._plan, lax.rem(step, self._plan.stages)
        if self._arrived is not None:
            plgpu.barrier_wait(self._arrived.at[slot])
        else:
            plgpu.wait_gmem_to_smem((plan.stages - 2) * (2 - plan.rows_stay))
        return self._left.at[lax.rem(step, self.parts) if plan.rows_stay else slot], self._right.at[slot]

    def refill(self, step: jax.Array) -> None:
        """Reuses the slot of the step before this one, which nothing may still be reading."""
        self._fetch(step + (self._plan.stages - 1))

    def fence_loads(self) -> None:
        """Orders this warpgroup's own loads from shared memory before later copies into it."""
        if self._plan.tma:
            plgpu.commit_smem()

    def finish(self) -> None:
        if not self._plan.tma:
            plgpu.wait_gmem_to_smem(0)

    def _fetch(self, step: jax.Array) -> None:
        plan, slot = self._plan, lax.rem(step, self._plan.stages)

        def copy() -> None:
            tile = self.first_tile + jnp.minimum(lax.div(step, self.parts), self.tiles - 1)
            centroids, columns = pl.ds(tile * TILE, TILE), self._columns(lax.rem(step, self.parts))
            barrier = None if self._arrived is None else self._arrived.at[slot]
            self._copy(self._factors.at[centroids, columns], self._right.at[slot], barrier)
            if not plan.rows_stay:
                self._copy(self._x.at[self._rows, columns], self._left.at[slot], barrier)

        if plan.tma:
            pl.when(step < self.tiles * self.parts)(copy)
        else:
            copy()  # cp.async is awaited by counting later copies, so the last tile is fetched again.

    def _columns(self, part: Any) -> Any:
        return pl.ds(part * self._plan.depth, self._plan.depth)

    @staticmethod
    def _copy(source: Any, destination: Any, barrier: Any) -> None:
        plgpu.copy_gmem_to_smem(source, destination, barrier, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)


def _products_by_wgmma(pipeline: _Pipeline, tile: jax.Array) -> jax.Array:
    def multiply(products: Any) -> jax.Array:
        @pl.loop(0, pipeline.parts)
        def _(part: jax.Array) -> None:
            step = tile * pipeline.parts + part
            left, right = pipeline.wait(step)
            plgpu.wgmma(products, left, right.transpose((1, 0)))
            plgpu.wgmma_wait(1)
            pipeline.refill(step)

        return products[...]

    return pl.run_scoped(multiply, plgpu.ACC((ROWS, TILE), jnp.float32))


def _products_by_mma(mma: Callable[..., Any], pipeline: _Pipeline, tile: jax.Array) -> jax.Array:
    def multiply(part: jax.Array, products: jax.Array) -> jax.Array:
        step = tile * pipeline.parts + part
        left, right = pipeline.wait(step)
        pipeline.fence_loads()
        pipeline.refill(step)
        a = plgpu.load(left, layout=plgpu.Layout.MMA_LHS(jnp.float16))
        return mma(products, a, plgpu.load(right.T, layout=plgpu.Layout.MMA_RHS(jnp.float16)))

    zeros = plgpu.layout_cast(jnp.zeros((ROWS, TILE), jnp.float32), plgpu.Layout.MMA_ACC(jnp.float16))
    # Unrolled, the loop would take the last free registers and overflow the instruction cache.
    return lax.fori_loop(0, pipeline.parts + lax.optimization_barrier(tile) - tile, multiply, zeros)


def _interpreted_mma(products: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    """The interpreter has no rule for the instruction."""
    return products + jnp.dot(a.astype(jnp.float32), b.astype(jnp.float32), precision=lax.Precision.HIGHEST)


@functools.partial(jax.jit, static_argnames="target")
def shortlist(
    x: jax.Array, sizes: jax.Array, factors: jax.Array, offsets: jax.Array, margins: jax.Array, target: Target
) -> tuple[jax.Array, jax.Array]:
    """Ranks the bounds `x @ factors.T + offsets - sizes[:, None] * margins`. A NaN spoils its own row.

    A block is one warpgroup. It takes `ROWS` rows past its share of the centroids, a tile at a time, and has
    its own part of the results, so blocks cannot race. Within it, a slot of shared memory is refilled only
    once the step that read it has ended, and Mosaic makes the four warps meet before each copy.

    Args:
      x, sizes: float16 [n, d] and float32 [n].
      factors, offsets, margins: float16 [k, d], and float32 [k] twice.

    Returns:
      int32 labels [CANDIDATES, n] and float32 bounds [CANDIDATES + 1, n], as `Ranking.result` describes.
    """
    (n, columns), k = x.shape, len(factors)
    if n % ROWS or k % TILE or columns % DEPTH:
        raise ValueError(f"Pad (n, k, d) = {(n, k, columns)} to multiples of {(ROWS, TILE, DEPTH)}.")
    plan = _plan(target.capability, k // TILE, columns)
    layout: Any = plgpu.Layout.WGMMA if plan.wgmma else plgpu.Layout.MMA_ACC(jnp.float16)
    by_mma = functools.partial(_products_by_mma, _interpreted_mma if target.interpret else plgpu.mma)
    products_of = _products_by_wgmma if plan.wgmma else by_mma

    @jax.enable_x64(False)  # `vmap` traces it again, under the caller's setting.
    def assignment(
        x: Any, sizes: Any, factors: Any, offsets: Any, margins: Any, labels: Any, bounds: Any, **scratch: Any
    ) -> None:
        block = lax.axis_index("block")
        rows, share = pl.ds(lax.div(block, plan.shares) * ROWS, ROWS), lax.rem(block, plan.shares)
        pipeline = _Pipeline(plan, rows, share, x, factors, scratch)
        pipeline.start()
        row_sizes = plgpu.load(sizes.at[rows], layout=layout.reduce(1), optimized=False)

        def rank_tile(tile: jax.Array, ranking: Ranking) -> Ranking:
            products, first = products_of(pipeline, tile), (pipeline.first_tile + tile) * TILE

            def of_centroids(values: Any) -> jax.Array:
                row = plgpu.load(values.at[pl.ds(first, TILE)], layout=layout.reduce(0), optimized=False)
                return plgpu.layout_cast(lax.broadcast_in_dim(row, products.shape, (1,)), layout)

            errors = lax.broadcast_in_dim(row_sizes, products.shape, (0,)) * of_centroids(margins)
            return ranking.add(products + (of_centroids(offsets) - errors), first)

        ranking = lax.fori_loop(0, pipeline.tiles, rank_tile, Ranking.empty(ROWS, layout))
        pipeline.finish()
        for output, results in zip((labels, bounds), ranking.result(layout), strict=True):
            for place, values in enumerate(results):
                output[share, place, rows] = values

    with jax.enable_x64(False):
        labels, bounds = plgpu.kernel(
            assignment,
            out_type=(
                jax.ShapeDtypeStruct((plan.shares, CANDIDATES, n), jnp.int32),
                jax.ShapeDtypeStruct((plan.shares, CANDIDATES + 1, n), jnp.float32),
            ),
            scratch_types=_Pipeline.scratch(plan, columns),
            grid=(n // ROWS * plan.shares,),
            grid_names=("block",),
            compiler_params=plgpu.CompilerParams(reduction_scratch_bytes=0),
            interpret=interpret_params(target.interpret),
        )(x, sizes, factors, offsets, margins)
    return merge(labels, bounds)
