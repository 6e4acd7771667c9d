"""The parts of the check. To add one, write a module here with a function `main(report)`, and list it."""

from typing import NamedTuple


class Part(NamedTuple):
    """A module, and its share of the time.

    Attributes:
        seconds: What it can count on, starting and compiling included. The stages' shares fit in 9 minutes.
        may_skip: Whether some machines lack what it needs. Any other part fails by skipping.
    """

    name: str
    seconds: float
    may_skip: bool = False
    package: str = __name__


Stage = list[Part]
"""Parts that run at the same time. The stage's share is the largest of theirs."""

# The most telling come first. The very first always runs, and nothing else does unless it passes.
STAGES: list[Stage] = [
    [Part("device", 80)],  # A new machine reads the CUDA libraries for the first time.
    # These spend their time compiling, on a core each, and would not fit one after another.
    [
        Part("cache_kernels", 100),
        Part("wgmma", 100, may_skip=True),
        Part("mma", 100),
        Part("table", 150),
        Part("large_table", 100, may_skip=True),
        Part("kmeans", 150),
        Part("invariant", 100),
        Part("train", 150),
    ],
    # A benchmark needs the GPU to itself.
    [Part("ceilings", 20)],
    [Part("cache_speed", 40)],
    [Part("assign_speed", 70)],
    [Part("kmeans_speed", 50)],
    [Part("table_speed", 45)],
    [Part("determinism_speed", 30)],
    [Part("pytorch", 45, may_skip=True)],
]
