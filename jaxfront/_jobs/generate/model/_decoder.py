"""A Llama-family decoder with its KV cache, which is updated in place.

A layer is compiled on its own and called for each layer in turn. A new shape then costs one layer's
compilation at any depth, so shapes can follow the work closely. No weights are sliced out of a stack, as they
are under `scan`.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxfront._jobs.generate.model._config import DecoderConfig
from jaxfront._jobs.generate.model._layers import Head, Layer, LayerCache, Places
from jaxfront._jobs.generate.model._ops import DefaultOps, InvariantOps
from jaxfront._jobs.generate.model._weights import Parameters, Weights


class Decoder:
    """Holds a cache of `slots` sequences of up to `length` tokens, which starts with none."""

    def __init__(self, config: DecoderConfig, weights: Weights, *, invariant: bool) -> None:
        self.config = config
        self._weights = weights
        self.ops = InvariantOps() if invariant else DefaultOps()
        self.slots = self.length = 0
        self._caches: list[LayerCache] = []
        self._layers = [Layer(config, self.ops, window) for window in config.windows[: len(weights.layers)]]
        self._head = Head(config, self.ops)
        self._frequencies = np.array(config.frequencies)
        self._rotations: dict[int, np.ndarray] = {}

    def clear(self, slots: int, length: int) -> None:
        """Starts an empty cache."""
        shape = [slots, self.config.kv_heads, self.config.head_dim]
        shape.insert(self.ops.position_axis, length)
        dtype = self._weights.embeddings.dtype
        self._caches.clear()
        self._caches += [LayerCache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in self._layers]
        self.slots = slots
        self.length = length

    def resize(self, kept: Sequence[int], length: int) -> None:
        """Makes slot `kept[i]` slot i, drops the others, and cuts or pads each to `length` tokens."""
        for number, cache in enumerate(self._caches):
            self._caches[number] = _resize(cache, np.array(kept, np.int32), length, self.ops.position_axis)
        self.slots = len(kept)
        self.length = length

    def feed(
        self,
        tokens: np.ndarray,
        positions: np.ndarray,
        slots: np.ndarray | None,
        *,
        every_layer: bool = False,
    ) -> list[jax.Array]:
        """Adds tokens to the cache, and returns `[pieces * width, hidden]` of the last layer, or of each.

        Args:
            tokens: int32[pieces, width].
            positions: int32[pieces, width], negative for padding. All earlier positions of a token's slot
                must have been fed, before or in this call. No two tokens have the same slot and position.
            slots: int32[pieces], or None if there is a piece for each slot, in order.
        """
        rotations = np.stack([self._rotation(position) for position in positions.ravel().tolist()])
        places = jax.device_put(Places(positions, slots, rotations))  # type: ignore[arg-type]
        x = _take_rows(self._weights.embeddings, tokens.ravel())
        outputs = []
        for number, (layer, parameters) in enumerate(zip(self._layers, self._weights.layers, strict=True)):
            x, self._caches[number] = _apply_layer(layer, parameters, x, self._caches[number], places)
            if every_layer:
                outputs.append(x)
        return outputs or [x]

    def logits(self, hidden: jax.Array, rows: np.ndarray | None = None) -> jax.Array:
        """float32[rows, vocab_size], for some rows of the last layer's output or for all."""
        if rows is not None:
            hidden = _take_rows(hidden, rows)
        return _apply_head(self._head, self._weights.head, hidden)

    def _rotation(self, position: int) -> np.ndarray:
        """Worked out in float64 for one position at a time, so that no batch has a say in it."""
        if position not in self._rotations:
            angles = position * self._frequencies
            self._rotations[position] = np.array([np.cos(angles), np.sin(angles)], np.float32)
        return self._rotations[position]


@jax.jit
def _take_rows(matrix: jax.Array, rows: jax.Array) -> jax.Array:
    return matrix.at[rows].get(mode="promise_in_bounds")


@functools.partial(jax.jit, static_argnums=0, donate_argnums=3)
def _apply_layer(
    layer: Layer, parameters: Parameters, x: jax.Array, cache: LayerCache, places: Places
) -> tuple[jax.Array, LayerCache]:
    return layer.bind({"params": parameters})(x, cache, places)


@functools.partial(jax.jit, static_argnums=0)
def _apply_head(head: Head, parameters: Parameters, x: jax.Array) -> jax.Array:
    return head.bind({"params": parameters})(x)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _resize(cache: LayerCache, kept: jax.Array, length: int, axis: int) -> LayerCache:
    edges = [(0, length - size if number == axis else 0, 0) for number, size in enumerate(cache.keys.shape)]
    return jax.tree.map(lambda part: jax.lax.pad(part[kept], jnp.zeros((), part.dtype), edges), cache)
