"""The analytical model: a collective's time from the bandwidth and latency of links."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple, overload

import numpy as np
import numpy.typing as npt

from jaxfront._core._errors import InputError, is_number
from jaxfront.cost._collectives._group import USUAL_DEVICES_PER_NODE, Group, unknown_nodes
from jaxfront.cost._collectives._prediction import Prediction, payloads

_TREE_OPS = ("all_reduce", "broadcast", "reduce")


@dataclasses.dataclass(frozen=True)
class Link:
    """One kind of connection between devices.

    Attributes:
        bandwidth: The bytes a second that one device can send.
        latency: The seconds of one hop.
    """

    bandwidth: float
    latency: float

    def __post_init__(self) -> None:
        if not is_number(self.bandwidth) or not 0 < self.bandwidth < math.inf:
            raise InputError(f"bandwidth is {self.bandwidth!r}; give a finite rate above 0.")
        if not is_number(self.latency) or not 0 <= float(self.latency) < math.inf:
            raise InputError(f"latency is {self.latency!r}; give a finite time of at least 0.")


class _Cost(NamedTuple):
    latency: float
    seconds_per_byte: float


_UNUSED_LINK = _Cost(0.0, 0.0)


@dataclasses.dataclass(frozen=True)
class Network:
    """The analytical model of collectives, on ideal links with no other traffic.

    Take S bytes on n devices, m in each of k nodes, with latencies a and A and bandwidths b and B inside and
    between nodes. A node sends over all m of its outer links, so W = min(b, mB). A link that the group does
    not use drops out. A ring's latency is R = (n-k)a + (k-1)A, and a tree's T = ⌈log₂m⌉a + ⌈log₂k⌉A::

                                     ring                  tree
        all_reduce                   2R + 2(n-1)/n S/W     2T + 2S/W
        all_gather, reduce_scatter   R + (n-1)/n S/W
        broadcast, reduce            R + S/W               T + S/W

                                     sent directly
        all_to_all                   max(a, A) + max((m-1)/b, (n-m)/B) S/n
        send_recv                    max(a, A) + S/min(b, B)

    These know nothing of launch costs, congestion or reductions in the switch.

    Attributes:
        intra_node: The link inside a node. It may be left out if no group uses it.
        inter_node: Likewise the link between nodes.

    Example:
        >>> from jaxfront import cost
        >>> network = cost.Network(intra_node=cost.Link(bandwidth=2**30, latency=0))
        >>> network.predict("all_gather", 2**30, devices=4).seconds
        0.75
    """

    intra_node: Link | None = None
    inter_node: Link | None = None

    def __post_init__(self) -> None:
        for name, link in vars(self).items():
            if not isinstance(link, Link | None):
                raise InputError(f"{name} is {link!r}; give a cost.Link(bandwidth, latency).")

    @overload
    def predict(
        self,
        op: str,
        nbytes: float,
        *,
        devices: int,
        devices_per_node: int | None = None,
        algorithm: str | None = None,
    ) -> Prediction[float, str]: ...

    @overload
    def predict(
        self,
        op: str,
        nbytes: Sequence[float] | np.ndarray,
        *,
        devices: int,
        devices_per_node: int | None = None,
        algorithm: str | None = None,
    ) -> Prediction[np.ndarray, np.ndarray]: ...

    def predict(
        self,
        op: str,
        nbytes: npt.ArrayLike,
        *,
        devices: int,
        devices_per_node: int | None = None,
        algorithm: str | None = None,
    ) -> Prediction:
        """Returns the time of one collective.

        Args:
            op: The operation.
            nbytes: The full buffer's size, or an array of sizes.
            devices: The size of the group.
            devices_per_node: How many of them share a node. By default all do, which is refused for more than
                8 devices if there is a link between nodes.
            algorithm: "ring", "tree" (for `all_reduce`, `broadcast` and `reduce`), or None for the faster at
                each size.

        Raises:
            InputError: If the group needs a link that was not given.
        """
        group = Group.checked(op, devices, devices_per_node)
        sizes = payloads(nbytes)
        if group.devices_per_node is None and self.inter_node and group.devices > USUAL_DEVICES_PER_NODE:
            raise unknown_nodes(f"{group} may span nodes")
        offered = ("ring", "tree") if group.op in _TREE_OPS else ("ring",)
        if algorithm not in (None, *offered):
            raise InputError(
                f"algorithm is {algorithm!r}; for {group.op}, give {' or '.join(offered)}, or none."
            )
        costs = [self._algorithm_cost(group, name) for name in offered if algorithm in (None, name)]
        seconds = np.minimum.reduce([cost.latency + cost.seconds_per_byte * sizes for cost in costs])
        if sizes.ndim == 0:
            return Prediction(float(seconds), "analytical")
        return Prediction(seconds, np.broadcast_to(np.array("analytical", object), sizes.shape))

    def _algorithm_cost(self, group: Group, algorithm: str) -> _Cost:
        devices = group.devices
        per_node = group.devices_per_node or devices
        nodes = math.ceil(devices / per_node)
        inner_latency, inner = self._link_cost("intra_node", group) if per_node > 1 else _UNUSED_LINK
        outer_latency, outer = self._link_cost("inter_node", group) if nodes > 1 else _UNUSED_LINK
        if group.op == "send_recv":
            return _Cost(max(inner_latency, outer_latency), max(inner, outer))
        if group.op == "all_to_all":  # Every share goes straight to its owner, over both links at once.
            per_byte = max((per_node - 1) * inner, (devices - per_node) * outer) / devices
            return _Cost(max(inner_latency, outer_latency), per_byte)
        # A node runs one ring or tree for each of its devices, and each leaves by another device's link.
        per_byte = max(inner, outer / per_node)
        passes = 2 if group.op == "all_reduce" else 1
        if algorithm == "tree":
            latency = (per_node - 1).bit_length() * inner_latency + (nodes - 1).bit_length() * outer_latency
            return _Cost(passes * latency, passes * per_byte)
        latency = (devices - nodes) * inner_latency + (nodes - 1) * outer_latency
        share = 1.0 if group.op in ("broadcast", "reduce") else (devices - 1) / devices
        return _Cost(passes * latency, passes * share * per_byte)

    def _link_cost(self, name: str, group: Group) -> _Cost:
        if (link := getattr(self, name)) is None:
            raise InputError(
                f"{group} needs the {name} link, which is not given; set Network({name}=Link(...)), or "
                f"--{name}_bandwidth and --{name}_latency."
            )
        return _Cost(link.latency, 1 / link.bandwidth)


def check_analytical(analytical: object) -> None:
    if analytical is not None and not isinstance(analytical, Network):
        raise InputError(f"analytical is {analytical!r}; give a cost.Network with the cluster's links.")
