"""Pytrees as JSON and raw bytes, with no pickle.

A description has the tree's `structure`, which is its containers, and its `leaves`. A leaf is a Python value,
or the type and shape of an array whose bytes come next in the data.
"""

import collections
import functools
import itertools
import math
from collections.abc import Hashable, Iterator
from typing import SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._types import Json, PyTree

Leaf = bool | int | float | str | np.generic | np.ndarray | jax.Array


def _encode_key(key: Hashable, name: str) -> Json:
    if isinstance(key, np.generic) and key.dtype.kind in "biufU":
        return {
            "numpy": "str" if key.dtype.kind == "U" else key.dtype.name,
            "of": _encode_key(key.item(), name),
        }
    if key is None or isinstance(key, str | int):
        return key
    if isinstance(key, float):
        return {"float": repr(key)}
    if isinstance(key, tuple):
        return {"tuple": [_encode_key(part, name) for part in key]}
    raise InputError(
        f"{name} has the key {key!r}, which cannot be stored. Use strings, numbers or tuples of them as keys."
    )


def _decode_key(key: Json) -> Hashable:
    if not isinstance(key, dict):
        return key
    if "numpy" in key:
        return np.array([_decode_key(key["of"])], key["numpy"])[0]
    return float(key["float"]) if "float" in key else tuple(map(_decode_key, key["tuple"]))


def _key_of(entry: object) -> Hashable:
    """The key, attribute or index in one step of a path. Each of JAX's classes has its own name for it."""
    return next((getattr(entry, kind) for kind in ("key", "name", "idx") if hasattr(entry, kind)), str(entry))


def _structure(node: PyTree, name: str) -> Json:
    """The tree's containers. Any but a list, a tuple, a named tuple or None is described as a dictionary."""
    if node is None:
        return "none"
    if jax.tree_util.all_leaves([node]):
        return "leaf"
    children = []
    for (entry,), child in jax.tree_util.tree_leaves_with_path(node, is_leaf=lambda child: child is not node):
        children.append([_encode_key(_key_of(entry), name), _structure(child, f"{name}{entry}")])
    if type(node) in (list, tuple):
        return {type(node).__name__: [child for _, child in children]}
    is_named = isinstance(node, tuple) and getattr(node, "_fields", None) == tuple(key for key, _ in children)
    return {"namedtuple" if is_named else "dict": children}


@functools.cache
def _named_tuple(fields: tuple[str, ...]) -> type:
    """Stands for a class that only a pickle could bring back. `Class(**it)` makes the real one."""

    def item(self: tuple[PyTree, ...], key: str | SupportsIndex) -> PyTree:
        return tuple.__getitem__(self, fields.index(key) if isinstance(key, str) else key)

    base = collections.namedtuple("Restored", fields, rename=True)  # type: ignore[misc]
    keys = {} if "keys" in fields else {"keys": lambda self: fields}
    return type("Restored", (base,), {"__slots__": (), "__getitem__": item, **keys})


def _build(structure: Json, leaves: Iterator[Leaf]) -> PyTree:
    if isinstance(structure, str):
        return next(leaves) if structure == "leaf" else None
    ((container, children),) = structure.items()
    if container in ("list", "tuple"):
        built = [_build(child, leaves) for child in children]
        return built if container == "list" else tuple(built)
    by_key = {_decode_key(key): _build(child, leaves) for key, child in children}
    return by_key if container == "dict" else _named_tuple(tuple(by_key))(*by_key.values())


def _encode_leaf(leaf: Leaf, name: str) -> tuple[dict[str, Json], bytes]:
    if type(leaf) in (bool, int, str):
        return {"value": leaf}, b""
    if type(leaf) is float:
        return {"float": repr(leaf)}, b""  # JSON has no NaN or infinity.
    if np.ma.isMaskedArray(leaf):
        raise InputError(f"{name} is a masked array, which cannot be stored. Give its data and its mask.")
    described: dict[str, Json] = {"scalar": True} if isinstance(leaf, np.generic) else {}
    if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        described["prng"] = str(jax.random.key_impl(leaf))
        leaf = jax.random.key_data(leaf)
    if not isinstance(leaf, np.ndarray | np.generic | jax.Array):
        raise _unstorable(name, f"a {type(leaf).__name__}")
    if not (jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype == bool):
        raise _unstorable(name, f"an array of {leaf.dtype}")
    array = np.asarray(leaf, jnp.dtype(leaf.dtype.name))
    return {**described, "dtype": array.dtype.name, "shape": array.shape}, array.tobytes()


