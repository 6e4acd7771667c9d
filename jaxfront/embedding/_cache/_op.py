"""Which implementation runs the cache."""

from jaxfront._core._dispatch import ImplementationChoice, Op, explain_choice
from jaxfront.embedding._cache.device._self_check import check_kernels

CACHE = Op("The embedding cache", check_kernels)


def choose_implementation(requested: str | None = None) -> ImplementationChoice:
    """Says which implementation a `Table` uses for its cache on JAX's default device, and why.

    On an NVIDIA GPU, the first call compiles the Pallas kernels and checks them against XLA. A failed check
    is reported in the result, with no warning.

    Args:
        requested: "cpu", "xla", "pallas", "pallas_interpreter", or None for the fastest that works here.

    Raises:
        InputError: `requested` is unknown, or cannot run here.

    Example:
        >>> from jaxfront import embedding
        >>> embedding.choose_implementation("xla").implementation
        'xla'
    """
    return explain_choice(CACHE, requested)
