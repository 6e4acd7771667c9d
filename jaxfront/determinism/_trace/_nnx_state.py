"""Carries the state of NNX objects into a trace of our own, and back out.

NNX lets only the trace that made an object change it. So a trace works on copies, and the variables that it
changed are written back afterwards. Nothing here imports flax unless the caller has.
"""

import sys
from typing import TYPE_CHECKING, TypeAlias

import jax

from jaxfront._core._types import PyTree

if TYPE_CHECKING:
    from flax.typing import PathParts

# Modules, variables, optimizers and the like, each under a name of ours.
NnxObjects: TypeAlias = dict[str, PyTree]
# The path and the new state of each variable that was set or added.
Changes: TypeAlias = list[tuple["PathParts", PyTree]]


def is_nnx_object(node: object) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, nnx.Pytree | nnx.Variable)


def clone(objects: NnxObjects) -> NnxObjects:
    if not objects:
        return {}
    from flax import nnx

    return nnx.clone(objects, graph=True)


def find_changes(originals: NnxObjects, copies: NnxObjects) -> Changes:
    if not originals:
        return []
    from flax import nnx

    def identities(variable: PyTree) -> list[int]:
        return [id(leaf) for leaf in jax.tree.leaves(variable)]

    before = dict(nnx.to_flat_state(nnx.state(originals, graph=True)))
    after = nnx.to_flat_state(nnx.state(copies, graph=True))
    return [(path, new) for path, new in after if identities(new) != identities(before.get(path))]


def apply_changes(originals: NnxObjects, changes: Changes) -> None:
    if not changes:
        return
    from flax import nnx

    for name, state in nnx.from_flat_state(changes).items():
        nnx.update(originals[name], state)
