"""The flags that say on which devices and processes a job runs, and what they mean inside Slurm."""

import dataclasses
import re
from collections.abc import Mapping
from typing import NamedTuple

from jaxfront._core._errors import InputError
from jaxfront._run.options._flags import Role, option

DEVICES_HELP = (
    "Devices to share the work, counted over all processes. A CPU is split into this many. Default: one, or "
    "all where there are several processes."
)
# What `srun` sets and JAX reads. A batch script has all but the step's nodes.
_SLURM_TASK = ("SLURM_JOB_ID", "SLURM_STEP_NODELIST", "SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID")
# Step numbers from here on stand for the batch script, the shell of `salloc`, and logins over ssh.
_SLURM_SPECIAL_STEPS = 0xFFFFFFF0
# JAX's own choice of a port under Slurm: one of the last 4,096, by the job's number.
_SLURM_PORTS = range(2**16 - 2**12, 2**16)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProcessFlags:
    coordinator: str | None = option(
        None,
        Role.INVOCATION,
        "HOST:PORT at which process 0 listens, for a job of several processes. It listens at that one "
        "address, or at JAX_COORDINATOR_BIND_ADDRESS, as behind NAT. Give an IP address if the host resolves "
        "its own name to loopback. Under srun, --devices alone joins the tasks, at the first node; "
        "JAX_COORDINATOR_PORT overrides the port, and JAX_LOCAL_DEVICE_IDS a task's GPUs.",
    )
    num_processes: int | None = option(
        None, Role.INVOCATION, "How many there are. 1 keeps a task of srun alone.", lower_bound=1
    )
    process_id: int | None = option(None, Role.INVOCATION, "This one's number, from 0.", lower_bound=0)
    join_timeout: int = option(
        300, Role.INVOCATION, "Seconds to wait for all processes to start.", lower_bound=1, upper_bound=10**6
    )
    peer_timeout: int = option(
        30,
        Role.INVOCATION,
        "Seconds after which a silent process counts as dead, and the others stop.",
        lower_bound=2,
        upper_bound=10**6,
    )


class Place(NamedTuple):
    """This process among the job's. With `in_slurm`, a coordinator that is None is the first node."""

    number: int = 0
    total: int = 1
    coordinator: str | None = None
    in_slurm: bool = False


def slurm_tasks(environment: Mapping[str, str]) -> int:
    """How many tasks `srun` started with this one. A shell in an allocation is alone."""
    if not all(name in environment for name in _SLURM_TASK) or "SLURM_PTY_PORT" in environment:
        return 1
    if not 0 <= _slurm_number(environment, "SLURM_STEP_ID", 0) < _SLURM_SPECIAL_STEPS:
        return 1
    return _slurm_number(environment, "SLURM_STEP_NUM_TASKS", _slurm_number(environment, "SLURM_NTASKS", 1))


def place_of(flags: ProcessFlags, devices: int | None, environment: Mapping[str, str]) -> Place:
    """Slurm's tasks join only if a flag asks for it, since `srun` also starts independent runs."""
    given = {name: getattr(flags, name) for name in ("coordinator", "num_processes", "process_id")}
    missing = [f"--{name}" for name, value in given.items() if value is None]
    if flags.coordinator is not None:
        checked_address("--coordinator", flags.coordinator)
    if flags.num_processes == 1 or not missing:
        place = Place(flags.process_id or 0, flags.num_processes or 1, flags.coordinator)
    elif (tasks := slurm_tasks(environment)) > 1 and (devices or len(missing) < len(given)):
        index = (
            _slurm_number(environment, "SLURM_PROCID", 0) if flags.process_id is None else flags.process_id
        )
        place = Place(index, flags.num_processes or tasks, flags.coordinator, in_slurm=True)
    elif len(missing) == len(given):
        place = Place()
    else:
        raise InputError(
            f"A job of several processes needs {' and '.join(missing)} too, unless srun starts it."
        )
    if place.number >= place.total:
        raise InputError(f"--process_id is {place.number}. Give one from 0 to {place.total - 1}.")
    if devices and devices % place.total:
        raise InputError(
            f"--devices is {devices}, which {place.total} processes cannot share equally. Give the total of "
            "all of them, or --num_processes=1 for a run of this one alone."
        )
    return place


def checked_address(name: str, text: str) -> str:
    address = re.fullmatch(r"(?:[\w.-]+|\[[\w:.%]+\]):([0-9]{1,5})", text, re.ASCII)
    if not address or not 0 < int(address[1]) < 2**16:
        raise InputError(f"{name} is {text!r}. Give HOST:PORT, such as node1:7777.")
    return text


def slurm_coordinator(environment: Mapping[str, str]) -> str:
    """The step's first node, as in `node[07-09,12],other`, and the job's port. JAX's variables override."""
    if given := environment.get("JAX_COORDINATOR_ADDRESS"):
        return checked_address("JAX_COORDINATOR_ADDRESS", given)
    host = re.sub(r"\[([0-9]+)[^]]*\]", r"\1", environment["SLURM_STEP_NODELIST"]).partition(",")[0]
    job = _slurm_number(environment, "SLURM_JOB_ID", 0)
    port = environment.get("JAX_COORDINATOR_PORT") or _SLURM_PORTS[job % len(_SLURM_PORTS)]
    return checked_address(
        "The coordinator from SLURM_STEP_NODELIST and JAX_COORDINATOR_PORT", f"{host}:{port}"
    )


def slurm_gpus(share: int, environment: Mapping[str, str]) -> list[int] | None:
    """The numbers of a task's `share` of the GPUs that it sees, where JAX would give it one."""
    if environment.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    is_bound = len(environment.get("CUDA_VISIBLE_DEVICES", "").replace(",", " ").split()) == share
    first = 0 if is_bound else share * _slurm_number(environment, "SLURM_LOCALID", 0)
    return list(range(first, first + share))


def _slurm_number(environment: Mapping[str, str], name: str, default: int) -> int:
    try:
        return int(environment.get(name, default))
    except ValueError:
        raise InputError(f"{name} is {environment[name]!r}. Unset it, or give --num_processes=1.") from None
