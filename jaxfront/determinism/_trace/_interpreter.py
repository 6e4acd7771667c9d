"""Evaluates a jaxpr with its loops, branches and calls intact, and shows each result to an observer."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, source_info_util

from jaxfront._core._types import PyTree
from jaxfront.determinism._trace._jaxpr import Address, Atom, Execution, Jaxpr, bodies, opened, scan_layout

Values: TypeAlias = list[jax.Array]
# The traced iteration of each enclosing loop, by the length of that loop's address. The shard of a
# `shard_map` counts as one.
Counters: TypeAlias = dict[int, jax.typing.ArrayLike]
# What the observer returned, where that was not None.
Collected: TypeAlias = dict[Execution, PyTree]
_Outcome: TypeAlias = tuple[Values, Collected]

# What is collected in a longer scan is merged into one entry, since each entry is an output of the program.
_MAX_SEPARATE_ITERATIONS = 256


class _Call(NamedTuple):
    """An equation with `bodies`, about to be entered."""

    eqn: core.JaxprEqn
    args: Values
    address: Address
    counters: Counters


class Interpreter(abc.ABC):
    """A subclass says which equations to enter, and what to do with each equation's results."""

    # Whether `observe` returns values, which must then be carried out of loops and branches.
    collects = False

    def __init__(self) -> None:
        self._jitted = functools.lru_cache(maxsize=64)(self._make_jitted)

    @abc.abstractmethod
    def should_enter(self, address: Address, eqn: core.JaxprEqn) -> bool:
        """Whether anything inside `eqn` is observed."""

    @abc.abstractmethod
    def observe(self, address: Address, counters: Counters, eqn: core.JaxprEqn, results: Values) -> PyTree:
        """A pytree to collect of the `results` of `eqn`, or None."""

    def merge(self, earlier: PyTree, later: PyTree) -> PyTree:
        """One entry for what was collected in two iterations of a loop. The first `earlier` is all zeros."""
        return later

    def run(self, jaxpr: Jaxpr, args: Sequence[jax.Array], prefix: Address, counters: Counters) -> _Outcome:
        """The results of `jaxpr`, which lies at the address `prefix`, and what was collected on the way."""
        program = opened(jaxpr)
        variables = [*program.constvars, *program.invars]
        values = dict(zip(variables, [*getattr(jaxpr, "consts", ()), *args], strict=True))

        def read(atoms: Sequence[Atom]) -> Values:
            return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]

        collected: Collected = {}
        for index, eqn in enumerate(program.eqns):
            address = (*prefix, index)
            if bodies(eqn) and self.should_enter(address, eqn):
                rule = _RULES.get(eqn.primitive.name, Interpreter._call)
                with eqn.ctx.manager:
                    results, inside = rule(self, _Call(eqn, read(eqn.invars), address, counters))
                collected |= inside
            else:
                results = _bind(eqn, read(eqn.invars))
            if (observed := self.observe(address, counters, eqn, results)) is not None:
                collected[Execution(address)] = observed
            values.update(zip(eqn.outvars, results, strict=True))
        return read(program.outvars), collected

    def _run_body(
        self,
        call: _Call,
        number: int,
        args: Sequence[jax.Array],
        iteration: jax.typing.ArrayLike | None = None,
    ) -> _Outcome:
        counters = call.counters if iteration is None else call.counters | {len(call.address): iteration}
        return self.run(bodies(call.eqn)[number], args, (*call.address, number), counters)

    def _call(self, call: _Call) -> _Outcome:
        if not self.collects:
            return self._run_body(call, 0, call.args)
        # The results may yet be differentiated, so they keep their custom rule. XLA merges the two copies.
        results = _bind(call.eqn, call.args)
        _, collected = self._run_body(call, 0, jax.lax.stop_gradient(call.args))
        return results, collected

    def _jit(self, call: _Call) -> _Outcome:
        params = call.eqn.params
        jitted = self._jitted(params["jaxpr"], params["in_shardings"], params["out_shardings"], call.address)
        return jitted(call.args, call.counters)

    def _make_jitted(
        self, body: Jaxpr, in_shardings: Sequence[object], out_shardings: Sequence[object], address: Address
    ) -> Callable[[Values, Counters], _Outcome]:
        def specified(shardings: Sequence[object]) -> list[jax.sharding.Sharding | None]:
            return [s if isinstance(s, jax.sharding.Sharding) else None for s in shardings]

        return jax.jit(
            lambda args, counters: self.run(body, args, (*address, 0), counters),
            in_shardings=(specified(in_shardings), None),
            out_shardings=(specified(out_shardings), None),
        )

    def _checkpoint(self, call: _Call) -> _Outcome:
        params = call.eqn.params

        def body(*args: jax.Array) -> _Outcome:
            return self._run_body(call, 0, args)

        if not params["differentiated"]:
            return jax.checkpoint(body, policy=params["policy"], prevent_cse=params["prevent_cse"])(
                *call.args
            )
        return body(*(jax.lax.optimization_barrier(call.args) if params["prevent_cse"] else call.args))

    def _shard_map(self, call: _Call) -> _Outcome:
        params = call.eqn.params
        axes = tuple(axis for axis in params["mesh"].axis_names if axis in params["newly_manual_axes"])

        def body(args: Values, counters: Counters) -> _Outcome:
            shard = jax.lax.axis_index(axes)
            results, collected = self._run_body(call._replace(counters=counters), 0, args, shard)
            return results, jax.tree.map(lambda x: x[None], collected)

        return jax.shard_map(
            body,
            mesh=params["mesh"],
            in_specs=(list(params["in_specs"]), jax.P()),
            out_specs=(list(params["out_specs"]), jax.P(axes)),
            axis_names=set(axes),
            check_vma=params["check_vma"],
        )(call.args, call.counters)

    def _cond(self, call: _Call) -> _Outcome:
        if call.eqn.params.get("branches_platforms"):
            # The branches for other platforms may not compile on this one.
            return _bind(call.eqn, call.args), {}
        index, *operands = call.args
        numbers = range(len(bodies(call.eqn)))
        branches = [functools.partial(self._run_body, call, number, operands) for number in numbers]
        # All branches must return one structure, so each gives zeros for what the others collect.
        zeros: Collected = {}
        for branch in branches:
            zeros |= self._zeros_collected_by(branch)

        def padded(branch: Callable[[], _Outcome]) -> _Outcome:
            results, collected = branch()
            return results, zeros | collected

        return jax.lax.switch(index, [functools.partial(padded, branch) for branch in branches])

    def _scan(self, call: _Call) -> _Outcome:
        constant_count, carry_count = scan_layout(call.eqn)
        constants = call.args[:constant_count]
        initial = call.args[constant_count : constant_count + carry_count]
        xs = call.args[constant_count + carry_count :]
        length, reverse, unroll = (call.eqn.params[name] for name in ("length", "reverse", "unroll"))

        def body(
            state: tuple[jax.Array, Values], slices: Values
        ) -> tuple[tuple[jax.Array, Values], _Outcome]:
            iteration, carry = state
            results, collected = self._run_body(call, 0, [*constants, *carry, *slices], iteration)
            return (iteration + 1, results[:carry_count]), (results[carry_count:], collected)

        start: PyTree = (np.int32(0), initial)
        (_, carry), (ys, stacked) = jax.lax.scan(body, start, xs, length, reverse, unroll)
        if stacked and length > _MAX_SEPARATE_ITERATIONS:
            zeros = jax.tree.map(lambda x: jnp.zeros_like(x[0]), stacked)
            collected, _ = jax.lax.scan(
                lambda a, b: (self._merged(a, b), None), zeros, stacked, reverse=reverse
            )
        else:
            collected = _unstacked(stacked, len(call.address), range(length)[:: -1 if reverse else 1])
        return [*carry, *ys], collected

    def _while(self, call: _Call) -> _Outcome:
        body_start = call.eqn.params["cond_nconsts"]
        carry_start = body_start + call.eqn.params["body_nconsts"]
        initial = call.args[carry_start:]
        # Under vmap there is a predicate for each row, and a row that is done keeps its carry.
        is_batched = call.eqn.params["cond_jaxpr"].out_avals[0].ndim > 0

        def predicate(iteration: jax.Array, carry: Values) -> jax.Array:
            (result,), _ = self._run_body(call, 0, [*call.args[:body_start], *carry], iteration)
            return result

        def step(iteration: jax.typing.ArrayLike, carry: Values) -> _Outcome:
            return self._run_body(call, 1, [*call.args[body_start:carry_start], *carry], iteration)

        def body(state: tuple[jax.Array, Values, Collected]) -> tuple[jax.Array, Values, Collected]:
            iteration, carry, earlier = state
            results, collected = step(iteration, carry)
            if is_batched:
                active = predicate(iteration, carry)
                results = [_select_rows(active, new, old) for new, old in zip(results, carry, strict=True)]
            return iteration + 1, results, self._merged(earlier, collected)

        start: PyTree = (np.int32(0), initial, self._zeros_collected_by(lambda: step(np.int32(0), initial)))
        _, results, collected = jax.lax.while_loop(lambda state: jnp.any(predicate(*state[:2])), body, start)
        return results, collected

    def _zeros_collected_by(self, run: Callable[[], _Outcome]) -> Collected:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: run()[1])) if self.collects else {}

    def _merged(self, earlier: Collected, later: Collected) -> Collected:
        return {execution: self.merge(earlier[execution], value) for execution, value in later.items()}


