"""The records of whole tensors, finished inside a step and returned from it as one array."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfront._core._errors import InputError
from jaxfront.determinism._hash._fingerprint import Fingerprint, summarise_whole
from jaxfront.determinism._hash._leaves import as_array, leaf_name


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Summary:
    """What `summary` returns.

    Attributes:
        words: uint32[tensors, 6], as `summarise` gives them.
        tensors: the name, type and shape of each.
    """

    words: jax.Array
    tensors: tuple[tuple[str, str, tuple[int, ...]], ...] = dataclasses.field(metadata={"static": True})

    def sum(self, name: str) -> float:
        """The float32 sum of the tensor `name`. Waits for the device."""
        names = [tensor[0] for tensor in self.tensors]
        if name not in names:
            raise InputError(f"This summary has no tensor {name!r}; give one of {names}.")
        return float(np.asarray(self.words).view(np.float32)[names.index(name), 2])


def summary(pytree: Any) -> Summary:
    """Does inside jit all that `Recorder.record` would do on the device for the arrays in `pytree`.

    Recording the result writes the same records as recording `pytree`, at the least cost to a short step.
    The recorder keeps the result itself, so do not donate it. It is for whole tensors, not for requests.

    >>> jax.jit(summary)({"loss": 1.5}).sum("loss")
    1.5
    """
    words, tensors = [], []
    for path, leaf in jax.tree.leaves_with_path(pytree, is_leaf=lambda node: isinstance(node, Fingerprint)):
        name = leaf_name(path)
        tensor = leaf if isinstance(leaf, Fingerprint) else as_array(leaf, name)
        words.append(summarise_whole(tensor))
        tensors.append((name, str(tensor.dtype), tensor.shape))
    return Summary(jnp.stack(words) if words else jnp.zeros((0, 6), np.uint32), tuple(tensors))
