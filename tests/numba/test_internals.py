"""Only `_numba/_internals.py` may use what a new release of Numba is free to change."""

import ast
from pathlib import Path

import pytest

import jaxfront

PACKAGE = Path(jaxfront.__file__).parent
INTERNALS = PACKAGE / "_numba/_internals.py"
PUBLIC = {"njit", "config", "types", "extending", "typeof", "from_dtype", "carray", "__version__"}
PRIVATE_WORDS = {"_nrt", "_rebuild", "_reduce", "make_array", "magic_tuple", "targetoptions", "overloads"}


def private_uses(source):
    """What `source` takes from `numba` beyond `PUBLIC`, and the `PRIVATE_WORDS` in its code."""
    names, words = set(), set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names.update(f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            words.add(node.attr)
            if isinstance(node.value, ast.Name):
                names.add(f"{node.value.id}.{node.attr}")
        elif isinstance(node, ast.keyword):
            words.add(node.arg)
        elif isinstance(node, ast.Constant):
            words.add(node.value)
    ours = {name for name in names if name.startswith("numba.")}
    return {name for name in ours if name.split(".")[1] not in PUBLIC} | (words & PRIVATE_WORDS)


@pytest.mark.parametrize(
    "source",
    [
        "from numba.core import cgutils",
        "from numba import core",
        "import numba.cpython.unsafe.numbers",
        "numba.core.registry.cpu_target",
        "numba.njit(_nrt=False)",
        "context.make_array(kind)",
    ],
)
def test_a_private_use_is_recognised(source):
    assert private_uses(source)


def test_one_module_uses_numbas_private_interfaces():
    sources = {path: path.read_text() for path in PACKAGE.rglob("*.py")}
    found = {path: private_uses(source) for path, source in sources.items() if "numba" in source}
    assert found.pop(INTERNALS)
    assert {path: uses for path, uses in found.items() if uses} == {}
