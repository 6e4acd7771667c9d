"""Operations that give a row the same bits in any batch."""

from jaxfront.determinism.invariant._attention import attention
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
