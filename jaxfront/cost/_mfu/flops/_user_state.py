"""Keeps a trace from destroying the state of the user's function.

Tracing `self.params = step(self.params)` leaves a tracer where the only copy of the weights was, and an NNX
transform that fails under a trace leaves its module emptied. JAX notices a leaked tracer only after the old
value is gone. So the containers that the function can reach are copied first, shallowly, and put back.
"""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator

import jax

from jaxfront._core._errors import InputError

_Container = dict | list | types.CellType

_DEPTH = 4  # Reaches the items of `self.history["loss"]` from a method.
_MOST_OBJECTS_AT_A_DEPTH = 10_000


class StoresResultsError(InputError):
    def __init__(self) -> None:
        super().__init__(
            "step_fn stores its results outside itself, so it cannot be traced to count its FLOPs; put the "
            "Monitor round the pure function that it calls, or give flops=."
        )


@contextlib.contextmanager
def refusing_stored_tracers(fn: Callable[..., object], leaves: Iterable[object]) -> Iterator[None]:
    """If the block leaves a tracer in reach of `fn` or its arguments, puts back what was there and raises."""
    containers, _ = _reachable([fn, *leaves])
    saved = [(container, _contents(container)) for container in containers]
    try:
        yield
    finally:
        changed = [(container, old, new) for container, old in saved if (new := _new_values(container, old))]
        if any(_holds_tracer(value) for _, _, new in changed for value in new):
            for container, old, _ in changed:
                _restore(container, old)
            raise StoresResultsError


@contextlib.contextmanager
def restoring_nnx_objects(fn: Callable[..., object]) -> Iterator[None]:
    """If the block fails, refills the NNX objects that `fn` holds."""
    nodes = (node for root in nnx_objects(fn) for _, node in sys.modules["flax.nnx"].iter_graph(root))
    saved = [(vars(node), _contents(vars(node))) for node in nodes if _has_attributes(node)]
    try:
        yield
    except BaseException as error:
        for container, old in saved:
            _restore(container, old)
        if saved:
            error.add_note("If fn passes an NNX object to an NNX transform, make that object an argument.")
        raise


def nnx_objects(fn: Callable[..., object]) -> list[object]:
    """Those that `fn` may use although they are not its arguments."""
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return []
    _, objects = _reachable([fn])
    return [one for one in objects if isinstance(one, nnx.Pytree)]


def _reachable(roots: list[object]) -> tuple[list[_Container], list[object]]:
    """The containers within a few references of `roots`, and all objects on the way."""
    containers: dict[int, _Container] = {}
    objects = list(roots)
    for _ in range(_DEPTH):
        found: list[object] = []
        for root in roots[:_MOST_OBJECTS_AT_A_DEPTH]:
            if isinstance(root, types.MethodType):
                found.append(root.__self__)
                root = root.__func__
            if isinstance(root, types.FunctionType):  # Of its globals, only those it names are followed.
                containers[id(root.__globals__)] = root.__globals__
                found += map(root.__globals__.get, _names(root.__code__))
            elif isinstance(root, functools.partial):
                found += [root.func, *root.args, *root.keywords.values()]
            elif isinstance(root, tuple):
                found += root
            for container in _containers_of(root):
                if id(container) not in containers:
                    containers[id(container)] = container
                    found += _contents(container).values()
        roots = found
        objects += found
    return list(containers.values()), objects


def _containers_of(value: object) -> Iterable[_Container]:
    if isinstance(value, types.FunctionType):
        return value.__closure__ or ()
    if type(value) is dict or type(value) is list:
        return [value]
    if isinstance(value, type | types.ModuleType | jax.Array | functools.partial | tuple):
        return []
    return [vars(value)] if _has_attributes(value) else []


def _has_attributes(value: object) -> bool:
    return type(getattr(value, "__dict__", None)) is dict


def _names(code: types.CodeType) -> list[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return [*code.co_names, *(name for each in inner for name in _names(each))]


def _contents(container: _Container) -> dict[object, object]:
    """A shallow copy, by key or index."""
    if not isinstance(container, types.CellType):
        return dict(container if isinstance(container, dict) else enumerate(container))
    try:
        return {0: container.cell_contents}
    except ValueError:  # Not assigned yet.
        return {}


def _restore(container: _Container, contents: dict[object, object]) -> None:
    if isinstance(container, list):
        container[:] = contents.values()
    elif isinstance(container, dict):
        container.update(contents)
        for key in container.keys() - contents.keys():
            del container[key]
    elif contents:
        container.cell_contents = contents[0]
    else:
        del container.cell_contents


def _new_values(container: _Container, old: dict[object, object]) -> list[object]:
    return [value for key, value in _contents(container).items() if key not in old or old[key] is not value]


def _holds_tracer(value: object) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
