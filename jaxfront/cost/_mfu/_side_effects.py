"""Keeps a trace from destroying the state of a function that stores its results.

Tracing `self.params = step(self.params)` leaves a tracer where the user's only copy of the weights was.
"""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax

from jaxfront._core._errors import InputError

_DEPTH = 4  # Reaches the items of `self.history["loss"]` from a method.
_MOST_PLACES = 10_000


class StoresResults(InputError):
    def __init__(self) -> None:
        super().__init__(
            "step_fn stores its results outside itself, so it cannot be traced to count its FLOPs; put the "
            "Monitor round the pure function that it calls, or give flops=."
        )


def holds_nnx_object(fn: Callable[..., Any]) -> bool:
    """Whether `fn` may use one that is not an argument. Under a trace, NNX's transforms leave it emptied."""
    return bool(_nnx_objects(fn))


@contextlib.contextmanager
def keeping_nnx_objects(fn: Callable[..., Any]) -> Iterator[None]:
    """If the block fails, refills the NNX objects that `fn` holds."""
    nodes = (node for root in _nnx_objects(fn) for _, node in sys.modules["flax.nnx"].iter_graph(root))
    saved = [(vars(node), dict(vars(node))) for node in nodes if _has_attributes(node)]
    try:
        yield
    except BaseException as error:
        for place, old in saved:
            _write(place, old)
        if saved:
            error.add_note("If fn passes an NNX object to an NNX transform, make that object an argument.")
        raise


def _nnx_objects(fn: Callable[..., Any]) -> list[Any]:
    nnx = sys.modules.get("flax.nnx")
    return [value for value in _near([fn])[1] if isinstance(value, nnx.Pytree)] if nnx else []


def _has_attributes(value: Any) -> bool:
    return type(getattr(value, "__dict__", None)) is dict


@contextlib.contextmanager
def refusing_stored_tracers(fn: Callable[..., Any], leaves: Iterable[Any]) -> Iterator[None]:
    """If the block leaves a tracer near `fn` or its arguments, puts back what was there and raises."""
    saved = [(place, _read(place)) for place in _near([fn, *leaves])[0]]
    try:
        yield
    finally:
        changes = [(place, old, new) for place, old in saved if (new := _changed(old, _read(place)))]
        if any(_holds_tracer(value) for _, _, new in changes for value in new):
            for place, old, _ in changes:
                _write(place, old)
            raise StoresResults


def _near(roots: list[Any]) -> tuple[list[Any], list[Any]]:
    """The closure cells, dictionaries and lists within a few references of `roots`, and all values met."""
    places: dict[int, Any] = {}
    values = list(roots)
    for _ in range(_DEPTH):
        found: list[Any] = []
        for root in roots[:_MOST_PLACES]:
            if isinstance(root, types.MethodType):
                found.append(root.__self__)
                root = root.__func__
            if isinstance(root, types.FunctionType):
                places[id(root.__globals__)] = root.__globals__
                found += [root.__globals__.get(name) for name in _names(root.__code__)]
                near = list(root.__closure__ or ())
            elif isinstance(root, functools.partial):
                found += [root.func, *root.args, *root.keywords.values()]
                near = []
            elif isinstance(root, tuple):
                found += root
                near = []
            elif type(root) in (dict, list):
                near = [root]
            elif isinstance(root, type | types.ModuleType | jax.Array):
                near = []
            else:
                near = [vars(root)] if _has_attributes(root) else []
            for place in near:
                if id(place) not in places:
                    places[id(place)] = place
                    found += _read(place).values()
        roots = found
        values += found
    return list(places.values()), values


def _names(code: types.CodeType) -> list[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return [*code.co_names, *(name for each in inner for name in _names(each))]


def _read(place: Any) -> dict[Any, Any]:
    if not isinstance(place, types.CellType):
        return dict(place if isinstance(place, dict) else enumerate(place))
    try:
        return {0: place.cell_contents}
    except ValueError:  # Not assigned yet.
        return {}


def _write(place: Any, contents: dict[Any, Any]) -> None:
    if isinstance(place, list):
        place[:] = contents.values()
    elif isinstance(place, dict):
        place.update(contents)
        for key in place.keys() - contents.keys():
            del place[key]
    elif contents:
        place.cell_contents = contents[0]
    else:
        del place.cell_contents


def _changed(old: dict[Any, Any], new: dict[Any, Any]) -> list[Any]:
    return [value for key, value in new.items() if key not in old or old[key] is not value]


def _holds_tracer(value: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
