"""Numba plumbing. The kernels themselves live with their libraries.

- `_jit`: the decorators that compile a kernel. `_kernel_cache` keeps the machine code on disk.
- `_threads`: a pool for calls to kernels, which run free of the GIL.
- `_target`: what the CPU can do.
- `_simd`, `_pointers`, `_prefetch`: intrinsics for kernels, written with the pieces in `_llvm`.
- `_internals`: all use of Numba's private interfaces.
- `_aligned`: arrays that start on a cache line. It alone imports no Numba.
"""

__all__: list[str] = []
