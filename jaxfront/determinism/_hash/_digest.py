"""Digests of arrays, of pytrees, and of tables that come in blocks."""

import json
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._types import PyTree
from jaxfront.determinism._hash._leaves import KeyPath, as_array, element_words, leaf_name, path_parts
from jaxfront.determinism._hash._mixing import Lanes, absorb, add, fold, seal, tag, word
from jaxfront.determinism._types import Array


def digest(x: PyTree) -> jax.Array:
    """Returns 64 bits, as `uint32[2]`, that stand for an array or a pytree of arrays. Works under jit.

    They depend on every element's bits and position, on shapes and types, and on the leaves' paths, so 0.0
    and -0.0 differ. They do not depend on sharding, device or release. A digest detects accidents; it is not
    cryptographic.

    NumPy arrays and Python numbers are hashed on the host with all their 64 bits. But without
    `jax_enable_x64`, JAX narrows the arguments of a jitted function before `digest` sees them. Sharded
    leading axes and sharded vectors are not gathered, while the last axis of a matrix may be.

    Args:
        x: its leaves are numbers, booleans or PRNG keys, in arrays of any size.

    Raises:
        InputError: for any other leaf.

    Example:
        >>> import numpy as np
        >>> from jaxfront import determinism
        >>> determinism.hex_digest(determinism.digest(np.float32(1)))
        'c435e9d3c18fcf10'
    """
    return jnp.stack(_tree_digests(_flatten(x), keep=0))


def digest_rows(blocks: Iterable[PyTree]) -> np.ndarray:
    """Returns the digest, as `uint32[2]`, of a set of rows, in any order and any split into `blocks`.

    It holds one block at a time, so it suits a table that does not fit in memory. The digests of the parts of
    a table add up, modulo 2**32, to the digest of the whole.

    Args:
        blocks: pytrees of NumPy arrays that share their leading axis. One array should hold the rows' ids.

    Raises:
        InputError: if the arrays of a block have no common leading axis.
    """
    total = np.zeros(2, np.uint32)
    for block in blocks:
        leaves = [(path, np.asarray(x)) for path, x in _flatten(block)]
        lengths = {x.shape[:1] for _, x in leaves}
        if len(lengths) != 1 or lengths == {()}:
            shapes = [x.shape for _, x in leaves]
            raise InputError(f"A block has arrays of shapes {shapes}; give each the same leading axis.")
        total += np.stack(absorb(tag("rows"), _tree_digests(leaves, keep=1))).sum(axis=1, dtype=np.uint32)
    return total


def hex_digest(words: Array) -> str:
    """Returns a digest, given as `uint32[2]`, in the 16 hexadecimal digits that a log has."""
    return f"{int(words[0]):08x}{int(words[1]):08x}"


def row_digests(x: Array, row_shape: tuple[int, ...]) -> Lanes:
    """The digest of each row of `x`, or of each element if `row_shape` is `()`."""
    words = element_words(x)
    if not row_shape:
        words = [each[..., None] for each in words]
    return seal_rows(fold(words, may_be_sharded=rows_may_be_sharded(x)), str(x.dtype), row_shape)


def seal_rows(sums: Lanes, dtype: str, row_shape: tuple[int, ...]) -> Lanes:
    """Turns what `fold` gave for each row into its digest."""
    return seal(sums, _describe(dtype, row_shape))


def merge_digests(lanes: Lanes, dtype: str, shape: tuple[int, ...], keep: int) -> Lanes:
    """Merges the digests of the rows of a tensor into one for each index of its first `keep` axes."""
    for axis in reversed(range(keep, lanes[0].ndim)):
        lanes = seal(fold(lanes), _describe(dtype, shape[axis:]))
    return lanes


def rows_may_be_sharded(x: Array) -> bool:
    """Picks the reduction, never the result. Under jit only explicit shardings can be seen."""
    if not isinstance(x, jax.Array) or x.ndim == 0:
        return False
    sharding = jax.typeof(x).sharding
    several_devices = sharding.mesh.size > 1 or jax.device_count() > 1
    return sharding.spec[-1] is not None or (x.ndim == 1 and several_devices)


def _describe(dtype: str, shape: tuple[int, ...]) -> str:
    return f"{dtype}[{','.join(map(str, shape))}]"


def _array_digests(x: Array, keep: int) -> Lanes:
    return merge_digests(row_digests(x, x.shape[keep:][-1:]), str(x.dtype), x.shape, keep)


_array_digests_on_device = jax.jit(_array_digests, static_argnums=1)


def _flatten(tree: PyTree) -> list[tuple[KeyPath, Array]]:
    return [(path, as_array(leaf, leaf_name(path))) for path, leaf in jax.tree.leaves_with_path(tree)]


def _tree_digests(leaves: Sequence[tuple[KeyPath, Array]], keep: int) -> Lanes:
    """The digest of the tree that `leaves` make up, for each index of their first `keep` axes."""
    sums: Lanes = (word(0), word(0))
    for path, x in leaves:
        lanes = (_array_digests_on_device if isinstance(x, jax.Array) else _array_digests)(x, keep)
        if not path:
            return lanes
        path_tag = tag(json.dumps(path_parts(path), separators=(",", ":")))
        sums = add(sums, absorb(path_tag, lanes))
    return seal(sums, "tree")
