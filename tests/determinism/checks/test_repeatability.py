import itertools
import linecache
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxfront.determinism import check_repeatability

pytestmark = pytest.mark.usefixtures("unoptimised")

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def marked_line(verdict):
    return "# cause" in linecache.getline(verdict.operation.file, verdict.operation.line)


def test_a_pure_function_passes_and_keeps_its_arguments():
    x = jnp.asarray(X)
    step = jax.jit(lambda x, key: (-x, jax.random.key_data(key), key), donate_argnums=0)
    assert check_repeatability(
        lambda x, key, flag: step(x, key) if flag else None, x, jax.random.key(0), True
    )
    np.testing.assert_array_equal(x, X)


def test_it_names_what_changes_from_run_to_run_and_the_turn():
    calls = itertools.count()

    def racy(x, turn):
        return np.asarray(x) + np.float32(next(calls) * (int(turn) == 1))

    def fn(x):
        def layer(h, turn):
            return jax.pure_callback(racy, jax.typeof(h), -h, turn), None  # cause

        return {"y": jax.lax.scan(layer, x, jnp.arange(3))[0]}

    verdict = check_repeatability(fn, X)
    assert (verdict.passed, verdict.depends_on, verdict.output) == (False, "run", "y")
    assert (verdict.operation.primitive, verdict.operation.turns) == ("pure_callback", (1,))
    assert marked_line(verdict)
    assert re.search(r"pure_callback at test_repeatability.py:\d+ is the first", repr(verdict))


def test_it_names_what_changes_when_a_jitted_function_is_compiled_again():
    traces = itertools.count(1)

    @jax.jit
    def fn(x):
        x = abs(x)
        return x * np.float32(next(traces))  # cause

    verdict = check_repeatability(fn, X)
    assert (verdict.depends_on, verdict.operation.primitive) == ("compilation", "mul")
    assert marked_line(verdict)
    assert check_repeatability(fn, X, compilations=1)


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (abs, {"runs": 1, "compilations": 1}, "compares nothing"),
        (abs, {"runs": 0}, "runs is 0"),
        (lambda x: None, {}, "no elements"),
        (lambda x: x * np.nan, {"compilations": 1}, "all NaN"),
    ],
)
def test_what_would_prove_nothing_is_refused(fn, options, message):
    with pytest.raises(ValueError, match=message):
        check_repeatability(fn, X, **options)
