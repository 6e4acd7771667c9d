"""Makes the engine of an implementation, and imports no other."""

import contextlib
from collections.abc import Iterator

from jaxfront._core._dispatch import choose
from jaxfront.kmeans._engines._interface import Engine
from jaxfront.kmeans._engines._op import ASSIGNMENT


@contextlib.contextmanager
def open_engine(implementation: str | None, columns: int, cosine: bool) -> Iterator[Engine]:
    """The requested engine, or the fastest."""
    engine: Engine
    chosen = choose(ASSIGNMENT, implementation)
    if chosen == "cpu":
        from jaxfront.kmeans._engines.cpu._engine import CpuEngine

        engine = CpuEngine(columns, cosine)
    elif chosen == "xla":
        from jaxfront.kmeans._engines.xla._engine import XlaEngine

        engine = XlaEngine(cosine)
    else:
        from jaxfront.kmeans._engines.pallas._engine import PallasEngine

        engine = PallasEngine(chosen, columns, cosine)
    with contextlib.closing(engine):
        yield engine
