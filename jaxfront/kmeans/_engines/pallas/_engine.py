"""The Pallas kernel on JAX's default device."""

import threading

import jax

from jaxfront._core._dispatch import Implementation
from jaxfront.kmeans._engines.pallas import _ops as _pallas
from jaxfront.kmeans._engines.xla._engine import XlaEngine
from jaxfront.kmeans._engines.xla._ops import Chunk, Screen

_SUM_ENTRIES, _SUM_ROWS = 1 << 21, 1 << 14
_INTERPRETER = threading.Lock()  # Its state is global, so it runs one kernel at a time, on any device.


class PallasEngine(XlaEngine):
    """The reference's chunks and integer sums, with a search on tensor cores."""

    def __init__(self, implementation: Implementation, columns: int, cosine: bool) -> None:
        super().__init__(cosine)
        self.implementation = implementation
        self._target = _pallas.target_of(implementation)
        self._threads = 1
        self.kernel = self._target.instruction
        # The host waits for each turn of a loop on a GPU, so a turn must be worth the wait.
        self._sum_tile = max(self._sum_tile, min(_SUM_ROWS, _SUM_ENTRIES // columns))

    def _search(self, chunk: Chunk, screen: Screen) -> tuple[jax.Array, jax.Array]:
        if not self._target.interpret:
            return _pallas.search(chunk, screen, self.cosine, self._target)
        with _INTERPRETER:
            return jax.block_until_ready(_pallas.search(chunk, screen, self.cosine, self._target))
