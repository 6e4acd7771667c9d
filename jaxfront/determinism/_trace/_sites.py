"""The operations of a traced function: where each comes from in the source, and which feed it."""

import collections
import dataclasses
import importlib.util
import itertools
import os
import sysconfig
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

from jax.extend import core

from jaxfront.determinism._checks._verdict import Operation
from jaxfront.determinism._trace._interpreter import Jaxpr, Moment, Place, bodies, opened, scan_layout

_CONTROL_FLOW = ("scan", "while", "cond")
_FRAMEWORKS = ("jax", "flax", "optax", "jaxfront.determinism")


class _Frame(NamedTuple):
    file: str
    line: int
    function: str


@dataclasses.dataclass(eq=False)
class Site:
    """An equation that computes something, or a loop or branch as a whole.

    Attributes:
        frames: the call stack without JAX's own frames, innermost first.
        scope: the named scopes around it, which are linen's layers among others.
        sources: the sites whose results it reads or that decide whether it runs, and arguments by index.
    """

    place: Place
    eqn: core.JaxprEqn
    frames: tuple[_Frame, ...]
    scope: str
    sources: set["Site | int"] = dataclasses.field(default_factory=set, repr=False)

    @property
    def primitive(self) -> str:
        return self.eqn.primitive.name

    @property
    def is_control_flow(self) -> bool:
        return self.primitive in _CONTROL_FLOW

    def operation(self, moment: Moment, *, fused: bool, confirmed: bool) -> Operation:
        """What a verdict says of this site's execution at `moment`."""
        file, line, function = self._user_frame() or (None, None, None)
        return Operation(
            primitive=self.primitive,
            file=file,
            line=line,
            function=function,
            scope=self.scope,
            turns=tuple(turn for _, turn in moment.turns),
            fused=fused,
            confirmed=confirmed,
        )

    def _user_frame(self) -> _Frame | None:
        """The innermost frame of the user's own code, or else of the library that is nearest to that."""
        frames = (frame for frame in self.frames if _remoteness(frame.file) < 3)
        return min(frames, key=lambda frame: _remoteness(frame.file), default=None)


_Sources = set[Site | int]


class Graph:
    """All `sites` of a jaxpr, and the sources of each of its `outputs`."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.sites: list[Site] = []
        arguments: list[_Sources] = [{index} for index in range(len(opened(jaxpr).invars))]
        self.outputs = self._add(jaxpr, arguments, (), None)

    def downstream(self, arguments: Iterable[int]) -> set[Site]:
        """The sites that depend on any of `arguments`."""
        readers = collections.defaultdict(list)
        for site in self.sites:
            for source in site.sources:
                readers[source].append(site)
        return {node for node in _reach(arguments, readers.__getitem__) if isinstance(node, Site)}

    def upstream(self, outputs: Iterable[int], through: Callable[[Site], bool] = bool) -> set[Site]:
        """The sites from which a chain of sites, all accepted by `through`, leads to one of `outputs`."""

        def accepted(sources: Iterable[Site | int]) -> list[Site]:
            return [source for source in sources if isinstance(source, Site) and through(source)]

        last = accepted(source for output in outputs for source in self.outputs[output])
        return _reach(last, lambda site: accepted(site.sources))

    def _add(self, jaxpr: Jaxpr, inputs: Sequence[_Sources], prefix: Place, outer: Site | None) -> list[Any]:
        program = opened(jaxpr)
        origins = dict(zip(program.invars, inputs, strict=True))

        def read(atoms: Sequence[Any]) -> list[_Sources]:
            return [set() if isinstance(a, core.Literal) else origins.get(a, set()) for a in atoms]

        for index, eqn in enumerate(program.eqns):
            frames, scope = _own_frames(eqn), str(eqn.source_info.name_stack)
            if outer is not None:
                frames, scope = frames + outer.frames, f"{outer.scope}/{scope}".strip("/")
            site = Site((*prefix, index), eqn, frames, scope)
            operands = read(eqn.invars)
            if bodies(eqn) and not site.is_control_flow:
                results = self._add(bodies(eqn)[0], operands, (*site.place, 0), site)
            else:
                fed_by = self._add_control_flow(site, operands) if site.is_control_flow else operands
                site.sources.update(*fed_by)
                self.sites.append(site)
                results = [{site}] * len(eqn.outvars)
            origins.update(zip(eqn.outvars, results, strict=True))
        return read(program.outvars)

    def _add_control_flow(self, site: Site, operands: list[_Sources]) -> list[_Sources]:
        """Adds what is inside `site`, and returns what its results come from."""
        eqn, first = site.eqn, len(self.sites)

        def add(number: int, inputs: Sequence[_Sources]) -> list[_Sources]:
            return self._add(bodies(eqn)[number], inputs, (*site.place, number), site)

        if site.primitive == "cond":
            return [operands[0], *(r for n in range(len(bodies(eqn))) for r in add(n, operands[1:]))]
        if site.primitive == "scan":
            start, count = scan_layout(eqn)
        else:
            start, count = eqn.params["cond_nconsts"] + eqn.params["body_nconsts"], len(eqn.outvars)
        # A label stands for a carry's previous turn until the body's results are known.
        labels: list[Any] = [object() for _ in range(count)]
        carries = [operands[start + i] | {label} for i, label in enumerate(labels)]
        if site.primitive == "scan":
            decision, results = [], add(0, [*operands[:start], *carries, *operands[start + count :]])
        else:
            split = eqn.params["cond_nconsts"]
            decision = add(0, [*operands[:split], *carries])
            results = add(1, [*operands[split:start], *carries])
        following: dict[Any, _Sources] = dict(zip(labels, results, strict=False))

        def resolved(sources: _Sources) -> _Sources:
            return _reach(sources, lambda source: following.get(source, ())) - set(labels)

        for inner in self.sites[first:]:
            inner.sources = resolved(inner.sources)
        return [resolved(sources) for sources in (*decision, *results)]


def _reach(start: Iterable[Any], step: Callable[[Any], Iterable[Any]]) -> set[Any]:
    found = set(start)
    waiting = list(found)
    while waiting:
        new = set(step(waiting.pop())) - found
        found |= new
        waiting += new
    return found


def _own_frames(eqn: core.JaxprEqn) -> tuple[_Frame, ...]:
    """Only those inside the traced function: JAX caches traces, so outer ones may be of an earlier call."""
    frames: list[Any] = eqn.source_info.traceback.frames if eqn.source_info.traceback else []

    def is_inside(frame: Any) -> bool:
        return not (_is_in("jax", frame.file_name) and "trace_to_jaxpr" in frame.function_name)

    inside = (f for f in itertools.takewhile(is_inside, frames) if not _is_in("jax", f.file_name))
    return tuple(_Frame(f.file_name, f.line_num, f.function_name) for f in inside)


@cache
def _is_in(package: str, file: str) -> bool:
    spec = importlib.util.find_spec(package)
    folders = (spec and spec.submodule_search_locations) or []
    return any(file.startswith(folder + os.sep) for folder in folders)


@cache
def _remoteness(file: str) -> int:
    """0 for the user's code, 1 for an installed package, 2 for a framework, 3 for Python and the checks."""
    if any(_is_in(package, file) for package in _FRAMEWORKS):
        return 3 if _is_in_the_checks(file) else 2
    if {"site-packages", "dist-packages"} & set(file.split(os.sep)):
        return 1
    return 3 if file.startswith((sysconfig.get_path("stdlib"), "<frozen")) else 0


def _is_in_the_checks(file: str) -> bool:
    return _is_in("jaxfront.determinism", file) and not _is_in("jaxfront.determinism.invariant", file)