def _unstorable(name: str, what: str) -> InputError:
    return InputError(f"{name} is {what}, which cannot be stored. Use numeric arrays, numbers or strings.")


def _decode_leaves(leaves: list[dict[str, Json]], data: bytes) -> Iterator[Leaf]:
    offset = 0
    for leaf in leaves:
        if "dtype" not in leaf:
            yield leaf["value"] if "value" in leaf else float(leaf["float"])
            continue
        array = np.frombuffer(data, jnp.dtype(leaf["dtype"]), math.prod(leaf["shape"]), offset)
        offset += array.nbytes
        array = array.reshape(leaf["shape"]).copy()
        if "prng" in leaf:
            yield jax.random.wrap_key_data(jnp.asarray(array), impl=leaf["prng"])
        else:
            yield array[()] if "scalar" in leaf else array


def leaves_by_path(tree: PyTree, name: str) -> list[tuple[str, PyTree]]:
    """The leaves in JAX's order. Errors call the tree `name`."""
    try:
        leaves = jax.tree_util.tree_leaves_with_path(tree)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{name} is not a pytree: {str(error).rstrip('.')}. Give each dictionary keys of one type."
        ) from error
    return [(jax.tree_util.keystr(path), leaf) for path, leaf in leaves]


def encode_tree(tree: PyTree, name: str) -> tuple[dict[str, Json], list[bytes]]:
    """Returns a description of `tree` for JSON, and its arrays' bytes. Errors call the tree `name`."""
    leaves = []
    pieces = []
    for path, leaf in leaves_by_path(tree, name):
        described, piece = _encode_leaf(leaf, name + path)
        leaves.append({"path": path, **described})
        pieces.append(piece)
    return {"structure": _structure(tree, name), "leaves": leaves}, pieces


def _type_of(leaf: PyTree) -> str:
    return f"{leaf.dtype.name}{list(leaf.shape)}" if hasattr(leaf, "dtype") else type(leaf).__name__


def _fits(saved: Leaf, given: PyTree) -> bool:
    if not hasattr(given, "shape") or 0 in given.shape:
        return True
    if not hasattr(saved, "dtype"):  # A Python number has no width, so a scalar of its kind will do.
        kinds: dict[type, type] = {bool: np.bool_, int: np.integer, float: np.floating, str: np.str_}
        return given.shape == () and jnp.issubdtype(given.dtype, kinds[type(saved)])
    return _type_of(saved) == _type_of(given)


def decode_tree(description: dict[str, Json], data: bytes, name: str, like: PyTree = None) -> PyTree:
    """Rebuilds a tree with NumPy arrays, in the containers of `like` if that is given.

    An array in `like` must have the saved one's shape and type. An empty one or a number stands for any.
    """
    leaves = _decode_leaves(description["leaves"], data)
    if like is None:
        return _build(description["structure"], leaves)
    wanted = leaves_by_path(like, name)
    for stored, given in itertools.zip_longest(
        (name + leaf["path"] for leaf in description["leaves"]),
        (name + path for path, _ in wanted),
        fillvalue="nothing",
    ):
        if stored != given:
            raise InputError(
                f"The checkpoint has {stored} where the given {name} has {given}. "
                "Give a pytree with the structure that was saved."
            )
    found = list(leaves)
    for (path, template), saved in zip(wanted, found, strict=True):
        if not _fits(saved, template):
            raise InputError(
                f"The checkpoint has {name}{path} as {_type_of(saved)}, but the given one is "
                f"{_type_of(template)}. Give the shapes and types that were saved, or an empty array in the "
                "place of one that may differ."
            )
    return jax.tree.unflatten(jax.tree.structure(like), found)
