"""The dataflow graph of a traced function: its operations, and which feed which."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias, TypeVar

from jax.extend import core

from jaxfront.determinism._trace._jaxpr import Address, Atom, Jaxpr, bodies, opened, scan_layout
from jaxfront.determinism._trace._source_lines import Frame, frames_of

_T = TypeVar("_T")


@dataclasses.dataclass(eq=False)
class Node:
    """An equation that computes something, or a loop or branch as a whole. Plain calls are inlined.

    Attributes:
        frames: the call stack without JAX's own frames, innermost first.
        scope: the named scopes around it, which are linen's layers among others.
        sources: the nodes whose results it reads or that decide whether it runs, and arguments by index.
    """

    address: Address
    eqn: core.JaxprEqn
    frames: tuple[Frame, ...]
    scope: str
    sources: "_Sources" = dataclasses.field(default_factory=set, repr=False)

    @property
    def primitive(self) -> str:
        return self.eqn.primitive.name

    @property
    def is_control_flow(self) -> bool:
        return self.primitive in ("scan", "while", "cond")


class _PreviousCarry:
    """Stands for a loop's carry from the iteration before, until the sources of that are known."""


_Source: TypeAlias = Node | int | _PreviousCarry
_Sources: TypeAlias = set[_Source]


def nodes_among(sources: Iterable[_Source]) -> set[Node]:
    return {source for source in sources if isinstance(source, Node)}


class Graph:
    """All `nodes` of a jaxpr, and the sources of each of its `outputs`."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.nodes: list[Node] = []
        arguments: list[_Sources] = [{index} for index in range(len(opened(jaxpr).invars))]
        self.outputs = self._add(jaxpr, arguments, (), None)

    def downstream(self, arguments: Iterable[int]) -> set[Node]:
        """The nodes that depend on any of `arguments`."""
        readers: dict[_Source, list[_Source]] = collections.defaultdict(list)
        for node in self.nodes:
            for source in node.sources:
                readers[source].append(node)
        return nodes_among(_reachable(arguments, readers.__getitem__))

    def upstream(self, outputs: Iterable[int], through: Callable[[Node], bool] = bool) -> set[Node]:
        """The nodes from which a chain of nodes, all accepted by `through`, leads to one of `outputs`."""

        def accepted(sources: Iterable[_Source]) -> Iterable[Node]:
            return filter(through, nodes_among(sources))

        last = accepted(source for output in outputs for source in self.outputs[output])
        return _reachable(last, lambda node: accepted(node.sources))

    def _add(
        self, jaxpr: Jaxpr, inputs: list[_Sources], prefix: Address, outer: Node | None
    ) -> list[_Sources]:
        """Adds the nodes of `jaxpr`, which lies in `outer`, and returns the sources of its results."""
        program = opened(jaxpr)
        origins = dict(zip(program.invars, inputs, strict=True))

        def read(atoms: Sequence[Atom]) -> list[_Sources]:
            return [set() if isinstance(atom, core.Literal) else origins.get(atom, set()) for atom in atoms]

        for index, eqn in enumerate(program.eqns):
            node = Node((*prefix, index), eqn, frames_of(eqn), str(eqn.source_info.name_stack))
            if outer is not None:
                node.frames += outer.frames
                node.scope = f"{outer.scope}/{node.scope}".strip("/")
            operands = read(eqn.invars)
            if bodies(eqn) and not node.is_control_flow:
                results = self._add_body(node, 0, operands)
            else:
                node.sources.update(*self._add_inside(node, operands))
                self.nodes.append(node)
                results = [{node} for _ in eqn.outvars]
            origins.update(zip(eqn.outvars, results, strict=True))
        return read(program.outvars)

    def _add_body(self, node: Node, number: int, inputs: list[_Sources]) -> list[_Sources]:
        return self._add(bodies(node.eqn)[number], inputs, (*node.address, number), node)

    def _add_inside(self, node: Node, operands: list[_Sources]) -> list[_Sources]:
        """Adds the bodies of a loop or a branch. Returns what the node's results come from."""
        if node.primitive == "cond":
            index, *inputs = operands
            branches = [self._add_body(node, number, inputs) for number in range(len(bodies(node.eqn)))]
            return [index, *(result for branch in branches for result in branch)]
        return self._add_loop(node, operands) if node.is_control_flow else operands

    def _add_loop(self, node: Node, operands: list[_Sources]) -> list[_Sources]:
        params = node.eqn.params
        first_inner = len(self.nodes)
        if node.primitive == "scan":
            start, count = scan_layout(node.eqn)
        else:
            start = params["cond_nconsts"] + params["body_nconsts"]
            count = len(node.eqn.outvars)
        placeholders: list[_Source] = [_PreviousCarry() for _ in range(count)]
        carries = [operands[start + i] | {placeholder} for i, placeholder in enumerate(placeholders)]
        if node.primitive == "scan":
            predicate = []
            results = self._add_body(node, 0, [*operands[:start], *carries, *operands[start + count :]])
        else:
            predicate = self._add_body(node, 0, [*operands[: params["cond_nconsts"]], *carries])
            results = self._add_body(node, 1, [*operands[params["cond_nconsts"] : start], *carries])
        carried_from = dict(zip(placeholders, results[:count], strict=True))

        def resolved(sources: _Sources) -> _Sources:
            return _reachable(sources, lambda source: carried_from.get(source, ())) - carried_from.keys()

        for inner in self.nodes[first_inner:]:
            inner.sources = resolved(inner.sources)
        return [resolved(sources) for sources in (*predicate, *results)]


def _reachable(start: Iterable[_T], successors: Callable[[_T], Iterable[_T]]) -> set[_T]:
    found = set(start)
    waiting = list(found)
    while waiting:
        new = set(successors(waiting.pop())) - found
        found |= new
        waiting += new
    return found
