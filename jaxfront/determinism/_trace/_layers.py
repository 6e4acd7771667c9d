"""Marks the output of each flax layer in a trace, with an identity that carries the layer's name.

Linen has interceptors for that. NNX has none, so the methods of its classes are wrapped while a tap traces,
and then restored.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxfront._core._types import PyTree
from jaxfront.determinism._hash._leaves import KeyPath, leaf_name
from jaxfront.determinism._trace._nnx_state import is_nnx_object
from jaxfront.determinism._types import Function

if TYPE_CHECKING:
    from flax.linen.module import InterceptorContext

# `vmapped` lists the axes that vmaps have added to the layer's output, outermost first.
MARK = core.Primitive("jaxfront_layer")
MARK.def_impl(lambda x, **_: x)
MARK.def_abstract_eval(lambda x, **_: x)
mlir.register_lowering(MARK, lambda _, x, **__: [x])
ad.primitive_jvps[MARK] = lambda xs, tangents, **params: (MARK.bind(*xs, **params), tangents[0])
ad.primitive_transposes[MARK] = lambda cotangent, _, **__: [cotangent]


def _mark_under_vmap(
    xs: Sequence[jax.Array], axes: Sequence[int], *, name: str, vmapped: tuple[int, ...]
) -> tuple[jax.Array, int]:
    (axis,) = axes
    return MARK.bind(*xs, name=name, vmapped=(axis, *(a + (a >= axis) for a in vmapped))), axis


batching.primitive_batchers[MARK] = _mark_under_vmap

# An NNX module does not know its path, and transforms copy it. A static attribute survives the copying.
_PATH_ATTRIBUTE = "_jaxfront_path"
# One thread at a time wraps NNX's classes.
_PATCHING = threading.RLock()


class _Layer(NamedTuple):
    path: str
    name: str


class _ThreadState(threading.local):
    # The layers that this thread is in, outermost first; None unless it is tracing for a tap.
    layers: list[_Layer] | None = None


_thread = _ThreadState()


@contextlib.contextmanager
def marking_layers(models: Iterable[object]) -> Iterator[None]:
    """Marks the layers that this thread calls. NNX layers are named by their paths in `models`."""
    with contextlib.ExitStack() as stack:
        if _thread.layers is None:
            _thread.layers = []
            stack.callback(setattr, _thread, "layers", None)
            if linen := sys.modules.get("flax.linen"):
                stack.enter_context(linen.intercept_methods(_intercept_linen))
            if nnx := sys.modules.get("flax.nnx"):
                stack.enter_context(_wrapping_methods(nnx.Module))
        for model in models:
            stack.enter_context(_naming_modules(model, ""))
        yield


def _is_tapped(method: str) -> bool:
    return method == "__call__" or not method.startswith("_")


def _call_layer(call: Callable[[], PyTree], module: object, path: str, method: str) -> PyTree:
    layers = _thread.layers
    assert layers is not None
    name = (path or type(module).__name__) + ("" if method == "__call__" else f".{method}")
    if layers and layers[-1].name == name:  # `super()` enters one layer twice.
        return call()
    layers.append(_Layer(path, name))
    try:
        return _marked(call(), name, ())
    finally:
        layers.pop()


def _marked(output: PyTree, name: str, prefix: KeyPath) -> PyTree:
    if type(output) is dict:  # JAX would sort its keys, and the model may rely on their order.
        return {key: _marked(value, name, (*prefix, key)) for key, value in output.items()}

    def mark(path: KeyPath, leaf: object) -> PyTree:
        path = (*prefix, *path)
        if type(leaf) is dict:
            return _marked(leaf, name, path)
        if isinstance(leaf, jax.Array) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc"):
            marked = MARK.bind(leaf, name=f"{name}:{leaf_name(path)}" if path else name, vmapped=())
            # A NumPy array stays one, since the model may read its values.
            return marked if isinstance(leaf, jax.Array) else leaf
        return leaf

    return jax.tree.map_with_path(mark, output, is_leaf=lambda x: type(x) is dict or is_nnx_object(x))


def _intercept_linen(
    method: Function, args: Sequence[PyTree], kwargs: dict[str, PyTree], context: "InterceptorContext"
) -> PyTree:
    call = functools.partial(method, *args, **kwargs)
    module = context.module
    if module.scope is None or context.method_name == "setup" or not _is_tapped(context.method_name):
        return call()
    return _call_layer(call, module, "/".join(module.path), context.method_name)


@contextlib.contextmanager
def _wrapping_methods(base: type) -> Iterator[None]:
    with _PATCHING, contextlib.ExitStack() as stack:
        for cls in _subclasses(base):
            if cls.__module__.startswith("flax.") and "__call__" not in vars(cls):
                continue  # A container, such as `nnx.List`, whose methods compute nothing.
            for name, method in list(vars(cls).items()):
                takes_self = hasattr(method, "__get__") and not isinstance(method, staticmethod | type)
                if callable(method) and takes_self and _is_tapped(name):
                    setattr(cls, name, _intercept_nnx(method, name))
                    stack.callback(setattr, cls, name, method)
        yield


def _subclasses(base: type) -> set[type]:
    children: list[type] = base.__subclasses__()
    return {cls for child in children for cls in (child, *_subclasses(child))}


def _intercept_nnx(method: Function, name: str) -> Function:
    @functools.wraps(method)
    def intercepted(module: object, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        call = functools.partial(method.__get__(module, type(module)), *args, **kwargs)
        layers = _thread.layers
        if layers is None:
            return call()
        # A module that is in none of the tap's models is named after its caller and its class.
        fallback = f"{layers[-1].path}/{type(module).__name__}".lstrip("/") if layers else ""
        with _naming_modules(module, fallback):
            return _call_layer(call, module, vars(module)[_PATH_ATTRIBUTE], name)

    return intercepted


@contextlib.contextmanager
def _naming_modules(model: object, root: str) -> Iterator[None]:
    """Gives each module in `model` its path under `root` for a while, unless it has one."""
    from flax import nnx

    nameless = []
    if isinstance(model, nnx.Module) and _PATH_ATTRIBUTE not in vars(model):
        nameless = [(path, m) for path, m in nnx.iter_modules(model) if _PATH_ATTRIBUTE not in vars(m)]
    for path, module in nameless:
        vars(module)[_PATH_ATTRIBUTE] = "/".join(map(str, (root, *path) if root else path))
    try:
        yield
    finally:
        for _, module in nameless:
            vars(module).pop(_PATH_ATTRIBUTE, None)
