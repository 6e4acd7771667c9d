"""The structure of a jaxpr: the programs inside an equation, and names for equations and executions."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from jax.extend import core

# JAX 0.10 has two classes for open and closed jaxprs, and JAX 0.12 has one.
Jaxpr: TypeAlias = core.Jaxpr | core.ClosedJaxpr
Atom: TypeAlias = core.Var | core.Literal
# The path to an equation. (4, 1, 2) is equation 2 of `bodies(eqn)[1]`, where `eqn` is equation 4 of the
# program.
Address: TypeAlias = tuple[int, ...]

# For each primitive with one body, the parameter that holds it.
_BODY_PARAMETERS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "scan": "jaxpr",
    "shard_map": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}


class Execution(NamedTuple):
    """One execution of an equation.

    Attributes:
        address: the equation's.
        iterations: for each loop around it, outermost first, the length of the loop's address and its
            iteration.
    """

    address: Address
    iterations: tuple[tuple[int, int], ...] = ()

    def order(self) -> tuple[float, ...]:
        """Sorts executions as a sequential machine would finish them: a loop comes after its body."""
        steps = [*self.address, math.inf]
        for depth, iteration in reversed(self.iterations):
            steps.insert(depth, iteration)
        return tuple(steps)


def opened(jaxpr: Jaxpr) -> core.Jaxpr:
    return getattr(jaxpr, "jaxpr", jaxpr)


def bodies(eqn: core.JaxprEqn) -> Sequence[Jaxpr]:
    """The programs inside `eqn` that can be entered. Pallas kernels and reducers cannot."""
    name = eqn.primitive.name
    if name == "cond":
        return eqn.params["branches"]
    if name == "while":
        return eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
    parameter = _BODY_PARAMETERS.get(name)
    return [eqn.params[parameter]] if parameter in eqn.params else []


def scan_layout(eqn: core.JaxprEqn) -> tuple[int, int]:
    """A scan's numbers of constants and of carries.

    The parameters that give them vary between versions of JAX. But they are the values that have the same
    rank inside the body as outside.
    """

    def count_unsliced(outer: Sequence[Atom], inner: Sequence[Atom]) -> int:
        return sum(_rank(a) == _rank(b) for a, b in zip(outer, inner, strict=True))

    body = opened(eqn.params["jaxpr"])
    carries = count_unsliced(eqn.outvars, body.outvars)
    return count_unsliced(eqn.invars, body.invars) - carries, carries


def _rank(atom: Atom) -> int:
    return getattr(atom.aval, "ndim", 0)
