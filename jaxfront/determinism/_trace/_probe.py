"""A function compiled whole, from which chosen operations send their bits to the host."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxfront.determinism._hash._leaves import element_words, host_copy, is_key
from jaxfront.determinism._trace._graph import Node
from jaxfront.determinism._trace._interpreter import Counters, Interpreter, Values
from jaxfront.determinism._trace._jaxpr import Address, Execution, Jaxpr
from jaxfront.determinism._types import Array

# Is given an execution and, for each of its results, a uint32 for each element. May be called from any
# thread.
_Listener: TypeAlias = Callable[[Execution, list[np.ndarray]], None]
# The execution under which a probe sends the function's arguments.
ARGUMENTS = Execution(())


class Probe(Interpreter):
    """Runs `jaxpr` under one `jit`, with callbacks after each of `nodes` and for `arguments` (indices)."""

    def __init__(self, jaxpr: Jaxpr, nodes: Collection[Node], arguments: Sequence[int] = ()) -> None:
        super().__init__()
        self.watched = {node.address for node in nodes}
        self._enclosing = {address[:depth] for address in self.watched for depth in range(len(address))}
        # JAX's caches keep callbacks alive, so they must not hold on to a listener and its arrays.
        self._listeners: list[_Listener] = []

        def program(*args: jax.Array) -> Values:
            if arguments:
                self._send(ARGUMENTS.address, {}, [args[index] for index in arguments])
            outputs, _ = self.run(jaxpr, args, (), {})
            return outputs

        self._program = jax.jit(program)

    def __call__(self, args: Sequence[Array], listener: _Listener) -> list[np.ndarray]:
        """The outputs, on the host."""
        self._listeners.append(listener)
        try:
            outputs = [host_copy(x) for x in self._program(*args)]
            jax.effects_barrier()
            return outputs
        finally:
            self._listeners.clear()

    def should_enter(self, address: Address, eqn: core.JaxprEqn) -> bool:
        return address in self._enclosing

    def observe(self, address: Address, counters: Counters, eqn: core.JaxprEqn, results: Values) -> None:
        if address in self.watched:
            arrays = [x for x, variable in zip(results, eqn.outvars, strict=True) if _has_bits(variable.aval)]
            self._send(address, counters, arrays)

    def _send(self, address: Address, counters: Counters, arrays: Values) -> None:
        deliver = functools.partial(_deliver, self._listeners, address)
        jax.debug.callback(deliver, counters, [_one_word_each(x) for x in arrays])


def _has_bits(aval: jax.core.AbstractValue) -> bool:
    return isinstance(aval, jax.core.ShapedArray) and aval.dtype != jax.dtypes.float0 and aval.size > 0


def _one_word_each(x: jax.Array) -> Array:
    """A uint32 for each element. Reading integers leaves XLA free to fuse `x` itself into its readers."""
    x = x if is_key(x) else jnp.asarray(x)
    if jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4:
        # XLA may skip a rounding to a narrow type. This way it skips it for the probe too.
        x = x.astype(np.float32)
    return functools.reduce(lambda a, b: a * np.uint32(0x9E3779B1) + b, element_words(x))


def _deliver(listeners: list[_Listener], address: Address, counters: dict[int, Array], words: Values) -> None:
    iterations = tuple((depth, int(iteration)) for depth, iteration in sorted(counters.items()))
    for listener in listeners:
        listener(Execution(address, iterations), [np.asarray(x) for x in words])
