"""Random bits that belong to a row, not to its place in a batch."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxfront._core._errors import InputError
from jaxfront.determinism._hash._mixing import absorb


def random_bits(seeds: jax.typing.ArrayLike, *counters: jax.typing.ArrayLike) -> jax.Array:
    """Returns 32 random bits for each combination of a seed and counters. Works under jit.

    An element depends only on its own seed and counters, so a request draws the same noise in any batch. The
    bits come from the digests' hash, which no release, device or setting of JAX changes. They are not
    cryptographic.

    Args:
        seeds: `uint32[..., 2]`.
        *counters: one or more arrays of integers, such as a token's position and a candidate's index. Their
            low 32 bits count. They broadcast against each other and against `seeds[..., 0]`.

    Returns:
        A `uint32` array of the broadcast shape.

    Raises:
        InputError: if `seeds` has another type or shape, or if a counter is missing or holds no integers.

    Example:
        >>> import jax.numpy as jnp
        >>> from jaxfront.determinism import invariant
        >>> seeds = jnp.array([[0, 1], [0, 2]], jnp.uint32)
        >>> invariant.random_bits(seeds[:, None], jnp.arange(5)).shape
        (2, 5)
    """
    seeds = jnp.asarray(seeds)
    if seeds.dtype != np.uint32 or seeds.shape[-1:] != (2,):
        raise InputError(f"seeds is {seeds.dtype}{list(seeds.shape)}; give uint32[..., 2].")
    arrays = [jnp.asarray(counter) for counter in counters]
    if not arrays or not all(jnp.issubdtype(array.dtype, jnp.integer) for array in arrays):
        dtypes = [str(array.dtype) for array in arrays]
        raise InputError(f"The counters have the types {dtypes}; give at least one, and only integers.")
    operands = [seeds[..., 0], seeds[..., 1], *(array.astype(np.uint32) for array in arrays)]
    # Only the ranks are matched, so that a row's seed and position are mixed once for all its candidates.
    rank = max(operand.ndim for operand in operands)
    low, high, *words = (jax.lax.broadcast_to_rank(operand, rank) for operand in operands)
    first, second = absorb((low, high), words)
    return jnp.add(first, second)
