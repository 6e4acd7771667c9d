"""JAX for data that does not fit on the device and results that must repeat.

Each of the four libraries, `embedding`, `kmeans`, `cost` and `determinism`, is imported on first use, and JAX
with it.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from jaxfront._core._errors import InputError
from jaxfront._version import __version__ as __version__

__all__ = ["InputError", "cost", "determinism", "embedding", "kmeans"]

if TYPE_CHECKING:
    from jaxfront import cost, determinism, embedding, kmeans
else:

    def __getattr__(name: str) -> ModuleType:
        if name not in __all__:
            raise AttributeError(f"module 'jaxfront' has no attribute {name!r}")
        return importlib.import_module(f"jaxfront.{name}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
