"""Fingerprints of every layer of a flax model."""

import collections
import dataclasses
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxfront._core._errors import InputError, require_function
from jaxfront.determinism._hash._fingerprint import Fingerprint, fingerprint
from jaxfront.determinism._hash._hash import absorb
from jaxfront.determinism._trace._interpreter import Interpreter, Jaxpr, Moment, Place, Turns, bodies, opened
from jaxfront.determinism._trace._layers import MARK, is_nnx_object, marking_layers
from jaxfront.determinism._trace._tracing import separate_traces, take_arrays

# JAX would sort the keys of a `dict`.
_Fingerprints: TypeAlias = collections.OrderedDict[str, Fingerprint]


def tap(fn: Callable[..., Any], *, layers: str = "") -> Callable[..., tuple[Any, _Fingerprints]]:
    """Makes `fn` return `(output, fingerprints)`, with a fingerprint for each call of a flax layer.

    `fn` is a linen model's `apply`, an NNX model, or any traceable function that calls them. The result
    works under `jit`, `grad` and `vmap`. Its fingerprints are named by the layers' paths and ordered as the
    layers return, so once they are recorded, `diff` names the first layer that differs.

    >>> logits, layers = jax.jit(tap(model.apply))(variables, tokens)
    >>> log.record(step, layers)

    Args:
        fn: what to tap.
        layers: a regular expression. Only the layers in whose names it is found are tapped.
    """
    require_function("fn", fn)
    try:
        collector = _Collector(re.compile(layers))
    except (re.error, TypeError) as error:
        raise InputError(f"layers is {layers!r} ({error}); give a regular expression.") from error

    def tapped(*args: Any, **kwargs: Any) -> tuple[Any, _Fingerprints]:
        owner, method = _owner_and_method(fn)
        structure: Any
        leaves, structure = jax.tree.flatten((owner, args, kwargs), is_leaf=is_nnx_object)
        originals = {str(i): leaf for i, leaf in enumerate(leaves) if is_nnx_object(leaf)}
        skeletons = []

        def marked() -> list[Any]:
            # NNX lets only the trace that made an object change it, so this one works on copies.
            copies = _copy(originals)
            callee, positional, named = owner, args, kwargs
            if copies:
                replaced = [copies.get(str(i), leaf) for i, leaf in enumerate(leaves)]
                callee, positional, named = structure.unflatten(replaced)
            with marking_layers(copies.values()):
                output = (getattr(callee, method) if method else callee)(*positional, **named)
            arrays, skeleton = take_arrays((output, _changes(originals, copies)))
            skeletons.append(skeleton)
            return arrays

        with separate_traces("layers"):
            jaxpr = jax.make_jaxpr(marked)()
        names = dict(_marks(jaxpr, ()))
        if not names:
            raise InputError(
                "fn called no flax layer that returns an array; tap a linen model's apply, an NNX model or "
                "a function that calls one, and use fingerprint() for other values."
            )
        if not any(map(collector.pattern.search, names.values())):
            examples = ", ".join(list(names.values())[:5])
            raise InputError(
                f"layers is {layers!r}, which matches no layer; they have names like {examples}."
            )
        arrays, seen = collector.run(jaxpr, [], (), {})
        output, changes = skeletons[0].fill(arrays)
        _update(originals, changes)
        return output, _by_name(seen, names)

    return tapped


class _Collector(Interpreter):
    collects = True

    def __init__(self, pattern: re.Pattern[str]) -> None:
        super().__init__()
        self.pattern = pattern

    def enters(self, place: Place, eqn: core.JaxprEqn) -> bool:
        return any(self.pattern.search(name) for _, name in _marks_inside(eqn, place))

    def see(self, place: Place, turns: Turns, eqn: core.JaxprEqn, results: list[Any]) -> Fingerprint | None:
        if eqn.primitive is not MARK or not self.pattern.search(eqn.params["name"]):
            return None
        x, vmapped = _detached(results[0]), eqn.params["vmapped"]
        return fingerprint(jnp.moveaxis(x, vmapped, range(len(vmapped))) if vmapped else x)

    def combine(self, earlier: Fingerprint, later: Fingerprint) -> Fingerprint:
        # The word between them makes the order of the turns count.
        chained, _ = absorb((earlier.digest, earlier.digest), [np.uint32(1), later.digest])
        return dataclasses.replace(later, digest=chained)


def _detached(x: jax.Array) -> jax.Array:
    """A copy of `x` made through integers, which leaves XLA free to fuse `x` into the next layer.

    A reduction that reads `x` itself makes XLA write it out, so that the last product of one layer and the
    first sum of the next are rounded twice where they were one fused multiply-add.
    """
    x = jax.lax.stop_gradient(x)
    if not jnp.issubdtype(x.dtype, jnp.floating) or x.dtype.itemsize < 2:
        return x
    words = jax.lax.bitcast_convert_type(x, np.dtype(f"u{x.dtype.itemsize}"))
    return jax.lax.bitcast_convert_type(~jax.lax.optimization_barrier(~words), x.dtype)


def _marks(jaxpr: Jaxpr, prefix: Place) -> Iterator[tuple[Place, str]]:
    for index, eqn in enumerate(opened(jaxpr).eqns):
        if eqn.primitive is MARK:
            yield (*prefix, index), eqn.params["name"]
        yield from _marks_inside(eqn, (*prefix, index))


def _marks_inside(eqn: core.JaxprEqn, place: Place) -> Iterator[tuple[Place, str]]:
    # A differentiated checkpoint is the backward pass, which runs the same layers again.
    if not eqn.params.get("differentiated"):
        for number, body in enumerate(bodies(eqn)):
            yield from _marks(body, (*place, number))


def _by_name(seen: dict[Moment, Any], names: dict[Place, str]) -> _Fingerprints:
    layers: _Fingerprints = collections.OrderedDict()
    calls: collections.Counter[str] = collections.Counter()
    for moment in sorted(seen, key=Moment.order):
        name = names[moment.place] + "".join(f"[{turn}]" for _, turn in moment.turns)
        calls[name] += 1
        layers[name if calls[name] == 1 else f"{name}#{calls[name]}"] = seen[moment]
    return layers


def _owner_and_method(fn: Any) -> tuple[Any, str | None]:
    is_nnx_method = inspect.ismethod(fn) and is_nnx_object(fn.__self__)
    return (fn.__self__, fn.__name__) if is_nnx_method else (fn, None)


def _copy(objects: dict[str, Any]) -> dict[str, Any]:
    if not objects:
        return {}
    from flax import nnx

    return nnx.clone(objects, graph=True)


def _changes(originals: dict[str, Any], copies: dict[str, Any]) -> list[tuple[Any, Any]]:
    """The path and the new state of each variable that was set or added in `copies`."""
    if not originals:
        return []
    from flax import nnx

    before, after = (dict(nnx.to_flat_state(nnx.state(side, graph=True))) for side in (originals, copies))

    def identities(variable: Any) -> list[int]:
        return [id(leaf) for leaf in jax.tree.leaves(variable)]

    return [(path, new) for path, new in after.items() if identities(new) != identities(before.get(path))]


def _update(originals: dict[str, Any], changes: list[tuple[Any, Any]]) -> None:
    if changes:
        from flax import nnx

        for key, state in nnx.from_flat_state(changes).items():
            nnx.update(originals[key], state)
