"""The shape of the kernel for a GPU and a size of problem."""

from typing import NamedTuple

BLOCK_ROWS = 128
TILE_CENTROIDS = 128
COLUMN_MULTIPLE = 64

_HOPPER = 9.0
_SHARED_KIB_BY_CAPABILITY = {8.0: 164, 8.7: 164, 9.0: 228, 10.0: 228, 10.3: 228}  # Of a multiprocessor.
_LEAST_SHARED_KIB = 100
_LEAST_STAGES = 3
_MOST_STAGES = 4
_COLUMNS_PER_SPLIT = 256
_HALF_NBYTES = 2


class Target(NamedTuple):
    """The GPU to write for, by its compute capability, and whether the interpreter stands in for it."""

    capability: float
    interpret: bool = False

    @property
    def instruction(self) -> str:
        return "wgmma" if self.capability == _HOPPER else "mma"


class Plan(NamedTuple):
    """How a block goes through its centroids. A step multiplies some columns of its rows and of one tile.

    Attributes:
        wgmma: Whether it multiplies by `wgmma`, or else by `mma`.
        tma: Whether it copies by TMA, or else by `cp.async`.
        step_columns: The columns of a step.
        stages: The steps whose operands shared memory holds.
        resident_rows: Whether the block's rows stay in shared memory, or are read again for each tile.
        splits: How many neighbouring blocks take the same rows, each with a part of the centroids. If rows
            are read again, this lets L2 hold those of all running blocks.
    """

    wgmma: bool
    tma: bool
    step_columns: int
    stages: int
    resident_rows: bool
    splits: int


def plan_for(target: Target, tiles: int, columns: int) -> Plan:
    """The deepest pipeline with which two blocks share a multiprocessor.

    One block then ranks its products while the other keeps the tensor cores busy.
    """
    shared_kib = _SHARED_KIB_BY_CAPABILITY.get(target.capability, _LEAST_SHARED_KIB)
    block_nbytes = (shared_kib // 2 - 2) << 10  # The driver keeps 1 KiB a block, and barriers take a little.
    wgmma = target.instruction == "wgmma"
    step_columns = COLUMN_MULTIPLE if wgmma else COLUMN_MULTIPLE // 2  # mma's operands take registers too.

    rows_nbytes = _HALF_NBYTES * BLOCK_ROWS * columns
    stages = (block_nbytes - rows_nbytes) // (_HALF_NBYTES * TILE_CENTROIDS * step_columns)
    resident_rows = stages >= _LEAST_STAGES
    if not resident_rows:
        stages = block_nbytes // (_HALF_NBYTES * (BLOCK_ROWS + TILE_CENTROIDS) * step_columns)
    return Plan(
        wgmma=wgmma,
        tma=target.capability >= _HOPPER,
        step_columns=step_columns,
        stages=min(stages, _MOST_STAGES),
        resident_rows=resident_rows,
        splits=1 if resident_rows else min(tiles, -(-columns // _COLUMNS_PER_SPLIT)),
    )
