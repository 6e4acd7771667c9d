"""JAX for data that does not fit on the device and results that must repeat.

Each of the four libraries, `embedding`, `kmeans`, `cost` and `determinism`, is imported on first use, and JAX
with it.
"""

import pkgutil
from typing import TYPE_CHECKING

from jaxfront._core._errors import InputError
from jaxfront._version import __version__ as __version__

__all__ = ["ImplementationChoice", "InputError", "cost", "determinism", "embedding", "kmeans"]

if TYPE_CHECKING:
    from jaxfront import cost, determinism, embedding, kmeans
    from jaxfront._core._dispatch import ImplementationChoice
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'jaxfront' has no attribute {name!r}")
        if name == "ImplementationChoice":
            return pkgutil.resolve_name("jaxfront._core._dispatch:ImplementationChoice")
        return pkgutil.resolve_name(f"jaxfront.{name}:")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
