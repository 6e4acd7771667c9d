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
    [Part("device", 30)],
    # These spend their time compiling, on a core each, and would not fit one after another.
    [
        Part("cache_kernels", 120),
        Part("wgmma", 120, may_skip=True),
        Part("mma", 120),
        Part("table", 200),
        Part("large_table", 120, may_skip=True),
        Part("kmeans", 200),
        Part("invariant", 120),
        Part("train", 200),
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
