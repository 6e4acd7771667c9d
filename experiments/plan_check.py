"""Sets plans beside what XLA's GPU compiler makes of the same steps. It needs no GPU.

    .venv-kernels-newest/bin/python -m experiments.plan_check

It compiles six residual layers for 8 H100s, under data, tensor, fully sharded and mixed parallelism.
Run it in the environment that `make test-kernels` makes, which has the CUDA compiler.
"""

import collections
import re
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

from jaxfront import cost
from jaxfront.cost._plan.hlo._collectives import Layout, transfers
from jaxfront.cost._plan.hlo._graph import Computation
from jaxfront.cost._plan.hlo._parse import read_module
from tests.pallas import compiler

Weights = tuple[jax.Array, jax.Array]

LAYERS, BATCH, WIDTH = 6, 131_072, 2048
NETWORK = cost.Network(intra_node=cost.Link(450e9, 1e-6))
# The mesh, and the specs of the widening matrix and the narrowing one.
LAYOUTS = {
    "data": ((8, 1), (None, None), (None, None)),
    "tensor": ((1, 8), (None, "model"), ("model", None)),
    "fully sharded": ((8, 1), ("data", None), ("data", None)),
    "both": ((4, 2), ("data", "model"), ("model", "data")),
}


def _step(up: tuple, down: tuple, *, recompute: bool, unroll: bool) -> jax.stages.Wrapped:
    """Gradient descent with float32 weights on residual layers that compute in bfloat16."""

    def layer(x: jax.Array, weights: Weights) -> tuple[jax.Array, None]:
        first, second = (matrix.astype(jnp.bfloat16) for matrix in weights)
        normal = jax.nn.standardize(x.astype(jnp.float32)).astype(jnp.bfloat16)
        return jax.lax.with_sharding_constraint(x + jax.nn.gelu(normal @ first) @ second, P("data")), None

    def loss(weights: Weights, x: jax.Array) -> jax.Array:
        x, _ = jax.lax.scan(jax.checkpoint(layer) if recompute else layer, x, weights, unroll=unroll)
        return jnp.square(x.astype(jnp.float32)).mean()

    def step(weights: Weights, x: jax.Array) -> Weights:
        return jax.tree.map(lambda w, g: w - 0.1 * g, weights, jax.grad(loss)(weights, x))

    specs = P(None, *up), P(None, *down)
    return jax.jit(step, in_shardings=(specs, P("data")), out_shardings=specs, donate_argnums=0)


def _moved(computation: Computation, layout: Layout) -> Iterator[tuple[str, int]]:
    """By the GPU compiler's own trip counts and its own reduce-scatters."""
    for one in transfers(computation, collections.defaultdict(lambda: None), layout).values():
        yield one.op, one.nbytes
    for loop in computation.instructions:
        if loop.opcode == "while":
            trips = int(re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.attributes)[1])
            yield from ((op, nbytes * trips) for op, nbytes in _moved(loop.bodies[1], layout))


def _totals(pairs: Iterator[tuple[str, int]]) -> str:
    totals: collections.Counter[str] = collections.Counter()
    for op, nbytes in pairs:
        totals[op] += nbytes
    return ", ".join(f"{op} {nbytes / 2**20:,.0f}" for op, nbytes in sorted(totals.items()))


def _compiled_peak(step: jax.stages.Wrapped, args: tuple, mesh: Mesh) -> tuple[int, str]:
    with jax.set_mesh(mesh):
        compiled = step.lower(*args).compile({"xla_gpu_autotune_level": 0})
    sizes = compiled.memory_analysis()
    fresh = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return sizes.argument_size_in_bytes + fresh + sizes.temp_size_in_bytes, compiled.as_text()


def main() -> None:
    compiler._prepare()
    gpus = compiler._mesh(compiler.GPUS["h100"], 8).devices
    weights = tuple(
        jax.ShapeDtypeStruct((LAYERS, *dims), jnp.float32)
        for dims in ((WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH))
    )
    args = weights, jax.ShapeDtypeStruct((BATCH, WIDTH), jnp.bfloat16)
    for name, (shape, up, down) in LAYOUTS.items():
        mesh = Mesh(np.reshape(gpus, shape), ("data", "model"), (AxisType.Auto,) * 2)
        for recompute, unroll in (True, False), (False, False), (True, True):
            step = _step(up, down, recompute=recompute, unroll=unroll)
            plan = cost.plan(
                step,
                *args,
                mesh=dict(mesh.shape),
                device=gpus[0].device_kind,
                analytical=NETWORK,
                devices_per_node=8,
            )
            ours = plan.memory.peak_nbytes
            peak, hlo = _compiled_peak(step, args, mesh)
            print(f"{name}, {'recomputed' if recompute else 'kept'}, {'unrolled' if unroll else 'scanned'}")
            print(f"  peak MiB  plan {ours / 2**20:,.0f}, compiler {peak / 2**20:,.0f}: {ours / peak:.2f}")
            print(
                "  MiB moved plan    ", _totals((one.op, one.nbytes * one.count) for one in plan.collectives)
            )
            print(
                "            compiler",
                _totals(_moved(read_module(hlo).entry, Layout(mesh.shape, 8))),
                flush=True,
            )


if __name__ == "__main__":
    main()
