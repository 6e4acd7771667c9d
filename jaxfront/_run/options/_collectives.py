"""The options of the jobs that price collectives: measured timings, and links for the analytical model."""

import dataclasses
import os
from typing import TYPE_CHECKING

from jaxfront._core._errors import InputError
from jaxfront._core._spelling import spelling
from jaxfront._core._types import Json
from jaxfront._run.options._flags import Role, as_flag, option
from jaxfront._run.options._shared import OutputFlags

if TYPE_CHECKING:
    from jaxfront.cost import Network, Profile


@dataclasses.dataclass(frozen=True, kw_only=True)
class AsWrittenFlags(OutputFlags):
    as_written: bool | None = option(
        None,
        Role.INPUT,
        "Doubt nothing in --data: take sizes for full buffers, host names for nodes and any run for sound, "
        "and merge all rows of a curve.",
    )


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
        bandwidth = getattr(flags, f"{name}_bandwidth")
        latency = getattr(flags, f"{name}_latency")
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


def listed_paths(data: str) -> list[str]:
    """The files of a flag that takes several with commas between them. A file's own name may have commas."""
    paths = [data] if os.path.exists(data) else [part.strip() for part in data.split(",")]
    if not all(paths):
        raise InputError(f"{data!r} has an empty path. Give files with commas between them.")
    return paths


def profile_without_flags(data: str, *, as_written: bool = False) -> "Profile":
    """For a command that has no flags to describe a file with, and so sends the user to one that has."""
    from jaxfront import cost

    advised = []

    def noting(name: str, value: object) -> str:
        advised.append(name)
        return as_flag(name, value)

    try:
        with spelling(noting):
            return cost.read_profile(listed_paths(data), as_written=as_written)
    except InputError as error:
        if not any(as_flag(name) in str(error) or as_flag(name, False) in str(error) for name in advised):
            raise
        fit = f"jaxfront collective fit {as_flag('data', data)} --out=profile.json"
        raise InputError(f"{error} Add that flag to `{fit}`, and give profile.json here.") from None


def absolute_paths(data: str) -> str:
    """--data as it is stored. Several files stay as they are if their folder's name has a comma."""
    paths = [os.path.abspath(path) for path in listed_paths(data)]
    return data if len(paths) > 1 and any("," in path for path in paths) else ",".join(paths)


def points_of(profile: "Profile") -> list[Json]:
    """What a checksum of the timings covers."""
    return [(c.op, c.devices, c.devices_per_node, c.nbytes, c.seconds) for c in profile.curves]
