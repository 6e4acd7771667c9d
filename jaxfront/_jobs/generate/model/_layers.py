"""The flax modules of a Llama-family decoder.

Activations are `[rows, features]`, with a row for each token of a pass. They are rounded to the model's type
between operations, and are float32 within each. Whatever is more than one rounded operation on a row goes
through `ops.rowwise`, since XLA fuses multiplications with additions, and drops roundings, by shape.
"""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxfront._core._scatter import set_distinct
from jaxfront._jobs.generate.model._config import DecoderConfig
from jaxfront._jobs.generate.model._ops import DefaultOps


class Places(NamedTuple):
    """Where the tokens of a pass belong. They come in pieces of equal width, each from one sequence.

    Attributes:
        positions: int32[pieces, width], negative for padding.
        slots: int32[pieces], each piece's slot of the cache; or None if piece i has slot i, for all slots.
        rotations: float32[pieces * width, 2, head_dim / 2], the cosines and sines of each position.
    """

    positions: jax.Array
    slots: jax.Array | None
    rotations: jax.Array


class LayerCache(NamedTuple):
    """The keys and values of every slot's tokens so far, laid out as `ops.position_axis` says."""

    keys: jax.Array
    values: jax.Array


class _Projection(nn.Module):
    """A dense layer with a float32 result, whose kernel is `[outputs, inputs]`, as in a checkpoint."""

    ops: DefaultOps
    outputs: int
    use_bias: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        initial = nn.initializers.lecun_normal(in_axis=1, out_axis=0)
        y = self.ops.project(x, self.param("kernel", initial, (self.outputs, x.shape[1]), x.dtype))
        if not self.use_bias:
            return y
        return y + self.param("bias", nn.initializers.zeros, (self.outputs,), x.dtype).astype(y.dtype)[None]


class _Norm(nn.Module):
    ops: DefaultOps
    epsilon: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        scale = self.param("scale", nn.initializers.ones, x.shape[1:], x.dtype)
        return self.ops.rms_norm(x, scale, self.epsilon)


class Layer(nn.Module):
    """Grouped-query attention with rotary positions, and then a gated MLP, each added to the residual."""

    config: DecoderConfig
    ops: DefaultOps
    window: int | None

    @nn.compact
    def __call__(self, x: jax.Array, cache: LayerCache, places: Places) -> tuple[jax.Array, LayerCache]:
        config = self.config
        ops = self.ops
        dtype = x.dtype
        all_heads = config.heads + 2 * config.kv_heads

        normed = _Norm(ops, config.epsilon, name="attention_norm")(x)
        qkv = _Projection(ops, all_heads * config.head_dim, config.qkv_bias, name="qkv")(normed)
        heads = ops.rowwise(lambda *rows: _rotated_heads(config, dtype, *rows), qkv, places.rotations)
        query, key, value = (part.reshape(*places.positions.shape, -1, config.head_dim) for part in heads)
        cache = LayerCache(self._store(cache.keys, key, places), self._store(cache.values, value, places))
        keys, values = cache if places.slots is None else (_take(part, places.slots) for part in cache)
        mixed = ops.attention(query, keys, values, places.positions, self.window).reshape(len(x), -1)
        x = _add(x, _Projection(ops, config.hidden_size, config.output_bias, name="output")(mixed))

        normed = _Norm(ops, config.epsilon, name="mlp_norm")(x)
        gate_up = _Projection(ops, 2 * config.mlp_size, config.mlp_bias, name="gate_up")(normed)
        gated = ops.rowwise(lambda rows: _gated(rows).astype(dtype), gate_up)
        x = _add(x, _Projection(ops, config.hidden_size, config.mlp_bias, name="down")(gated))
        return x, cache

    @nn.nowrap
    def _store(self, stored: jax.Array, new: jax.Array, places: Places) -> jax.Array:
        axis = self.ops.position_axis
        slots = jnp.arange(len(stored), dtype=jnp.int32) if places.slots is None else places.slots
        return set_distinct(stored, (slots[:, None], *[slice(None)] * (axis - 1), places.positions), new)


class Head(nn.Module):
    """Turns the last layer's rows into float32 logits."""

    config: DecoderConfig
    ops: DefaultOps

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        normed = _Norm(self.ops, self.config.epsilon, name="norm")(x)
        return _Projection(self.ops, self.config.vocab_size, False, name="logits")(normed)


def _take(stored: jax.Array, slots: jax.Array) -> jax.Array:
    return stored.at[slots].get(mode="promise_in_bounds")


def _rotated_heads(
    config: DecoderConfig, dtype: jnp.dtype, qkv: jax.Array, rotations: jax.Array
) -> list[jax.Array]:
    """Queries, keys and values. Coordinate i of a query's or a key's head turns with i + head_dim / 2."""
    heads = qkv.reshape(len(qkv), -1, config.head_dim)
    query, key, value = jnp.split(heads, [config.heads, config.heads + config.kv_heads], axis=1)
    cos, sin = rotations[:, :1], rotations[:, 1:]

    def rotate(part: jax.Array) -> jax.Array:
        first, second = jnp.split(part, 2, axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)

    return [part.astype(dtype) for part in (rotate(query), rotate(key), value)]


def _gated(gate_up: jax.Array) -> jax.Array:
    gate, up = jnp.split(gate_up, 2, axis=1)
    return jax.nn.silu(gate) * up


def _add(residual: jax.Array, update: jax.Array) -> jax.Array:
    """One addition rounds alike in any shape. `reduce_precision` is a rounding that XLA may not drop."""
    bits = jnp.finfo(residual.dtype)
    total = residual.astype(update.dtype) + update
    return jax.lax.reduce_precision(total, bits.nexp, bits.nmant).astype(residual.dtype)
