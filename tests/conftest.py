import atexit
import gc
import importlib.util
import os
import sys
from unittest import mock

import jax
import pytest

pytest_plugins = ["tests.commands", "tests.unoptimised"]

# Keeps the tests, and the processes that they start, out of the user's home folder.
os.environ["JAXFRONT_LOG_SECRET"] = "the secret of the tests, which is none"

# Tracing makes many objects that live on in JAX's caches, and little garbage.
gc.set_threshold(100_000)
atexit.register(gc.freeze)

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

if importlib.util.find_spec("hypothesis"):
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=25,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")
else:
    # A GPU machine may allow no installs. Its property tests are skipped, and their neighbours run.
    _skip = pytest.mark.skip(reason="hypothesis is not installed")
    sys.modules["hypothesis"] = mock.MagicMock(given=lambda *_, **__: _skip)
    collect_ignore = ["embedding/test_against_a_dictionary.py"]


_ASSIGNMENT = ("pallas", "test_assign.py")


def pytest_addoption(parser):
    parser.addoption(
        "--gpu", action="store_true", help="run the shared suites' rows for the kernels on a GPU"
    )


def pytest_sessionstart(session):
    """Refuses to pass for a GPU run on anything else."""
    if not session.config.getoption("gpu"):
        return
    from jaxfront._core import _dispatch

    try:
        device = _dispatch.default_device()
    except (RuntimeError, AssertionError) as error:
        raise pytest.UsageError(f"--gpu needs a GPU, and JAX cannot start: {error}") from error
    if obstacle := _dispatch._obstacle(_dispatch.Op("any", lambda: None), device):
        raise pytest.UsageError(f"--gpu cannot run, since {obstacle}. See `python -m jaxfront doctor`.")


def pytest_configure(config):
    if config.getoption("gpu"):
        config.option.markexpr = "not large"


def pytest_ignore_collect(collection_path, config):
    if config.getoption("gpu"):
        parts = collection_path.relative_to(config.rootpath).parts
        wanted = parts[1:2] in [(), ("embedding",), ("kmeans",)] or parts[1:] in [("pallas",), _ASSIGNMENT]
        return None if wanted else True


def pytest_collection_modifyitems(config, items):
    if config.getoption("gpu"):

        def uses_kernels(item):
            chosen = item.callspec.params if hasattr(item, "callspec") else {}
            return item.path.parts[-2:] == _ASSIGNMENT or any(
                chosen.get(name) in ("pallas", "assign")
                for name in ("implementation", "label", "ops", "other_than_cpu")
            )

        config.hook.pytest_deselected(items=[item for item in items if not uses_kernels(item)])
        items[:] = filter(uses_kernels, items)
