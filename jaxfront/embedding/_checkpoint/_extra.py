"""The user's `extra`, of which a checkpoint holds one however many processes give it."""

import hashlib
from collections.abc import Mapping, Sequence

import jax

from jaxfront._core._errors import InputError
from jaxfront._core._mesh import is_spread
from jaxfront._core._types import PyTree
from jaxfront._io.store._tree import encode_tree, leaves_by_path


def spread_paths(extra: PyTree) -> list[str]:
    """Those of the leaves of which this process holds only a part."""
    return [path for path, leaf in leaves_by_path(extra, "extra") if is_spread(leaf)]


def replicated(extra: PyTree) -> PyTree:
    """The tree with leaves that every process can read. It is a collective."""

    def whole(leaf: PyTree) -> PyTree:
        return (
            jax.device_put(leaf, jax.NamedSharding(leaf.sharding.mesh, jax.P())) if is_spread(leaf) else leaf
        )

    return jax.tree.map(whole, extra)


def checksums(extra: PyTree) -> dict[str, str]:
    """Each leaf's, by its path."""
    description, pieces = encode_tree(extra, "extra")
    return {
        leaf["path"]: hashlib.sha256(repr(leaf).encode() + piece).hexdigest()[:16]
        for leaf, piece in zip(description["leaves"], pieces, strict=True)
    }


def require_one_extra(by_process: Sequence[Mapping[str, str]]) -> None:
    """Takes each process's `checksums`, and refuses a leaf that differs from the first's, which is stored."""
    for process, theirs in enumerate(by_process):
        for path, checksum in theirs.items():
            if checksum != by_process[0].get(path):
                raise InputError(
                    f"extra{path} differs between processes 0 and {process}, and a checkpoint holds one "
                    "extra. Gather what differs, as jax.experimental.multihost_utils.process_allgather does, "
                    "or give extra=None on all processes but the first."
                )
