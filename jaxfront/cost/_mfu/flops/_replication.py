"""Finds which values differ between devices in a `shard_map`. JAX knows it only with `check_vma`."""

import collections
from collections.abc import Iterable

import jax
from jax.extend import core

from jaxfront.cost._mfu.flops._arrays import Variable

Varying = collections.defaultdict[Variable, set[str]]
"""For each variable, the mesh axes along which it may differ."""

# These leave every device of a group with the same result.
_REPLICATING = ("psum", "pmax", "pmin", "all_gather", "pbroadcast")


def varying_axes(shard_map: core.JaxprEqn, outer: Varying) -> Varying:
    """Of the variables of its body. `outer` is of those round it."""
    body = shard_map.params["jaxpr"]
    varying = Varying(set)
    if shard_map.params["check_vma"] and not any(outer.values()):
        return varying
    for inner, given, spec in zip(body.invars, shard_map.invars, shard_map.params["in_specs"], strict=True):
        varying[inner] = axes_of([given], outer) | set(jax.tree.leaves(tuple(spec)))
    while True:  # To a fixed point, since a loop feeds its results back.
        known = sum(map(len, varying.values()))
        _propagate(body, varying)
        if sum(map(len, varying.values())) == known:
            return varying


def axes_of(variables: Iterable[Variable], varying: Varying) -> set[str]:
    """What JAX has recorded of them, and what was found here."""
    variables = [one for one in variables if not isinstance(one, core.Literal)]
    kinds = [kind for one in variables if (kind := getattr(one.aval, "manual_axis_type", None)) is not None]
    return set[str]().union(*(kind.varying for kind in kinds), *(varying[one] for one in variables))


def _propagate(jaxpr: core.Jaxpr, varying: Varying) -> set[str]:
    """Returns the axes along which anything in `jaxpr` differs."""
    everywhere = set[str]()
    for equation in jaxpr.eqns:
        params = equation.params
        bodies = list(core.jaxprs_in_params(params))
        axes = axes_of(equation.invars, varying)
        references = [one for one in equation.invars if hasattr(one.aval, "inner_aval")]
        if _is_call(equation, bodies) and not references:
            everywhere |= _propagate_through_call(equation, bodies[0], varying)
            continue
        for body in bodies:
            axes |= axes_of(equation.outvars, varying)
            for inner in body.invars:
                varying[inner] |= axes
            axes |= _propagate(body, varying)
        named = jax.tree.leaves(params.get("axis_name", params.get("axes")))
        own_axes = {axis for axis in named if isinstance(axis, str)}  # Those of a collective.
        is_replicating = equation.primitive.name in _REPLICATING and params.get("axis_index_groups") is None
        axes = axes - own_axes if is_replicating else axes | own_axes
        for variable in (*equation.outvars, *references):
            varying[variable] |= axes
        everywhere |= axes
    return everywhere


def _is_call(equation: core.JaxprEqn, bodies: list[core.Jaxpr]) -> bool:
    """Whether it has one body, whose arguments and results stand for its own, as `jit` and `scan` do."""
    counts = [(len(one.invars), len(one.outvars)) for one in bodies]
    return counts == [(len(equation.invars), len(equation.outvars))]


def _propagate_through_call(equation: core.JaxprEqn, body: core.Jaxpr, varying: Varying) -> set[str]:
    for inner, given in zip(body.invars, equation.invars, strict=True):
        # A scan's carry is among the results that have its type.
        carries = [
            one for one in body.outvars if equation.primitive.name == "scan" and one.aval == inner.aval
        ]
        varying[inner] |= axes_of([given, *carries], varying)
    everywhere = _propagate(body, varying)
    for outer, result in zip(equation.outvars, body.outvars, strict=True):
        varying[outer] |= axes_of([result], varying)
    return everywhere
