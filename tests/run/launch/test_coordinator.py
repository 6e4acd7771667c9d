"""Where process 0 listens. No name is looked up and nothing listens: both are mocks."""

import errno
import socket
from unittest import mock

import jax
import pytest

from jaxfront._core._errors import InputError
from jaxfront._run.launch import _launch
from jaxfront._run.launch._options import ProcessFlags, slurm_coordinator

# Addresses that are set aside for documentation.
OWN, OWN_6, FOREIGN = "192.0.2.1", "2001:db8::1", "192.0.2.9"
NAMES = {
    "node07": ["127.0.1.1", OWN_6, FOREIGN, OWN],
    "six": [OWN_6],
    "debian": ["127.0.1.1"],
    "localhost": ["::1", "127.0.0.1"],
    "0": ["0.0.0.0"],
}
TASK = {"SLURM_JOB_ID": "4097", "SLURM_NTASKS": "2", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}


class Initialized(Exception):
    pass


@pytest.fixture
def join(monkeypatch):
    """Returns the coordinator and the bind address that JAX is given."""

    def look_up(host, port, **_):
        if host == "absent":
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [(None, None, None, "", (address, port)) for address in NAMES.get(host, [host])]

    def listen(address, **_):
        if address[0] == FOREIGN:
            raise OSError(errno.EADDRNOTAVAIL, "")
        return mock.Mock()

    initialize = mock.Mock(side_effect=Initialized)
    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr(socket, "create_server", listen)
    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    monkeypatch.setattr(jax.config, "update", lambda *_: None)

    def join(coordinator, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        with pytest.raises(Initialized):
            _launch.start(ProcessFlags(coordinator=coordinator, num_processes=2, process_id=0), None)
        return initialize.call_args.args[0], initialize.call_args.kwargs["coordinator_bind_address"]

    return join


@pytest.mark.parametrize(
    ("host", "address"),
    [
        (OWN, OWN),
        ("node07", OWN),
        ("six", f"[{OWN_6}]"),
        (f"[{OWN_6}]", f"[{OWN_6}]"),
        ("localhost", "127.0.0.1"),
        ("debian", "127.0.1.1"),
    ],
)
def test_it_listens_at_the_address_that_was_named(join, host, address):
    assert join(f"{host}:7777") == (f"{host}:7777", f"{address}:7777")


def test_under_slurm_it_listens_at_the_first_node_s_address(join):
    assert join(None, **TASK, SLURM_STEP_NODELIST="node[07-09]") == ("node07:61441", f"{OWN}:61441")


def test_under_slurm_a_name_that_only_its_own_node_reaches_is_refused(join):
    variables = TASK | {"SLURM_STEP_NODELIST": "debian,other", "SLURM_STEP_NUM_NODES": "2"}
    with pytest.raises(InputError, match="give --coordinator an IP address"):
        join(None, **variables)
    assert join(f"{OWN}:1", **variables) == (f"{OWN}:1",) * 2


@pytest.mark.parametrize(
    ("host", "cause"),
    [
        *((host, "every interface") for host in ("0.0.0.0", "0", "[::]", "[::ffff:0.0.0.0]")),
        (FOREIGN, "not on its machine"),
        ("absent", "cannot resolve"),
    ],
)
def test_it_never_falls_back_on_every_interface(join, host, cause):
    with pytest.raises(InputError, match=cause):
        join(f"{host}:7777")


def test_jax_s_variable_names_another_address_but_not_all(join):
    assert join(f"{FOREIGN}:1", JAX_COORDINATOR_BIND_ADDRESS=f"{OWN}:2")[1] == f"{OWN}:2"
    assert join("127.0.0.1:1")[1] == "127.0.0.1:1"
    with pytest.raises(InputError, match="every interface for JAX_COORDINATOR_BIND_ADDRESS"):
        join(f"{OWN}:1", JAX_COORDINATOR_BIND_ADDRESS="[::]:1")


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("a1,b[2-3]", "a1"), ("n[007,009-015],m", "n007"), ("r[1-2]n[03-04]-ib", "r1n03-ib")],
)
def test_the_first_node_of_slurm_s_list(nodes, first):
    variables = TASK | {"SLURM_STEP_NODELIST": nodes, "JAX_COORDINATOR_PORT": "5"}
    assert slurm_coordinator(variables) == f"{first}:5"
    assert slurm_coordinator(variables | {"JAX_COORDINATOR_ADDRESS": "b:6"}) == "b:6"
