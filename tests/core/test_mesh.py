from pathlib import Path

import jax
import pytest

from jaxfront._core._mesh import checked_shards
from tests import launch


@pytest.mark.slow
def test_processes_share_values_and_failures():
    launch.run(Path(__file__).with_name("mesh_on_two_processes.py"), devices=2, processes=2)


def test_a_bad_mesh_or_axis_is_refused():
    mesh = jax.make_mesh((1,), ("data",))
    assert checked_shards(mesh, "data").devices == (jax.devices()[0],)
    for given, axis_name, message in [
        (jax.devices(), None, "give a jax.sharding.Mesh"),
        (mesh.abstract_mesh, None, "give a jax.sharding.Mesh"),
        (mesh, "model", r"give one of \('data',\)"),
        (None, "data", "there is no mesh"),
    ]:
        with pytest.raises(ValueError, match=message):
            checked_shards(given, axis_name)
