"""The scatter that the libraries write with.

Under the commands' XLA flags, a GPU scatter whose indices may repeat is expanded into a sort of single
elements. That takes a dozen launches, and its 32-bit positions wrap in a large array, so writes are lost.
Two forms stay one kernel with 64-bit offsets: adding integers, and a scatter with `unique_indices`.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def set_distinct(array: jax.Array, index: tuple[Any, ...], values: jax.Array) -> jax.Array:
    """`array.at[index].set(values)`, where no two updates in range have the same index.

    An update with an index that is negative or past the end is padding, and is dropped. Padding may repeat.

    Args:
        index: For each leading axis, integers or a slice without a step. The integers broadcast to the shape
            of the batch of updates.
        values: Of `array`'s type. Its axes are the batch's, and then those that are sliced or not indexed.
    """
    points = {axis: jnp.asarray(part) for axis, part in enumerate(index) if not isinstance(part, slice)}
    offsets = {axis: part.start for axis, part in enumerate(index) if isinstance(part, slice) and part.start}
    batch = jnp.broadcast_shapes(*(point.shape for point in points.values()))
    first, count = min(points), math.prod(batch)
    if max(array.shape[axis] for axis in points) >= 2**31 or count > 2**31:
        raise OverflowError(f"32-bit indices cannot address {count:,} updates of a {array.shape} array.")

    corners = {}
    in_range = jnp.ones(batch, bool)
    for axis, point in (points | offsets).items():
        point = jnp.broadcast_to(point, batch)
        in_range &= (point >= 0) & (point < array.shape[axis])
        corners[axis] = point.astype(jnp.uint32)
    # The promise of uniqueness covers padding too. In int32, which `at` would use, this sum could overflow.
    spare = jnp.uint32(array.shape[first]) + jnp.arange(count, dtype=jnp.uint32).reshape(batch)
    corners[first] = jnp.where(in_range, corners[first], spare)

    axes = sorted(corners)
    dimensions = lax.ScatterDimensionNumbers(
        update_window_dims=tuple(range(len(batch), values.ndim)),
        inserted_window_dims=tuple(points),
        scatter_dims_to_operand_dims=tuple(axes),
    )
    indices = jnp.stack([corners[axis] for axis in axes], axis=-1)
    return lax.scatter(array, indices, values, dimensions, unique_indices=True, mode="drop")
