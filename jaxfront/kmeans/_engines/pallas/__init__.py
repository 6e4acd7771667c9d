"""The engine for NVIDIA GPUs, around the kernel in `jaxfront.pallas.assign`.

All but `_engine` and `_check` hold pure functions, to be called under `jax.enable_x64(True)`.

- `_screen`: the kernel's float16 operands, and the proof that its results are lower bounds.
- `_search`: the rounds that turn those bounds into exact labels.
- `_distances`: float64 distances with the same bits in any chunk.
- `_check`: what the kernel must get right on a device before it is used there.
- `_engine`: the reference's engine, with this search.
"""

__all__: list[str] = []
