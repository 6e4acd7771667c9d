"""The flags that ask for the analytical model of collectives."""

import dataclasses
from typing import TYPE_CHECKING

from jaxfront._core._errors import InputError
from jaxfront._run._command import OutputFlags
from jaxfront._run.options._flags import Role, option

if TYPE_CHECKING:
    from jaxfront.cost import Network


@dataclasses.dataclass(frozen=True, kw_only=True)
class NetworkFlags(OutputFlags):
    intra_node_bandwidth: float | None = option(
        None,
        Role.INVOCATION,
        "GB/s that a device can send inside its node. Giving a link lets the analytical model answer for "
        "groups that were not measured.",
    )
    intra_node_latency: float | None = option(None, Role.INVOCATION, "Microseconds for a hop inside a node.")
    inter_node_bandwidth: float | None = option(
        None, Role.INVOCATION, "GB/s that a device can send to other nodes."
    )
    inter_node_latency: float | None = option(None, Role.INVOCATION, "Microseconds for a hop between nodes.")


def network_of(flags: NetworkFlags) -> "Network | None":
    """None if no link is given."""
    from jaxfront.cost import Link, Network

    links = {}
    for name in ("intra_node", "inter_node"):
        bandwidth, latency = getattr(flags, f"{name}_bandwidth"), getattr(flags, f"{name}_latency")
        if (bandwidth is None) != (latency is None):
            raise InputError(
                f"A link needs both --{name}_bandwidth and --{name}_latency. Give the other too."
            )
        if bandwidth is not None:
            try:
                Link(bandwidth, latency)  # So that an error shows the value as it was typed.
            except InputError as error:
                raise InputError(f"--{name}_{error}") from None
            links[name] = Link(bandwidth * 1e9, latency / 1e6)
    return Network(**links) if links else None
