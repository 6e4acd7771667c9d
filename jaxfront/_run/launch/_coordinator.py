"""Where process 0 listens. JAX's service checks nobody's identity, and would listen on every interface."""

import errno
import ipaddress
import os
import socket
from collections.abc import Mapping

from jaxfront._core._errors import InputError
from jaxfront._run.launch._options import checked_address

_BIND_VARIABLE = "JAX_COORDINATOR_BIND_ADDRESS"

_Address = ipaddress.IPv4Address | ipaddress.IPv6Address


def bind_address(coordinator: str, environment: Mapping[str, str]) -> str:
    """The one free address of this machine that `coordinator`, a HOST:PORT, names.

    JAX's variable may name another, as behind NAT, unless the job stays on loopback.
    """
    named, option = f"the coordinator {coordinator}", "--coordinator"
    if environment.get(_BIND_VARIABLE) and not is_loopback(coordinator):
        coordinator = checked_address(_BIND_VARIABLE, environment[_BIND_VARIABLE])
        named, option = f"{_BIND_VARIABLE}={coordinator}", _BIND_VARIABLE
    host, _, port = coordinator.rpartition(":")
    remedy = f"Give {option} an address of its machine that the other processes reach."
    try:
        addresses = _addresses(host.strip("[]"), port)
    except (OSError, UnicodeError) as error:
        raise InputError(f"Process 0 cannot resolve {named} ({error}). {remedy}") from error
    if any(address.is_unspecified for address in addresses):
        raise InputError(
            f"Process 0 would listen on every interface for {named}, and lets anybody in. {remedy}"
        )
    for address in addresses:
        family = socket.AF_INET if address.version == 4 else socket.AF_INET6
        try:
            # JAX's service crashes on a port that is taken, or shares it with another job's.
            socket.create_server((str(address), int(port)), family=family).close()
        except OSError as error:
            if error.errno in (errno.EADDRINUSE, errno.EACCES):
                raise InputError(
                    f"Process 0 cannot listen at {named}: {os.strerror(error.errno)}. Give another port."
                ) from error
        else:
            return f"{address}:{port}" if address.version == 4 else f"[{address}]:{port}"
    raise InputError(f"Process 0 cannot listen at {named}, which is not on its machine. {remedy}")


def is_loopback(address: str) -> bool:
    """Whether a HOST:PORT is one as it is spelt, without a look-up."""
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _addresses(host: str, port: str) -> list[_Address]:
    """Those that other machines can reach come first, and then IPv4."""
    found = (
        ipaddress.ip_address(info[4][0]) for info in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    )
    addresses = [getattr(address, "ipv4_mapped", None) or address for address in found]
    return sorted(
        addresses, key=lambda address: (address.is_loopback, address.is_link_local, address.version)
    )
