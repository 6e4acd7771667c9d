import ast
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "jaxfront"
LIBRARIES = {"cost", "determinism", "embedding", "kmeans"}
LAYERS = [
    {"__main__"},
    {"cli"},
    {"runs"},
    {"models"},
    LIBRARIES,
    {"_dispatch", "cpu", "io", "pallas"},
    {"_mesh"},
    {"_cache_layout", "_errors", "_units"},
]


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [(prefix + alias.name).split(".") for alias in node.names]
            yield from (name[1] for name in names if name[0] == "jaxfront")


def test_imports_point_one_way():
    depth = {part: number for number, layer in enumerate(LAYERS) for part in layer}
    edges = {
        (path.relative_to(PACKAGE).parts[0].removesuffix(".py"), target)
        for path in PACKAGE.rglob("*.py")
        for target in imported_parts(path)
    }
    assert ("runs", "kmeans") in edges
    assert [(a, b) for a, b in edges if a != b and depth[a] >= depth[b]] == []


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
