"""A checked function's outputs on the host, where they are compared bit for bit."""

from collections.abc import Sequence

import jax
import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._types import PyTree
from jaxfront.determinism._hash._leaves import leaf_name


def named_outputs(tree: PyTree) -> list[tuple[str, jax.Array]]:
    """Each leaf, after its name in a verdict."""
    return [(leaf_name(path) if path else "output", x) for path, x in jax.tree.leaves_with_path(tree)]


def same_bits(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype and a.tobytes() == b.tobytes()


def describe_gap(a: np.ndarray, b: np.ndarray) -> str:
    """How far apart two arrays with different bits are."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return f"{a.dtype}{list(a.shape)} against {b.dtype}{list(b.shape)}"
    bytes_a, bytes_b = (np.frombuffer(x.tobytes(), np.uint8).reshape(x.size, -1) for x in (a, b))
    differing = (bytes_a != bytes_b).any(axis=1)
    with np.errstate(all="ignore"):
        x, y = (side.ravel()[differing].astype(np.complex128) for side in (a, b))
        return f"{differing.sum()} of {a.size} elements, by up to {np.abs(x - y).max():.2g}"


def refuse_all_nan(name: str, parts: Sequence[np.ndarray]) -> None:
    """Refuses an output of which there are `parts`, and none holds anything but NaNs."""
    if parts and all(x.size > 0 and np.all(x != x) for x in parts):
        raise InputError(f"{name!r} is all NaN, which hides any difference; give realistic arguments.")
