"""Fingerprints of every layer of a flax model."""

import collections
import dataclasses
import inspect
import re
from collections.abc import Callable, Iterator
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxfront._core._errors import InputError, require_function
from jaxfront._core._types import PyTree
from jaxfront.determinism._hash._fingerprint import Fingerprint, fingerprint
from jaxfront.determinism._hash._mixing import absorb, word
from jaxfront.determinism._trace import _nnx_state
from jaxfront.determinism._trace._interpreter import Collected, Counters, Interpreter, Values
from jaxfront.determinism._trace._jaxpr import Address, Execution, Jaxpr, bodies, opened
from jaxfront.determinism._trace._layers import MARK, marking_layers
from jaxfront.determinism._trace._nnx_state import NnxObjects, is_nnx_object
from jaxfront.determinism._trace._tracing import Skeleton, separate_traces, split_arrays
from jaxfront.determinism._types import Array, Function

# JAX would sort the keys of a `dict`.
_Fingerprints: TypeAlias = collections.OrderedDict[str, Fingerprint]


def tap(fn: Function, *, layers: str = "") -> Callable[..., tuple[PyTree, _Fingerprints]]:
    """Makes `fn` return `(output, fingerprints)`, with a fingerprint for each call of a flax layer.

    The fingerprints are ordered as the layers return, so once they are recorded, `diff` names the first layer
    that differs. The result works under `jit`, `grad` and `vmap`. For training, use
    `jax.grad(tap(loss), has_aux=True)` or `tap(train_step)`. Both give each layer's forward pass once, also
    under `remat`. The names are:

    - `encoder/Dense_0`: the layer's path. The outermost model has the name of its class.
    - `embed.attend`: a public method other than `__call__`.
    - `block:0`, `block:logits`: one array of an output that is a pytree.
    - `blocks/Dense_0[3]`: iteration 3 of a scan. A `while_loop`, or a scan of over 256 iterations, gives one
      entry whose digest covers them all and whose sum, maximum and argmax are the last one's.
    - `head#2`: the second call under that name, as of a shared layer.

    A layer in a branch that was not taken has a fingerprint of zeros. The axes of `vmap`, and one for the
    shards of a `shard_map`, come before the layer's own.

    To record with `requests=`, every tapped output must have the requests on its leading axis. If a model
    flattens its tokens into rows, give an id and a position for each row, and leave out the layers that
    return a KV cache.

    Args:
        fn: a linen model's `apply`, an NNX model, or any traceable function that calls them. An NNX model
            that changes its state must be `fn` or an argument, as for `nnx.jit`.
        layers: a regular expression. Only the layers in whose names it is found are tapped. Each tap adds to
            the compile time.

    Raises:
        InputError: if `layers` is no regular expression. The result raises it if it finds no layer to tap.

    Example:
        >>> import flax.linen as nn
        >>> import jax.numpy as jnp
        >>> from jaxfront import determinism
        >>> model = nn.Dropout(0.1, deterministic=True)
        >>> output, layers = determinism.tap(model.apply)({}, jnp.ones((2, 3)))
        >>> list(layers)
        ['Dropout']
    """
    require_function("fn", fn)
    try:
        pattern = re.compile(layers)
    except (re.error, TypeError) as error:
        raise InputError(f"layers is {layers!r} ({error}); give a regular expression.") from error
    fingerprinter = _Fingerprinter(pattern)

    def tapped(*args: PyTree, **kwargs: PyTree) -> tuple[PyTree, _Fingerprints]:
        jaxpr, skeleton, nnx_objects = _trace_with_marks(fn, args, kwargs)
        names = dict(_marks(jaxpr, ()))
        _require_a_match(pattern, list(names.values()))
        arrays, collected = fingerprinter.run(jaxpr, [], (), {})
        output, changes = skeleton.fill(arrays)
        _nnx_state.apply_changes(nnx_objects, changes)
        return output, _by_name(collected, names)

    return tapped


