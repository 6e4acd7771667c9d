"""The package's shape: what is private, and what it says of itself."""

import ast
import configparser
import graphlib
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

from jaxfront import __version__

ROOT = Path(__file__).parents[1]
# Not in setup.cfg, since JAX requires it and chooses its version.
COME_WITH_JAX = {"ml_dtypes"}


@pytest.fixture(scope="module")
def modules():
    """Each module's syntax tree by its name, in which a package's ends with `__init__`."""
    return {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_bytes())
        for path in (ROOT / "jaxfront").rglob("*.py")
    }


def nodes_that_run(node):
    """As `ast.walk`, without what only a type checker reads."""
    yield node
    is_for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in node.orelse if is_for_types else ast.iter_child_nodes(node):
        yield from nodes_that_run(child)


def imported_names(module, tree):
    """Wherever the import stands, and whether it is relative or a call."""
    package = module.rpartition(".")[0]
    for node in nodes_that_run(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and node.args and isinstance(node.args[0], ast.Constant):
            called = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
            if called in ("import_module", "__import__"):
                yield importlib.util.resolve_name(node.args[0].value, package)


@pytest.fixture(scope="module")
def imports(modules):
    """What each module imports: our modules by their whole names, and other packages by their first."""

    def module_of(name):
        found = [candidate for candidate in (name, f"{name}.__init__") if candidate in modules]
        return found[0] if found else module_of(name.rpartition(".")[0]) if "." in name else name

    return {module: set(map(module_of, imported_names(module, tree))) for module, tree in modules.items()}


def test_every_kind_of_import_is_seen():
    source = (
        "import a.b\nfrom . import c\ndef f():\n from ..io._d import e\n importlib.import_module('.g', p)"
    )
    names = set(imported_names("jaxfront.cli._x", ast.parse(source)))
    assert names == {"a.b", "jaxfront.cli.c", "jaxfront.io._d.e", "jaxfront.cli.g"}


def test_no_module_imports_itself_by_way_of_others(imports):
    graphlib.TopologicalSorter(imports).prepare()  # Raises, and names the cycle.


def test_all_that_the_package_imports_is_installed_with_it(imports):
    """So not `tests` or `experiments`, nor what only those need."""
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg", encoding="utf-8")
    extras = config["options.extras_require"]
    listed = re.findall(r"^[\w-]+", config["options"]["install_requires"] + extras["llm"], re.MULTILINE)
    declared = {name.removesuffix("-py").replace("-", "_") for name in listed}
    known = imports.keys() | sys.stdlib_module_names | declared | COME_WITH_JAX
    assert {module: names - known for module, names in imports.items() if names - known} == {}


def test_every_module_is_private_and_lies_in_a_package(modules):
    assert [name for name in modules if not name.rpartition(".")[2].startswith("_")] == []
    assert [name for name in modules if f"{name.rpartition('.')[0]}.__init__" not in modules] == []


def test_a_package_lists_its_public_names_and_holds_nothing_else(modules):
    for name in (name for name in modules if name.endswith(".__init__") and name != "jaxfront.__init__"):
        _docstring, *statements, listing = modules[name].body
        assert ast.get_docstring(modules[name]), name
        assert ast.unparse(listing).startswith("__all__"), name
        assert all(isinstance(statement, ast.ImportFrom) for statement in statements), name
        bound = {alias.asname or alias.name for statement in statements for alias in statement.names}
        assert set(ast.literal_eval(listing.value)) == bound, name


def test_a_library_is_imported_on_first_use():
    program = """
import sys, jaxfront
assert issubclass(jaxfront.InputError, ValueError) and "kmeans" in dir(jaxfront)
assert not hasattr(jaxfront, "k_means") and not {"jax", "numba", "numpy"} & sys.modules.keys()
assert callable(jaxfront.kmeans.fit) and "jaxfront.embedding" not in sys.modules
"""
    outcome = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert outcome.returncode == 0, outcome.stderr


def test_the_citation_is_of_this_version():
    assert f"version: {__version__}" in (ROOT / "CITATION.cff").read_text(encoding="utf-8").splitlines()


def test_importing_is_a_good_guest():
    program = """
import os, jax
from absl import flags
from jax._src import xla_bridge
def settings(): return dict(os.environ), dict(jax.config.values), set(flags.FLAGS)
environment, config, names = settings()
from jaxfront import cost, determinism, embedding, kmeans
assert settings() == (environment, config, names)
assert not xla_bridge.backends_are_initialized()
"""
    outcome = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert outcome.returncode == 0, outcome.stderr
