import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxfront.determinism import fingerprint, tap
from tests.determinism.trace.test_tap import X, bits, names


class Double(nnx.Module):
    def __call__(self, x):
        return x + x


class Cell(nnx.Module):
    def __init__(self, scale):
        self.scale, self.double = nnx.Param(jnp.asarray(scale, np.float32)), Double()

    def __call__(self, x):
        return self.double(x) * self.scale[...]


class Net(nnx.Module):
    def __init__(self):
        self.cells = nnx.List([Cell(2), Cell(3)])
        self.stacked = Cell([5, 7])
        self.calls = nnx.Variable(jnp.zeros((), np.int32))

    def __call__(self, x):
        x = nnx.remat(lambda cell, x: cell(x))(self.cells[1], x)
        x = nnx.jit(lambda cell, x: cell(x))(self.cells[0], x)
        x = nnx.scan(lambda x, cell: cell(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.stacked)
        return self.count(x)

    def count(self, x):
        self.calls[...] += 1
        return x


NET = [
    *("cells/1/double", "cells/1", "cells/0/double", "cells/0"),
    *("stacked/double[0]", "stacked[0]", "stacked/double[1]", "stacked[1]", "Net.count", "Net"),
]


def test_nnx_layers_keep_their_paths_through_transforms():
    graph, state = nnx.split(Net())
    assert names(lambda state: nnx.merge(graph, state)(X), state) == NET
    assert names(lambda state: tap(nnx.merge(graph, state, copy=True))(X)[0], state) == NET


@pytest.mark.usefixtures("unoptimised")
def test_nnx_fingerprints_are_the_layers_outputs_and_state_is_updated():
    model, method = Net(), Net.__call__
    graph = nnx.graphdef(model)
    output, layers = nnx.jit(tap(lambda model, x: model(x), layers="^stacked$"))(model, X)
    factors = [2, 3, 2, 2, 2, 5, 2, 7]
    expected = np.multiply.accumulate([X, *(np.full_like(X, factor) for factor in factors)])
    np.testing.assert_allclose(output, expected[-1], rtol=1e-6)
    np.testing.assert_allclose(layers["stacked[0]"].max, expected[-3].max(axis=1), rtol=1e-6)
    assert bits(layers["stacked[1]"].digest) == bits(fingerprint(np.asarray(output)).digest)
    assert list(tap(model.count)(X)[1]) == ["Net.count"]
    assert model.calls[...] == 2
    assert (nnx.graphdef(model), Net.__call__) == (graph, method)


@pytest.mark.usefixtures("unoptimised")
def test_a_failure_leaves_flax_as_it_was():
    method = nnx.Linear.__call__
    with pytest.raises(ValueError, match="matches no layer; they have names like Double"):
        tap(Double(), layers="attention")(X)
    with pytest.raises(ZeroDivisionError):
        tap(lambda: 1 / 0)()
    assert nnx.Linear.__call__ is method
