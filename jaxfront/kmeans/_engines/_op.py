"""KMeans as `jaxfront._core._dispatch` knows it."""

from jaxfront._core._dispatch import ImplementationChoice, Op, explain_choice


def _self_check() -> None:
    from jaxfront.kmeans._engines.pallas import _check as _pallas_check
    from jaxfront.kmeans._engines.pallas import _ops as _pallas

    _pallas_check.check(_pallas.target_of("pallas"))


ASSIGNMENT = Op("KMeans", _self_check)


def choose_implementation(requested: str | None = None) -> ImplementationChoice:
    """Says which implementation `fit` and `predict` use on JAX's default device, and why.

    On an NVIDIA GPU, the first call compiles the Pallas kernels and checks them against XLA. A failed check
    is reported in the result, with no warning.

    Args:
        requested: "cpu", "xla", "pallas", "pallas_interpreter", or None for the fastest that works here.

    Raises:
        InputError: If `requested` is unknown, or cannot run here.

    Example:
        >>> from jaxfront import kmeans
        >>> kmeans.choose_implementation("xla").implementation
        'xla'
    """
    return explain_choice(ASSIGNMENT, requested)
