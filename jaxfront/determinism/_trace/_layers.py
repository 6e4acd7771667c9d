"""Marks the output of each flax layer in a trace, with an identity that carries the layer's name."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxfront.determinism._hash._leaves import leaf_name

# `vmapped` lists the axes that vmaps have added to the layer's output, outermost first.
MARK = core.Primitive("jaxfront_layer")
MARK.def_impl(lambda x, **_: x)
MARK.def_abstract_eval(lambda x, **_: x)
mlir.register_lowering(MARK, lambda _, x, **__: [x])
ad.primitive_jvps[MARK] = lambda xs, tangents, **params: (MARK.bind(*xs, **params), tangents[0])
ad.primitive_transposes[MARK] = lambda cotangent, _, **__: [cotangent]


def _mark_under_vmap(xs: Any, axes: Any, *, name: str, vmapped: tuple[int, ...]) -> tuple[Any, int]:
    (axis,) = axes
    return MARK.bind(*xs, name=name, vmapped=(axis, *(a + (a >= axis) for a in vmapped))), axis


batching.primitive_batchers[MARK] = _mark_under_vmap

# An NNX module does not know its name, and transforms copy it. A static attribute survives the copying.
_PATH = "_jaxfront_path"
# NNX has no interceptors, so its classes are patched, by one thread at a time.
_PATCHING = threading.RLock()


class _Calls(threading.local):
    """The path and name of each layer that this thread is in, outermost first; None if it is not tapped."""

    stack: list[tuple[str, str]] | None = None


_calls = _Calls()


def is_nnx_object(node: object) -> bool:
    """Whether `node` is an NNX module, variable, optimizer or the like. Does not import flax."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, nnx.Pytree | nnx.Variable)


@contextlib.contextmanager
def marking_layers(models: Iterable[Any]) -> Iterator[None]:
    """Marks the layers that this thread calls. NNX layers are named by their paths in `models`."""
    with contextlib.ExitStack() as stack:
        if _calls.stack is None:
            _calls.stack = []
            stack.callback(setattr, _calls, "stack", None)
            if linen := sys.modules.get("flax.linen"):
                stack.enter_context(linen.intercept_methods(_intercept_linen))
            if nnx := sys.modules.get("flax.nnx"):
                stack.enter_context(_patched_classes(nnx.Module))
        for model in models:
            stack.enter_context(_named(model, ""))
        yield


def _is_tapped(method: str) -> bool:
    return method == "__call__" or not method.startswith("_")


def _call_layer(call: Callable[[], Any], module: object, path: str, method: str) -> Any:
    stack = _calls.stack
    assert stack is not None
    name = (path or type(module).__name__) + ("" if method == "__call__" else f".{method}")
    if stack and stack[-1][1] == name:  # `super()` enters one layer twice.
        return call()
    stack.append((path, name))
    try:
        return _marked(call(), name, ())
    finally:
        stack.pop()


def _marked(output: Any, name: str, prefix: tuple[Any, ...]) -> Any:
    if type(output) is dict:  # JAX would sort its keys, and the model may rely on their order.
        return {key: _marked(value, name, (*prefix, key)) for key, value in output.items()}

    def mark(path: tuple[Any, ...], leaf: Any) -> Any:
        path = (*prefix, *path)
        if type(leaf) is dict:
            return _marked(leaf, name, path)
        if isinstance(leaf, jax.Array) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc"):
            marked = MARK.bind(leaf, name=f"{name}:{leaf_name(path)}" if path else name, vmapped=())
            # A NumPy array stays one, since the model may read its values.
            return marked if isinstance(leaf, jax.Array) else leaf
        return leaf

    return jax.tree.map_with_path(mark, output, is_leaf=lambda x: type(x) is dict or is_nnx_object(x))


def _intercept_linen(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    call, module = functools.partial(method, *args, **kwargs), context.module
    if module.scope is None or context.method_name == "setup" or not _is_tapped(context.method_name):
        return call()
    return _call_layer(call, module, "/".join(module.path), context.method_name)


@contextlib.contextmanager
def _patched_classes(base: type) -> Iterator[None]:
    with _PATCHING, contextlib.ExitStack() as stack:
        for cls in _subclasses(base):
            is_container = cls.__module__.startswith("flax.") and "__call__" not in vars(cls)
            for name, method in [] if is_container else list(vars(cls).items()):
                takes_self = hasattr(method, "__get__") and not isinstance(method, staticmethod | type)
                if callable(method) and takes_self and _is_tapped(name):
                    setattr(cls, name, _intercept_nnx(method, name))
                    stack.callback(setattr, cls, name, method)
        yield


def _subclasses(base: Any) -> set[type]:
    return {cls for child in base.__subclasses__() for cls in (child, *_subclasses(child))}


def _intercept_nnx(method: Any, name: str) -> Callable[..., Any]:
    @functools.wraps(method)
    def intercepted(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(method.__get__(module, type(module)), *args, **kwargs)
        if _calls.stack is None:
            return call()
        stranger = f"{_calls.stack[-1][0]}/{type(module).__name__}".lstrip("/") if _calls.stack else ""
        with _named(module, stranger):
            return _call_layer(call, module, vars(module)[_PATH], name)

    return intercepted


@contextlib.contextmanager
def _named(model: Any, root: str) -> Iterator[None]:
    """Gives each module in `model` its path under `root` for a while, unless it has one."""
    from flax import nnx

    nameless = []
    if isinstance(model, nnx.Module) and _PATH not in vars(model):
        nameless = [(path, m) for path, m in nnx.iter_modules(model) if _PATH not in vars(m)]
    for path, module in nameless:
        vars(module)[_PATH] = "/".join(map(str, (root, *path) if root else path))
    try:
        yield
    finally:
        for _, module in nameless:
            vars(module).pop(_PATH, None)
