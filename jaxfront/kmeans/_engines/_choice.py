"""Which engine runs. Only that one is imported."""

from typing import cast

from jaxfront._core._dispatch import ImplementationChoice, Op, choose, explain_choice
from jaxfront.kmeans._engines._interface import Chunk, ChunkT, Engine


def _self_check() -> None:
    from jaxfront.kmeans._engines.pallas._check import check
    from jaxfront.kmeans._engines.pallas._search import target_of

    check(target_of("pallas"))


ASSIGNMENT = Op("KMeans", _self_check)


def choose_implementation(requested: str | None = None) -> ImplementationChoice:
    """Says which implementation `fit` and `predict` use on JAX's default device, and why.

    On an NVIDIA GPU, the first call compiles the Pallas kernels and checks them against XLA. A failed check
    is reported in the result, with no warning.

    Args:
        requested: "cpu", "xla", "pallas", "pallas_interpreter", or None for the fastest that works here.

    Returns:
        The implementation, with the reason for it.

    Raises:
        InputError: If `requested` is unknown, or cannot run here.

    Example:
        >>> from jaxfront import kmeans
        >>> kmeans.choose_implementation("xla").implementation
        'xla'
    """
    return explain_choice(ASSIGNMENT, requested)


def open_engine(requested: str | None, columns: int, cosine: bool) -> Engine[Chunk]:
    """The requested engine, or the fastest, on JAX's default device. The caller must close it."""
    implementation = choose(ASSIGNMENT, requested)
    if implementation == "cpu":
        from jaxfront.kmeans._engines.cpu._engine import CpuEngine

        return _hide_chunk_type(CpuEngine(columns, cosine))
    if implementation == "xla":
        from jaxfront.kmeans._engines.xla._engine import XlaEngine

        return _hide_chunk_type(XlaEngine(cosine))
    from jaxfront.kmeans._engines.pallas._engine import PallasEngine

    return _hide_chunk_type(PallasEngine(implementation, columns, cosine))


def _hide_chunk_type(engine: Engine[ChunkT]) -> Engine[Chunk]:
    """Has the type checker hold an engine to the interface, and its callers to leaving chunks unopened."""
    return cast(Engine[Chunk], engine)
