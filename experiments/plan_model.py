"""A training step of MPT, as llm-foundry's benchmarks configure it, for planning.

Weights and AdamW's moments are float32 and fully sharded. Weights are gathered, multiplied and their
gradients summed in bfloat16. Each block is recomputed in the backward pass. The mesh has the axes `data`
and `model`; tensor and sequence parallelism are off where `model` has size 1.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.experimental import pallas
from jax.experimental.pallas import mosaic_gpu
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

_OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(8e-5, b2=0.95, weight_decay=0.0))
# Activations between blocks, at the input of a block's products, and between those products.
_ROWS, _WHOLE, _HEADS = P("data", "model", None), P("data", None, None), P("data", None, "model")


class Shape(NamedTuple):
    """The defaults are MPT-70B's, which has 64,862,437,376 parameters."""

    layers: int = 80
    width: int = 8192
    vocabulary: int = 50368
    length: int = 2048
    sequences_per_device: int = 8


def arguments(mesh: AbstractMesh, shape: Shape = Shape()) -> tuple[Any, ...]:  # noqa: B008
    """The weights, the optimizer's state and a batch, as sharded shapes."""

    def array(dims: tuple[int, ...], *axes: Any, dtype: Any = jnp.float32) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(dims, dtype, sharding=NamedSharding(mesh, P(*axes)))

    layers, width = shape.layers, shape.width

    def widening(*dims: int) -> tuple[Any, Any]:
        axes = (None,) * (len(dims) - 1) + ("model",)
        return array((layers, width, *dims), None, "data", *axes), array((layers, *dims), None, *axes)

    def narrowing(size: int) -> tuple[Any, Any]:
        return array((layers, size, width), None, "model", "data"), array((layers, width))

    weights = {
        "tokens": array((shape.vocabulary, width), "model", "data"),
        "positions": array((shape.length, width), None, "data"),
        "norm": (array((width,)),) * 2,
        "blocks": {
            **{name: (array((layers, width)),) * 2 for name in ("norm_1", "norm_2")},
            "heads": widening(3, width),
            "out": narrowing(width),
            "up": widening(4 * width),
            "down": narrowing(4 * width),
        },
    }
    blank = _OPTIMIZER.init({})
    state = optax.tree.set(blank, count=array((), dtype=jnp.int32), mu=weights, nu=weights)
    batch = array((shape.sequences_per_device * mesh.size, shape.length), "data", dtype=jnp.int32)
    return weights, state, batch


@functools.partial(jax.jit, donate_argnums=(0, 1))
def train_step(weights: Any, state: Any, tokens: jax.Array) -> tuple[Any, Any, jax.Array]:
    loss, gradients = jax.value_and_grad(_loss)(weights, tokens)
    updates, state = _OPTIMIZER.update(gradients, state, weights)
    return optax.apply_updates(weights, updates), state, loss


def _loss(weights: Any, tokens: jax.Array) -> jax.Array:
    table = _place(_place(_half(weights["tokens"]), P("model", "data")), P("model", None))
    positions = _place(_place(_half(weights["positions"]), P(None, "data")), P())
    x = _place(table[tokens] + positions[None], _ROWS)
    x, _ = jax.lax.scan(jax.checkpoint(_block), x, weights["blocks"])
    logits = _place(_norm(x, *_half(weights["norm"])) @ table.T, _HEADS).astype(jnp.float32)
    targets = jax.nn.one_hot(jnp.roll(tokens, -1, axis=1), len(table))
    return optax.softmax_cross_entropy(logits, targets).mean()


def _block(x: jax.Array, weights: Any) -> tuple[jax.Array, None]:
    weights = _half(weights)

    def dense(name: str, x: jax.Array, spec: P) -> jax.Array:
        matrix, bias = weights[name]
        return _place(jnp.tensordot(x, matrix, 1), spec) + bias[None, None]

    heads = jnp.unstack(dense("heads", _norm(x, *weights["norm_1"]), P("data", None, None, "model")), axis=2)
    attend = jax.shard_map(_attention, in_specs=_HEADS, out_specs=_HEADS, check_vma=False)
    x = _place(x + dense("out", attend(*heads), _ROWS), _ROWS)
    hidden = jax.nn.gelu(dense("up", _norm(x, *weights["norm_2"]), _HEADS))
    return _place(x + dense("down", hidden, _ROWS), _ROWS), None


def _norm(x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
    normal = _half(jax.nn.standardize(x.astype(jnp.float32))) * scale[None, None] + bias[None, None]
    return _place(_place(normal, _ROWS), _WHOLE)


def _half(tree: Any) -> Any:
    return jax.tree.map(lambda array: array.astype(jnp.bfloat16), tree)


_place = jax.lax.with_sharding_constraint


def declared_kernel(inputs: Sequence[jax.Array], *, results: int, flops: int) -> list[jax.Array]:
    """A GPU kernel with no body, whose results look like its first input: it can be planned, but not run."""
    outputs = [jax.ShapeDtypeStruct(inputs[0].shape, inputs[0].dtype)] * results
    estimate = pallas.CostEstimate(flops=flops, transcendentals=0, bytes_accessed=0)
    # `pallas_call` does not lower for a GPU from jax 0.12.2 on, and `kernel` takes no estimate before 0.11.
    if jax.__version_info__ >= (0, 11):
        return mosaic_gpu.kernel(lambda *_: None, out_type=outputs, cost_estimate=estimate)(*inputs)
    in_memory = pallas.BlockSpec(memory_space=pallas.ANY)
    specs = {"in_specs": [in_memory] * len(inputs), "out_specs": [in_memory] * results}
    return pallas.pallas_call(lambda *_: None, outputs, **specs, cost_estimate=estimate)(*inputs)


def _flash_attention(inputs: Sequence[jax.Array], *, results: int, products: int) -> list[jax.Array]:
    sequences, length, width = inputs[0].shape
    return declared_kernel(inputs, results=results, flops=products * 2 * sequences * length * length * width)


@jax.custom_vjp
def _attention(*heads: jax.Array) -> jax.Array:
    """The published runs used a fused kernel, which keeps the scores out of memory."""
    return _flash_attention(heads, results=1, products=2)[0]


def _attention_forward(*heads: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    result = _attention(*heads)
    return result, (*heads, result)


def _attention_backward(saved: tuple[jax.Array, ...], cotangent: jax.Array) -> tuple[jax.Array, ...]:
    return tuple(_flash_attention((*saved, cotangent), results=3, products=4))


_attention.defvjp(_attention_forward, _attention_backward)
