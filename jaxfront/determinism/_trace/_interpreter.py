"""Runs a jaxpr with its loops, branches and calls intact, and shows a watcher what each equation gives."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, source_info_util

# Open or closed. JAX 0.10 has two classes for that, and JAX 0.12 has one.
Jaxpr: TypeAlias = Any
# An equation's index, after those of the equations around it and of the `bodies` that lead to it.
Place: TypeAlias = tuple[int, ...]
# The turn of each enclosing loop, by the length of that loop's place.
Turns: TypeAlias = dict[int, Any]

# What is seen in a longer scan is combined into one entry, since each entry is an output of the program.
_MAX_SEPARATE_TURNS = 256
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "scan": "jaxpr",
    "shard_map": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}


class Moment(NamedTuple):
    """One execution of an equation."""

    place: Place
    turns: tuple[tuple[int, int], ...] = ()

    def order(self) -> tuple[float, ...]:
        """Sorts moments as a sequential machine would finish them: a loop comes after all that is in it."""
        steps = [*self.place, math.inf]
        for depth, turn in reversed(self.turns):
            steps.insert(depth, turn)
        return tuple(steps)


_Seen: TypeAlias = dict[Moment, Any]
_Outcome: TypeAlias = tuple[list[Any], _Seen]


def opened(jaxpr: Jaxpr) -> Jaxpr:
    return getattr(jaxpr, "jaxpr", jaxpr)


def bodies(eqn: core.JaxprEqn) -> Sequence[Jaxpr]:
    """The programs inside `eqn` that can be entered. Kernels and reducers count as single operations."""
    name = eqn.primitive.name
    if name == "cond":
        return eqn.params["branches"]
    if name == "while":
        return eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
    return [eqn.params[_CALLS[name]]] if _CALLS.get(name) in eqn.params else []


def scan_layout(eqn: core.JaxprEqn) -> tuple[int, int]:
    """The numbers of constants and of carries. Read from the ranks, since JAX's parameters vary."""
    body = opened(eqn.params["jaxpr"])

    def whole(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        ranks = [[getattr(v.aval, "ndim", 0) for v in side] for side in (outer, inner)]
        return sum(a == b for a, b in zip(*ranks, strict=True))

    carries = whole(eqn.outvars, body.outvars)
    return whole(eqn.invars, body.invars) - carries, carries


def _bind(eqn: core.JaxprEqn, args: Sequence[Any]) -> list[Any]:
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with source_info_util.user_context(eqn.source_info.traceback, name_stack=names), eqn.ctx.manager:
        result = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return list(result) if eqn.primitive.multiple_results else [result]


def _blank(fn: Callable[[], _Outcome]) -> _Seen:
    return jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: fn()[1]))


