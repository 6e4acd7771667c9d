"""The options of `jaxfront plan`."""

import dataclasses
import re
from pathlib import Path
from typing import Any, NamedTuple

from jaxfront._core._errors import InputError
from jaxfront._run.options._collectives import AsWrittenFlags, NetworkFlags
from jaxfront._run.options._flags import Role, option
from jaxfront._run.options._shared import WorkdirFlags


def _stored(name: str) -> Any:
    """A flag of the network, which here decides the result."""
    return option(None, Role.RESULT, NetworkFlags.__dataclass_fields__[name].metadata["help"])


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlanOptions(AsWrittenFlags, NetworkFlags, WorkdirFlags):
    intra_node_bandwidth: float | None = _stored("intra_node_bandwidth")
    intra_node_latency: float | None = _stored("intra_node_latency")
    inter_node_bandwidth: float | None = _stored("inter_node_bandwidth")
    inter_node_latency: float | None = _stored("inter_node_latency")

    function: str | None = option(None, Role.INPUT, "The step, as FILE.py:NAME. The file is imported.")
    arguments: str = option(
        "arguments",
        Role.INPUT,
        "The name, in that file, of the step's arguments: a tuple, or a function of the mesh that gives one.",
    )
    mesh: str | None = option(
        None,
        Role.RESULT,
        "Such as data=64,model=8, with the axis within a node last; or a mesh's name in the file.",
    )
    device: str | None = option(None, Role.RESULT, "As JAX names it, such as 'NVIDIA H100 80GB HBM3'.")
    data: str | None = option(None, Role.INPUT, "Measured collectives: a saved profile, or a table of them.")
    devices_per_node: int | None = option(
        None, Role.RESULT, "Default: the most that --data has on one node.", lower_bound=1
    )
    efficiency: float = option(1.0, Role.RESULT, "The share of the peak that products reach.")
    model_flops: float | None = option(None, Role.RESULT, "MFU's numerator for one step. Default: counted.")
    peak_flops: float | None = option(None, Role.RESULT, "Dense FLOP/s, for every type. Default: published.")
    memory_bandwidth: float | None = option(None, Role.RESULT, "In GB/s. Default: published.")
    memory_size: float | None = option(None, Role.RESULT, "In GiB. Default: published.")


class Target(NamedTuple):
    """The file, the step's name in it, and the mesh's shape unless the file has the mesh."""

    path: Path
    function: str
    mesh_shape: dict[str, int] | None


def target_of(flags: PlanOptions) -> Target:
    file, _, name = (flags.function or "").rpartition(":")
    if not file or not name.isidentifier():
        raise InputError(
            f"--function is {flags.function or 'missing'}. Give a file and a name, as in model.py:step."
        )
    if not (path := Path(file)).is_file():
        raise InputError(f"--function names {file}, which is not a file.")
    if not flags.mesh or not flags.device:
        raise InputError("Give both --mesh, such as data=64,model=8, and --device, such as 'NVIDIA H200'.")
    return Target(path, name, None if flags.mesh.isidentifier() else _mesh_shape(flags.mesh))


def _mesh_shape(text: str) -> dict[str, int]:
    axes = [re.fullmatch(r"\s*([^\s=]+)\s*=\s*([1-9][0-9]{0,8})\s*", part) for part in text.split(",")]
    shape = {axis[1]: int(axis[2]) for axis in axes if axis}
    if len(shape) < len(axes):
        raise InputError(
            f"--mesh={text!r} is not a shape. Name and size each axis once, as in data=64,model=8."
        )
    return shape
