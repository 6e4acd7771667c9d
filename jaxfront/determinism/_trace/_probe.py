"""A function compiled whole, from which chosen operations send their bits to the host."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxfront.determinism._hash._leaves import element_words, is_key
from jaxfront.determinism._trace._interpreter import Interpreter, Jaxpr, Moment, Place, Turns
from jaxfront.determinism._trace._outputs import host_copy
from jaxfront.determinism._trace._sites import Site

# Is given the moment and, for each result, a uint32 for each element. May be called from any thread.
_Listener = Callable[[Moment, list[np.ndarray]], None]
START = Moment(())


class Probe(Interpreter):
    """Runs `jaxpr` under one `jit`, with a callback for `arguments` at `START` and after each of `sites`."""

    def __init__(self, jaxpr: Jaxpr, sites: Collection[Site], arguments: Sequence[int] = ()) -> None:
        super().__init__()
        self._watched = {site.place for site in sites}
        self._around = {site.place[:depth] for site in sites for depth in range(len(site.place))}
        # JAX's caches keep callbacks alive, so they must not hold on to a listener and its arrays.
        self._listeners: list[_Listener] = []

        def program(*args: Any) -> list[Any]:
            if arguments:
                self._send(START.place, {}, [args[index] for index in arguments])
            return self.run(jaxpr, args, (), {})[0]

        self._program = jax.jit(program)

    def __call__(self, args: Sequence[Any], listener: _Listener) -> list[np.ndarray]:
        """The outputs, on the host."""
        self._listeners.append(listener)
        try:
            outputs = [host_copy(x) for x in self._program(*args)]
            jax.effects_barrier()
            return outputs
        finally:
            self._listeners.clear()

    def enters(self, place: Place, eqn: core.JaxprEqn) -> bool:
        return place in self._around

    def see(self, place: Place, turns: Turns, eqn: core.JaxprEqn, results: list[Any]) -> None:
        if place in self._watched:
            avals = (variable.aval for variable in eqn.outvars)
            self._send(place, turns, [x for x, aval in zip(results, avals, strict=True) if _has_bits(aval)])

    def _send(self, place: Place, turns: Turns, arrays: list[Any]) -> None:
        jax.debug.callback(functools.partial(_deliver, self._listeners, place), turns, [*map(_words, arrays)])


def _has_bits(aval: Any) -> bool:
    return isinstance(aval, jax.core.ShapedArray) and aval.dtype != jax.dtypes.float0 and aval.size > 0


def _words(x: Any) -> jax.Array:
    """Integers, so that XLA stays free to fuse `x` itself into its readers."""
    x = x if is_key(x) else jnp.asarray(x)
    if jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4:
        # XLA may skip a rounding to a narrow type. This way it skips it for the watcher too.
        x = x.astype(np.float32)
    return functools.reduce(lambda a, b: a * np.uint32(0x9E3779B1) + b, element_words(x))


def _deliver(listeners: list[_Listener], place: Place, turns: Turns, words: list[Any]) -> None:
    moment = Moment(place, tuple((depth, int(turn)) for depth, turn in sorted(turns.items())))
    for listener in listeners:
        listener(moment, [np.asarray(x) for x in words])
