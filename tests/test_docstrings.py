"""Every public name has a docstring, and the examples in them run."""

import doctest
import importlib
import inspect

import jax
import pytest

PACKAGES = ["jaxfront", *(f"jaxfront.{name}" for name in ("embedding", "kmeans", "cost", "determinism"))]
PACKAGES.append("jaxfront.determinism.invariant")


def documented(package):
    """The package itself, and its functions and classes, by name."""
    module = importlib.import_module(package)
    public = {f"{package}.{name}": getattr(module, name) for name in module.__all__}
    return {package: module} | {name: value for name, value in public.items() if callable(value)}


@pytest.mark.parametrize("package", PACKAGES)
def test_every_public_name_has_a_docstring(package):
    def has_one(value):
        """Dataclasses and named tuples are given their signature for one."""
        return value.__doc__ and not value.__doc__.startswith(f"{value.__name__}(")

    assert [name for name, value in documented(package).items() if not has_one(value)] == []


@pytest.mark.parametrize("package", PACKAGES[1:])
def test_the_examples_in_docstrings_run(package, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        for name, value in documented(package).items():
            finder = doctest.DocTestFinder(recurse=inspect.isclass(value))
            # With no globals, an example imports what it uses, as a reader who copies it must.
            for example in finder.find(value, name, globs={}):
                runner.run(example)
    assert runner.tries
    assert not runner.failures