# How an equation with `bodies` is entered, if not as a plain call.
_RULES = {
    "jit": Interpreter._jit,
    "remat2": Interpreter._checkpoint,
    "shard_map": Interpreter._shard_map,
    "cond": Interpreter._cond,
    "scan": Interpreter._scan,
    "while": Interpreter._while,
}


def _bind(eqn: core.JaxprEqn, args: Values) -> Values:
    """Evaluates `eqn` as a whole, with its own source line and scope."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with source_info_util.user_context(eqn.source_info.traceback, name_stack=names), eqn.ctx.manager:
        result = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return list(result) if eqn.primitive.multiple_results else [result]


def _unstacked(stacked: Collected, depth: int, iterations: Sequence[int]) -> Collected:
    """An entry for each index of what a scan has stacked. `iterations` says when each index ran."""
    collected = {}
    for execution, value in stacked.items():
        leaves, structure = jax.tree.flatten(value)
        for iteration, *parts in zip(iterations, *map(jnp.unstack, leaves), strict=True):
            single = Execution(execution.address, ((depth, iteration), *execution.iterations))
            collected[single] = jax.tree.unflatten(structure, parts)
    return collected


def _select_rows(active: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    return jax.lax.select(jax.lax.broadcast_in_dim(active, new.shape, range(active.ndim)), new, old)