def _trace_with_marks(
    fn: Function, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]
) -> tuple[Jaxpr, Skeleton, NnxObjects]:
    """Traces the call, with a `MARK` on each layer's output.

    Returns:
        A jaxpr without arguments; the skeleton that makes `(output, changes)` of its results; and the NNX
        objects of the call, to which those changes apply.
    """
    owner, method = fn, None
    if inspect.ismethod(fn) and is_nnx_object(fn.__self__):
        owner, method = fn.__self__, fn.__name__  # type: ignore[assignment]
    leaves, structure = jax.tree.flatten((owner, args, kwargs), is_leaf=is_nnx_object)
    originals = {str(i): leaf for i, leaf in enumerate(leaves) if is_nnx_object(leaf)}
    skeletons = []

    def marked() -> list[Array]:
        copies = _nnx_state.clone(originals)
        callee, positional, named = owner, args, kwargs
        if copies:
            replaced = [copies.get(str(i), leaf) for i, leaf in enumerate(leaves)]
            callee, positional, named = jax.tree.unflatten(structure, replaced)
        with marking_layers(copies.values()):
            output = (getattr(callee, method) if method else callee)(*positional, **named)
        arrays, skeleton = split_arrays((output, _nnx_state.find_changes(originals, copies)))
        skeletons.append(skeleton)
        return arrays

    with separate_traces("layers"):
        jaxpr = jax.make_jaxpr(marked)()
    return jaxpr, skeletons[0], originals


def _require_a_match(pattern: re.Pattern[str], names: list[str]) -> None:
    if not names:
        raise InputError(
            "fn called no flax layer that returns an array; tap a linen model's apply, an NNX model or "
            "a function that calls one, and use fingerprint() for other values."
        )
    if not any(map(pattern.search, names)):
        examples = ", ".join(names[:5])
        raise InputError(
            f"layers is {pattern.pattern!r}, which matches no layer; they have names like {examples}."
        )


class _Fingerprinter(Interpreter):
    """Collects the fingerprint of each marked value whose name matches."""

    collects = True

    def __init__(self, pattern: re.Pattern[str]) -> None:
        super().__init__()
        self._pattern = pattern

    def should_enter(self, address: Address, eqn: core.JaxprEqn) -> bool:
        return any(self._pattern.search(name) for _, name in _marks_inside(eqn, address))

    def observe(
        self, address: Address, counters: Counters, eqn: core.JaxprEqn, results: Values
    ) -> Fingerprint | None:
        if eqn.primitive is not MARK or not self._pattern.search(eqn.params["name"]):
            return None
        x = _detached(results[0])
        if vmapped := eqn.params["vmapped"]:
            x = jnp.moveaxis(x, vmapped, range(len(vmapped)))
        return fingerprint(x)

    def merge(self, earlier: Fingerprint, later: Fingerprint) -> Fingerprint:
        # The word between them makes the order of the iterations count.
        chained, _ = absorb((earlier.digest, earlier.digest), [word(1), later.digest])
        return dataclasses.replace(later, digest=jnp.asarray(chained))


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


def _marks(jaxpr: Jaxpr, prefix: Address) -> Iterator[tuple[Address, str]]:
    """The address and the layer's name of each mark."""
    for index, eqn in enumerate(opened(jaxpr).eqns):
        if eqn.primitive is MARK:
            yield (*prefix, index), eqn.params["name"]
        yield from _marks_inside(eqn, (*prefix, index))


def _marks_inside(eqn: core.JaxprEqn, address: Address) -> Iterator[tuple[Address, str]]:
    # A differentiated checkpoint is the backward pass, which runs the same layers again.
    if not eqn.params.get("differentiated"):
        for number, body in enumerate(bodies(eqn)):
            yield from _marks(body, (*address, number))


def _by_name(collected: Collected, names: dict[Address, str]) -> _Fingerprints:
    layers: _Fingerprints = collections.OrderedDict()
    calls: collections.Counter[str] = collections.Counter()
    for execution in sorted(collected, key=Execution.order):
        name = names[execution.address] + "".join(f"[{iteration}]" for _, iteration in execution.iterations)
        calls[name] += 1
        layers[name if calls[name] == 1 else f"{name}#{calls[name]}"] = collected[execution]
    return layers
