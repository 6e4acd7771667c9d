"""The aliases that all parts of the library share."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import numpy as np

from jaxfront._core._types import PyTree

# An array on the host or on a device. Digests are defined alike for both.
Array: TypeAlias = np.ndarray | jax.Array
# A user's function, which takes and returns pytrees.
Function: TypeAlias = Callable[..., PyTree]
