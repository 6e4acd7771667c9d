"""The names of types that the table's parts share."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from optax import GradientTransformation
else:  # Importing optax is slow, and `typing.get_type_hints` needs the name.
    GradientTransformation = Any

Array: TypeAlias = jax.Array | np.ndarray
Folder: TypeAlias = str | os.PathLike[str]

PerFeature: TypeAlias = ArrayLike | Mapping[str, ArrayLike]
"""An argument that is one bare array, or a dictionary of arrays by feature name."""
