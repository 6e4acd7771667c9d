"""Brings each step's operands to shared memory ahead of their use, by TMA or by `cp.async`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxfront.pallas._mosaic import BarrierRef, Ref, pl, plgpu
from jaxfront.pallas.assign._plan import BLOCK_ROWS, TILE_CENTROIDS, Plan


class SharedMemory(NamedTuple):
    """A block's scratch.

    Attributes:
        rows: A slot for each stage, or with resident rows for each step of a tile.
        centroids: A slot for each stage.
        stage_arrived: With TMA, a barrier for each stage.
        rows_arrived: With TMA and resident rows, one barrier for all of them.
    """

    rows: Ref
    centroids: Ref
    stage_arrived: BarrierRef | None = None
    rows_arrived: BarrierRef | None = None


def shared_memory_types(plan: Plan, columns: int) -> dict[str, pl.MemoryRef | plgpu.Barrier]:
    """The `scratch_types` that give the fields of `SharedMemory`."""
    tiling = plgpu.TilingTransform((8, plan.step_columns))  # type: ignore[abstract]
    swizzle = plgpu.SwizzleTransform(2 * plan.step_columns)  # type: ignore[abstract]
    tile_steps = columns // plan.step_columns

    def slots(count: int, rows: int) -> pl.MemoryRef:
        return plgpu.SMEM((count, rows, plan.step_columns), jnp.float16, transforms=(tiling, swizzle))

    types: dict[str, pl.MemoryRef | plgpu.Barrier] = {
        "rows": slots(tile_steps if plan.resident_rows else plan.stages, BLOCK_ROWS),
        "centroids": slots(plan.stages, TILE_CENTROIDS),
    }
    if plan.tma:
        types["stage_arrived"] = plgpu.Barrier(num_arrivals=_copies_per_step(plan), num_barriers=plan.stages)
        if plan.resident_rows:
            types["rows_arrived"] = plgpu.Barrier(num_arrivals=tile_steps)
    return types


class Pipeline:
    """One block's copies, which run `stages - 1` steps ahead of its products.

    Attributes:
        rows: The block's rows of `x`.
        split: Which part of the centroids it takes.
        first_tile: The first tile of that part.
        tiles: The tiles in it.
        tile_steps: The steps in a tile.
    """

    def __init__(self, plan: Plan, block: jax.Array, x: Ref, factors: Ref, shared: SharedMemory) -> None:
        self._plan = plan
        self._x = x
        self._factors = factors
        self._shared = shared
        self.rows = pl.ds(lax.div(block, plan.splits) * BLOCK_ROWS, BLOCK_ROWS)
        self.split = lax.rem(block, plan.splits)
        self.tile_steps = x.shape[1] // plan.step_columns
        all_tiles = factors.shape[0] // TILE_CENTROIDS
        self.first_tile: int | jax.Array = 0
        self.tiles: int | jax.Array = all_tiles
        if plan.splits > 1:
            self.first_tile = lax.div(self.split * all_tiles, plan.splits)
            self.tiles = lax.div((self.split + 1) * all_tiles, plan.splits) - self.first_tile

    def start(self) -> None:
        """Fills all stages but one, and the resident rows."""
        shared = self._shared
        if self._plan.resident_rows:
            for part in range(self.tile_steps):
                _copy(self._x.at[self.rows, self._columns(part)], shared.rows.at[part], shared.rows_arrived)
        for step in range(self._plan.stages - 1):
            self._fetch(jnp.int32(step))
        if shared.rows_arrived is not None:
            plgpu.barrier_wait(shared.rows_arrived)

    def wait(self, step: jax.Array) -> tuple[Ref, Ref]:
        """The step's columns of the block's rows, and of its tile of centroids, once they have arrived."""
        plan, shared = self._plan, self._shared
        slot = lax.rem(step, plan.stages)
        if shared.stage_arrived is not None:
            plgpu.barrier_wait(shared.stage_arrived.at[slot])
        else:
            plgpu.wait_gmem_to_smem((plan.stages - 2) * _copies_per_step(plan))
        rows_slot = lax.rem(step, self.tile_steps) if plan.resident_rows else slot
        return shared.rows.at[rows_slot], shared.centroids.at[slot]

    def refill(self, step: jax.Array) -> None:
        """Reuses the slot of the step before this one, which nothing may still be reading."""
        self._fetch(step + (self._plan.stages - 1))

    def fence_loads(self) -> None:
        """Orders this warpgroup's own loads from shared memory before later copies into it."""
        if self._plan.tma:
            plgpu.commit_smem()

    def finish(self) -> None:
        """Waits for the copies past the last step, which only `cp.async` makes."""
        if not self._plan.tma:
            plgpu.wait_gmem_to_smem(0)

    def _fetch(self, step: jax.Array) -> None:
        plan, shared = self._plan, self._shared
        slot = lax.rem(step, plan.stages)

        def copy() -> None:
            tile = self.first_tile + jnp.minimum(lax.div(step, self.tile_steps), self.tiles - 1)
            centroids = pl.ds(tile * TILE_CENTROIDS, TILE_CENTROIDS)
            columns = self._columns(lax.rem(step, self.tile_steps))
            barrier = None if shared.stage_arrived is None else shared.stage_arrived.at[slot]
            _copy(self._factors.at[centroids, columns], shared.centroids.at[slot], barrier)
            if not plan.resident_rows:
                _copy(self._x.at[self.rows, columns], shared.rows.at[slot], barrier)

        if plan.tma:
            pl.when(step < self.tiles * self.tile_steps)(copy)
        else:
            copy()  # cp.async is awaited by counting later copies, so the last tile is fetched again.

    def _columns(self, part: int | jax.Array) -> pl.Slice | slice:
        return pl.ds(part * self._plan.step_columns, self._plan.step_columns)


def _copies_per_step(plan: Plan) -> int:
    return 1 if plan.resident_rows else 2


def _copy(source: Ref, destination: Ref, barrier: BarrierRef | None) -> None:
    plgpu.copy_gmem_to_smem(source, destination, barrier, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)
