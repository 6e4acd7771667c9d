"""The analytical model: a collective's time from the bandwidth and latency of links."""

import dataclasses
import math

import numpy as np
import numpy.typing as npt

from jaxfront._core._errors import InputError, is_number
from jaxfront.cost._collectives._measurement import USUAL_NODE, Group, unknown_nodes
from jaxfront.cost._collectives._prediction import Prediction, payloads

_TREE_OPS = ("all_reduce", "broadcast", "reduce")


@dataclasses.dataclass(frozen=True)
class Link:
    """`bandwidth` is the bytes a second that one device can send. `latency` is the seconds of one hop."""

    bandwidth: float
    latency: float

    def __post_init__(self) -> None:
        if not is_number(self.bandwidth) or not 0 < self.bandwidth < math.inf:
            raise InputError(f"bandwidth is {self.bandwidth!r}; give a finite rate above 0.")
        if not is_number(self.latency) or not 0 <= float(self.latency) < math.inf:
            raise InputError(f"latency is {self.latency!r}; give a finite time of at least 0.")


@dataclasses.dataclass(frozen=True)
class Network:
    """The links inside a node and between nodes. One that no group uses may be left out."""

    intra_node: Link | None = None
    inter_node: Link | None = None

    def __post_init__(self) -> None:
        for name, link in vars(self).items():
            if not isinstance(link, Link | None):
                raise InputError(f"{name} is {link!r}; give a cost.Link(bandwidth, latency).")

    def predict(
        self,
        op: str,
        nbytes: npt.ArrayLike,
        *,
        devices: int,
        devices_per_node: int | None = None,
        algorithm: str | None = None,
    ) -> Prediction:
        """The time on ideal links with no other traffic. docs/architecture.md has the formulas.

        Without `devices_per_node` the group lies in one node, which is refused for more than 8 devices if
        there is a link between nodes. `algorithm` is "ring", "tree" (for `all_reduce`, `broadcast` and
        `reduce`), or None for the faster at each size.
        """
        group, sizes = Group.checked(op, devices, devices_per_node), payloads(nbytes)
        if group.devices_per_node is None and self.inter_node and group.devices > USUAL_NODE:
            raise unknown_nodes(f"{group} may span nodes")
        offered = ("ring", "tree") if group.op in _TREE_OPS else ("ring",)
        if algorithm not in (None, *offered):
            raise InputError(
                f"algorithm is {algorithm!r}; for {group.op}, give {' or '.join(offered)}, or none."
            )
        lines = [self._line(group, name) for name in offered if algorithm in (None, name)]
        seconds = np.minimum.reduce([latency + per_byte * sizes for latency, per_byte in lines])
        if sizes.ndim == 0:
            return Prediction(float(seconds), "analytical")
        return Prediction(seconds, np.broadcast_to(np.array("analytical", object), sizes.shape))

    def _line(self, group: Group, algorithm: str) -> tuple[float, float]:
        """The latency, and the seconds that each byte adds."""
        devices, per_node = group.devices, group.devices_per_node or group.devices
        nodes = math.ceil(devices / per_node)
        inner_latency, inner = self._costs("intra_node", group) if per_node > 1 else (0.0, 0.0)
        outer_latency, outer = self._costs("inter_node", group) if nodes > 1 else (0.0, 0.0)
        if group.op == "send_recv":
            return max(inner_latency, outer_latency), max(inner, outer)
        if group.op == "all_to_all":  # Every share goes straight to its owner, over both links at once.
            per_byte = max((per_node - 1) * inner, (devices - per_node) * outer) / devices
            return max(inner_latency, outer_latency), per_byte
        # A node runs one ring or tree for each of its devices, and each leaves by another device's link.
        per_byte = max(inner, outer / per_node)
        passes = 2 if group.op == "all_reduce" else 1
        if algorithm == "tree":
            depth = (per_node - 1).bit_length() * inner_latency + (nodes - 1).bit_length() * outer_latency
            return passes * depth, passes * per_byte
        hops = (devices - nodes) * inner_latency + (nodes - 1) * outer_latency
        share = 1.0 if group.op in ("broadcast", "reduce") else (devices - 1) / devices
        return passes * hops, passes * share * per_byte

    def _costs(self, name: str, group: Group) -> tuple[float, float]:
        if (link := getattr(self, name)) is None:
            raise InputError(
                f"{group} needs the {name} link, which is not given; set Network({name}=Link(...)), or "
                f"--{name}_bandwidth and --{name}_latency."
            )
        return link.latency, 1 / link.bandwidth


def check_analytical(analytical: object) -> None:
    if analytical is not None and not isinstance(analytical, Network):
        raise InputError(f"analytical is {analytical!r}; give a cost.Network with the cluster's links.")
