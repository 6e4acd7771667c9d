"""Operations that give a row the same bits in any batch.

They take any leading axes, and float32, bfloat16, float16 or float64. They compute in float32 or wider, and
round once. Each cuts its rows into tiles of one fixed shape, pads the last, and computes one tile in each
iteration of a while loop. XLA compiles a loop's body by itself, so every batch reaches the same kernels.

What does not change the bits:

- A row's result does not depend on the number of rows, its place, the other rows' values, `jit`, `vmap`,
  `scan` or `grad` around the op, what is fused before and after it, or whether the weights are constants.
- Nor does a query's result depend on padding, the cache's length, any chunking into prefill and decode, or
  whether a mask or positions hide a key.
- The gradient of a row or a query is as invariant as its result, given the same cotangent.
- The gradients of a request's keys and values do not depend on the other requests, or on padding on the
  right. They do depend on chunking.
- Sharding changes no bit. Inside `shard_map`, and on a mesh with explicit axes, each device computes its own
  rows. With automatic axes every device gathers the operands and computes all rows.

What does:

- The gradients of weights, scales and a shared attention bias are ordinary sums over the batch. They depend
  on its size and order, and NaN in a padding row reaches those of weights and scales.
- Bits may depend on `tile`, `transpose_w`, the length of a softmax's axis, the JAX version, the XLA flags and
  the device, including a CPU's number of cores. They are not the plain ops' bits.

`jax.jvp` is not supported, nor are second derivatives of `attention`.

One assumption is left: that a kernel treats all the rows of its tile alike. The tests check it on seeded
random shapes, where the plain ops fail. They have run on an AMD EPYC (Zen 3, AVX2) with jax 0.10.2, 0.11.2,
0.12.1 and 0.12.2, and on no GPU. Compiled for an H100, the ops show the same arithmetic in the optimised HLO
at two sizes.
"""

from jaxfront.determinism.invariant._attention._op import attention
from jaxfront.determinism.invariant._matmul import matmul
from jaxfront.determinism.invariant._normalize import layer_norm, log_softmax, rms_norm, softmax
from jaxfront.determinism.invariant._random import random_bits
from jaxfront.determinism.invariant._rowwise import rowwise

__all__ = [
    "attention",
    "layer_norm",
    "log_softmax",
    "matmul",
    "random_bits",
    "rms_norm",
    "rowwise",
    "softmax",
]
