"""The built-in data: which function of Python's standard library uses which identifier.

Left out are tests, installed packages and the `_OPTIONAL_MODULES`. Python 3.11.7 gives 110,703 pairs of
12,141 users and 16,290 items, and 3.13.0 gives 113,526 of 12,290 and 17,163.
"""

import ast
import platform
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._jobs.train.input._interactions import Interactions

# Distributions package these separately, so with them the data would depend on what is installed.
_OPTIONAL_MODULES = frozenset(
    {"distutils", "ensurepip", "idlelib", "lib2to3", "tkinter", "turtle", "turtledemo", "venv"}
)
_TEST_FOLDERS = frozenset({"test", "tests"})
_Function = ast.FunctionDef | ast.AsyncFunctionDef


def stdlib_interactions() -> Interactions:
    """Reads (function, identifier) pairs from the sources of the running Python's library.

    A user is a function or method, such as `socket.socket.accept`, with whatever is nested in it. An item
    is a name or an attribute that it mentions. Each pair occurs once. The sources are parsed, never run.
    """
    import pyarrow as pa

    root = Path(sysconfig.get_path("stdlib"))
    users: dict[str, int] = {}
    items: dict[str, int] = {}
    pairs: dict[tuple[int, int], None] = {}
    notes = []
    for module, path in _modules(root):
        try:
            tree = _parse(path)
        except (OSError, SyntaxError, ValueError) as error:
            notes.append(f"Left out {path}, which cannot be parsed: {error}.")
            continue
        for name, function in _functions(tree, module):
            for identifier in _identifiers(function):
                pairs[users.setdefault(name, len(users)), items.setdefault(identifier, len(items))] = None
    if not pairs:
        raise InputError(
            f"This Python has no .py sources in {root}, and the built-in data is made from them; "
            "pass your own file as --data, or use a Python that ships its sources."
        )
    user_codes, item_codes = np.array(list(pairs), np.int32).T.copy()
    return Interactions(
        users=user_codes,
        items=item_codes,
        user_names=pa.array(list(users), pa.large_string()),
        item_names=pa.array(list(items), pa.large_string()),
        source=f"Python {platform.python_version()} standard library (function, identifier)",
        notes=tuple(notes),
    )


def _modules(root: Path) -> Iterator[tuple[str, Path]]:
    """Yields each module's dotted name and source, in an order that no file system changes."""
    # This list has no `test`, `site-packages` or build configuration.
    for name in sorted(sys.stdlib_module_names - _OPTIONAL_MODULES):
        for path in [*root.glob(f"{name}.py"), *sorted((root / name).rglob("*.py"))]:
            parts = path.relative_to(root).with_suffix("").parts
            if _TEST_FOLDERS.isdisjoint(parts):
                yield ".".join(parts).removesuffix(".__init__"), path


def _parse(path: Path) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(path.read_bytes(), path.name)


def _functions(node: ast.AST, scope: str) -> Iterator[tuple[str, _Function]]:
    """Yields the outermost functions under `node`, those in classes and conditional blocks too."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, _Function):
            yield f"{scope}.{child.name}", child
        elif isinstance(child, ast.ClassDef):
            yield from _functions(child, f"{scope}.{child.name}")
        elif not isinstance(child, ast.expr):
            yield from _functions(child, scope)


def _identifiers(function: _Function) -> list[str]:
    found = set()
    for node in ast.walk(function):
        if isinstance(node, ast.Name):
            found.add(node.id)
        elif isinstance(node, ast.Attribute):
            found.add(node.attr)
    return sorted(found)
