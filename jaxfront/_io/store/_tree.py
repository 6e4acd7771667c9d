"""Pytrees as JSON and raw bytes, with no pickle."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfront._errors import InputError


def _key(entry: Any) -> str | int:
    key = next((getattr(entry, name) for name in ("key", "name", "idx") if hasattr(entry, name)), entry)
    return key if isinstance(key, str | int) else str(key)


def _structure(node: Any) -> Any:
    """The tree's containers. Any but a list, a tuple or None is described as a dictionary."""
    if node is None:
        return "none"
    if jax.tree_util.all_leaves([node]):
        return "leaf"
    children, _ = jax.tree_util.tree_flatten_with_path(node, is_leaf=lambda child: child is not node)
    if type(node) in (list, tuple):
        return {type(node).__name__: [_structure(child) for _, child in children]}
    return {"dict": [[_key(path[0]), _structure(child)] for path, child in children]}


def _build(structure: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(structure, str):
        return next(leaves) if structure == "leaf" else None
    ((container, children),) = structure.items()
    if container == "dict":
        return {key: _build(child, leaves) for key, child in children}
    built = [_build(child, leaves) for child in children]
    return built if container == "list" else tuple(built)


def _encode_leaf(leaf: Any, name: str) -> tuple[dict[str, Any], bytes]:
    if type(leaf) in (bool, int, str):
        return {"value": leaf}, b""
    if type(leaf) is float:
        return {"float": repr(leaf)}, b""  # JSON has no NaN or infinity.
    described = {}
    if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        described["prng"] = str(jax.random.key_impl(leaf))
        leaf = jax.random.key_data(leaf)
    is_array = isinstance(leaf, np.ndarray | np.generic | jax.Array)
    if not is_array or not (jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype == bool):
        what = f"an array of {leaf.dtype}" if is_array else f"a {type(leaf).__name__}"
        raise InputError(f"{name} is {what}, which cannot be stored. Use numeric arrays, numbers or strings.")
    array = np.asarray(leaf, jnp.dtype(leaf.dtype.name))
    return {**described, "dtype": array.dtype.name, "shape": array.shape}, array.tobytes()


def _decode_leaves(leaves: list[dict[str, Any]], data: bytes) -> Iterator[Any]:
    offset = 0
    for leaf in leaves:
        if "dtype" not in leaf:
            yield leaf["value"] if "value" in leaf else float(leaf["float"])
            continue
        array = np.frombuffer(data, jnp.dtype(leaf["dtype"]), math.prod(leaf["shape"]), offset)
        offset += array.nbytes
        array = array.reshape(leaf["shape"]).copy()
        yield jax.random.wrap_key_data(jnp.asarray(array), impl=leaf["prng"]) if "prng" in leaf else array


def encode_tree(tree: Any, name: str) -> tuple[dict[str, Any], list[bytes]]:
    """Returns a description of `tree` for JSON, and its arrays' bytes. Errors call the tree `name`."""
    leaves, pieces = [], []
    for path, leaf in jax.tree_util.tree_leaves_with_path(tree):
        where = jax.tree_util.keystr(path)
        described, piece = _encode_leaf(leaf, name + where)
        leaves.append({"path": where, **described})
        pieces.append(piece)
    return {"structure": _structure(tree), "leaves": leaves}, pieces


def decode_tree(description: dict[str, Any], data: bytes, name: str, like: Any = None) -> Any:
    """Rebuilds a tree with NumPy arrays, in the containers of `like` if that is given."""
    leaves = _decode_leaves(description["leaves"], data)
    if like is None:
        return _build(description["structure"], leaves)
    wanted, containers = jax.tree_util.tree_flatten_with_path(like)
    for stored, given in itertools.zip_longest(
        (name + leaf["path"] for leaf in description["leaves"]),
        (name + jax.tree_util.keystr(path) for path, _ in wanted),
        fillvalue="nothing",
    ):
        if stored != given:
            raise InputError(
                f"The checkpoint has {stored} where the given {name} has {given}. "
                "Give a pytree with the structure that was saved."
            )
    return jax.tree.unflatten(containers, leaves)
