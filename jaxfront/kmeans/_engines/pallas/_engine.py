"""The Pallas kernel on JAX's default device."""

import threading

import jax

from jaxfront._core._dispatch import Implementation
from jaxfront.kmeans._engines.pallas._search import search, target_of
from jaxfront.kmeans._engines.xla._chunk import TILE_ROWS, DeviceChunk
from jaxfront.kmeans._engines.xla._engine import XlaEngine
from jaxfront.kmeans._engines.xla._screen import Screen

_MOST_SUM_TILE_VALUES = 1 << 21
_MOST_SUM_TILE_ROWS = 1 << 14
_INTERPRETER = threading.Lock()  # Its state is global, so it runs one kernel at a time, on any device.


class PallasEngine(XlaEngine):
    """The reference's chunks and integer sums, with a search on tensor cores."""

    def __init__(self, implementation: Implementation, columns: int, cosine: bool) -> None:
        super().__init__(cosine, threaded=False)
        self.implementation = implementation
        self._target = target_of(implementation)
        self.kernel = self._target.instruction
        # The host waits for each turn of a loop on a GPU, so a turn must be worth the wait.
        self._sum_tile_rows = max(TILE_ROWS, min(_MOST_SUM_TILE_ROWS, _MOST_SUM_TILE_VALUES // columns))

    def _search(self, chunk: DeviceChunk, screen: Screen) -> tuple[jax.Array, jax.Array]:
        if not self._target.interpret:
            return search(chunk, screen, self.cosine, self._target)
        with _INTERPRETER:
            return jax.block_until_ready(search(chunk, screen, self.cosine, self._target))