class Interpreter:
    """Subclasses say which equations to enter and what to keep of their results."""

    # Whether `see` returns values, which must then be carried out of loops and branches.
    collects = False

    def __init__(self) -> None:
        self._jitted = functools.lru_cache(maxsize=64)(self._make_jitted)

    def enters(self, place: Place, eqn: core.JaxprEqn) -> bool:
        """Whether anything inside `eqn` is watched."""
        raise NotImplementedError

    def see(self, place: Place, turns: Turns, eqn: core.JaxprEqn, results: list[Any]) -> Any:
        """A pytree to keep of the `results` of `eqn`, or None."""
        raise NotImplementedError

    def combine(self, earlier: Any, later: Any) -> Any:
        """One entry for what was kept in two turns of a loop. The first `earlier` is all zeros."""
        raise NotImplementedError

    def run(self, jaxpr: Jaxpr, args: Sequence[Any], prefix: Place, turns: Turns) -> _Outcome:
        """The results of `jaxpr`, and what was kept on the way."""
        program = opened(jaxpr)
        variables, given = [*program.constvars, *program.invars], [*getattr(jaxpr, "consts", ()), *args]
        values = dict(zip(variables, given, strict=True))

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]

        seen: _Seen = {}
        for index, eqn in enumerate(program.eqns):
            place = (*prefix, index)
            if bodies(eqn) and self.enters(place, eqn):
                rule = _RULES.get(eqn.primitive.name, Interpreter._call)
                with eqn.ctx.manager:
                    results, inside = rule(self, eqn, read(eqn.invars), place, turns)
                seen |= inside
            else:
                results = _bind(eqn, read(eqn.invars))
            if (kept := self.see(place, turns, eqn, results)) is not None:
                seen[Moment(place)] = kept
            values.update(zip(eqn.outvars, results, strict=True))
        return read(program.outvars), seen

    def _call(self, eqn: core.JaxprEqn, args: list[Any], place: Place, turns: Turns) -> _Outcome:
        (body,) = bodies(eqn)
        if not self.collects:
            return self.run(body, args, (*place, 0), turns)
        # The results may yet be differentiated, so they keep their custom rule. XLA merges the two copies.
        return _bind(eqn, args), self.run(body, jax.lax.stop_gradient(args), (*place, 0), turns)[1]

    def _jit(self, eqn: core.JaxprEqn, args: list[Any], place: Place, turns: Turns) -> _Outcome:
        options = (eqn.params[name] for name in ("jaxpr", "in_shardings", "out_shardings"))
        return self._jitted(*options, place)(args, turns)

    def _make_jitted(self, body: Jaxpr, inputs: Any, outputs: Any, place: Place) -> Callable[..., _Outcome]:
        def given(shardings: Sequence[Any]) -> list[Any]:
            return [s if isinstance(s, jax.sharding.Sharding) else None for s in shardings]

        return jax.jit(
            lambda args, turns: self.run(body, args, (*place, 0), turns),
            in_shardings=(given(inputs), None),
            out_shardings=(given(outputs), None),
        )

    def _remat2(self, eqn: core.JaxprEqn, args: list[Any], place: Place, turns: Turns) -> _Outcome:
        def body(*args: Any) -> _Outcome:
            return self.run(eqn.params["jaxpr"], args, (*place, 0), turns)

        if not eqn.params["differentiated"]:
            options = {"policy": eqn.params["policy"], "prevent_cse": eqn.params["prevent_cse"]}
            return jax.checkpoint(body, **options)(*args)
        return body(*(jax.lax.optimization_barrier(args) if eqn.params["prevent_cse"] else args))

    def _shard_map(self, eqn: core.JaxprEqn, args: list[Any], place: Place, turns: Turns) -> _Outcome:
        axes = tuple(a for a in eqn.params["mesh"].axis_names if a in eqn.params["newly_manual_axes"])

        def body(args: list[Any], turns: Turns) -> _Outcome:
            shard = {len(place): jax.lax.axis_index(axes)}
            results, seen = self.run(eqn.params["jaxpr"], args, (*place, 0), turns | shard)
            return results, jax.tree.map(lambda x: x[None], seen)

        return jax.shard_map(
            body,
            mesh=eqn.params["mesh"],
            in_specs=(list(eqn.params["in_specs"]), jax.P()),
            out_specs=(list(eqn.params["out_specs"]), jax.P(axes)),
            axis_names=set(axes),
            check_vma=eqn.params["check_vma"],
        )(args, turns)

    def _cond(self, eqn: core.JaxprEqn, args: list[Any], place: Place, turns: Turns) -> _Outcome:
        index, *operands = args
        branches = [
            functools.partial(self.run, body, operands, (*place, number), turns)
            for number, body in enumerate(bodies(eqn))
        ]
        if eqn.params.get("branches_platforms"):
            # The branches for other platforms may not compile on this one.
            return _bind(eqn, args), {}
        blanks: _Seen = {}
        for branch in branches if self.collects else ():
            blanks |= _blank(branch)

        def padded(branch: Callable[[], _Outcome]) -> _Outcome:
            results, seen = branch()
            return results, blanks | seen

        return jax.lax.switch(index, [functools.partial(padded, branch) for branch in branches])

    def _scan(self, eqn: core.JaxprEqn, args: list[Any], place: Place, turns: Turns) -> _Outcome:
        constants, carries = scan_layout(eqn)
        length, reverse = eqn.params["length"], eqn.params["reverse"]

        def body(state: tuple[Any, list[Any]], slices: list[Any]) -> Any:
            turn, carry = state
            inputs = [*args[:constants], *carry, *slices]
            results, seen = self.run(eqn.params["jaxpr"], inputs, (*place, 0), turns | {len(place): turn})
            return (turn + 1, results[:carries]), (results[carries:], seen)

        start, xs = (np.int32(0), args[constants : constants + carries]), args[constants + carries :]
        (_, carry), (ys, stacked) = jax.lax.scan(body, start, xs, length, reverse, eqn.params["unroll"])
        if stacked and length > _MAX_SEPARATE_TURNS:
            blank = jax.tree.map(lambda x: jnp.zeros_like(x[0]), stacked)
            seen, _ = jax.lax.scan(lambda a, b: (self._combined(a, b), None), blank, stacked, reverse=reverse)
            return [*carry, *ys], seen
        seen = {}
        for moment, kept in stacked.items():
            leaves, structure = jax.tree.flatten(kept)
            for index, parts in enumerate(zip(*map(jnp.unstack, leaves), strict=True)):
                turn = (len(place), length - 1 - index if reverse else index)
                seen[Moment(moment.place, (turn, *moment.turns))] = jax.tree.unflatten(structure, parts)
        return [*carry, *ys], seen

    def _while(self, eqn: core.JaxprEqn, args: list[Any], place: Place, turns: Turns) -> _Outcome:
        first, second = eqn.params["cond_nconsts"], eqn.params["cond_nconsts"] + eqn.params["body_nconsts"]

        def part(number: int, turn: Any, carry: list[Any]) -> _Outcome:
            inputs = [*(args[first:second] if number else args[:first]), *carry]
            return self.run(bodies(eqn)[number], inputs, (*place, number), turns | {len(place): turn})

        def goes_on(state: tuple[Any, list[Any], _Seen]) -> Any:
            return jnp.any(part(0, *state[:2])[0][0])

        def body(state: tuple[Any, list[Any], _Seen]) -> tuple[Any, list[Any], _Seen]:
            turn, carry, earlier = state
            results, seen = part(1, turn, carry)
            if bodies(eqn)[0].out_avals[0].ndim:
                # Under vmap there is a predicate for each row, and a row that is done keeps its carry.
                (active,), _ = part(0, turn, carry)
                results = [
                    jax.lax.select(jax.lax.broadcast_in_dim(active, new.shape, range(active.ndim)), new, old)
                    for new, old in zip(results, carry, strict=True)
                ]
            return turn + 1, results, self._combined(earlier, seen)

        blank = _blank(lambda: part(1, np.int32(0), args[second:])) if self.collects else {}
        return jax.lax.while_loop(goes_on, body, (np.int32(0), args[second:], blank))[1:]

    def _combined(self, earlier: _Seen, later: _Seen) -> _Seen:
        return {moment: self.combine(earlier[moment], kept) for moment, kept in later.items()}


# How an equation with `bodies` is entered, if not as a plain call.
_RULES = {
    "jit": Interpreter._jit,
    "remat2": Interpreter._remat2,
    "shard_map": Interpreter._shard_map,
    "cond": Interpreter._cond,
    "scan": Interpreter._scan,
    "while": Interpreter._while,
}
