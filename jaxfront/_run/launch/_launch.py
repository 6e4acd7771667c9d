"""Starts a job's processes and devices, and ends a process without leaving the others waiting."""

import collections
import contextlib
import dataclasses
import os
import sys
import threading
import time

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from jaxfront._core._errors import InputError
from jaxfront._core._mesh import Processes
from jaxfront._run import _progress
from jaxfront._run.launch._coordinator import bind_address, is_loopback
from jaxfront._run.launch._options import (
    Place,
    ProcessFlags,
    place_of,
    slurm_coordinator,
    slurm_gpus,
    slurm_tasks,
)

AXIS = "devices"
_MOST_SIMULATED = 256  # Each has threads of its own.
_REFUSAL_SECONDS, _CRASH_SECONDS = 10, 1

_has_joined = False


@dataclasses.dataclass(frozen=True)
class Launch:
    """Where a job runs. `mesh` has one axis, `AXIS`, in the order of the processes; one device needs none."""

    mesh: Mesh | None = None
    processes: Processes = dataclasses.field(default_factory=Processes)

    @property
    def devices(self) -> int | None:
        """The value of `--devices` to store with the run."""
        return None if self.mesh is None else self.mesh.size


ALONE = Launch()


def start(flags: ProcessFlags, devices: int | None) -> Launch:
    """Joins the other processes, if there are any. Call it before anything starts JAX's backend."""
    place = place_of(flags, devices, os.environ)
    if place.total == 1 and flags.num_processes is None and (tasks := slurm_tasks(os.environ)) > 1:
        _progress.say(f"Each of Slurm's {tasks} tasks runs alone. Give --devices to make them one job.")
    share = devices and devices // place.total
    if share and share > max(1, jax.config.jax_num_cpu_devices):
        # If JAX has started already, the devices that it has may still be enough.
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", min(share, _MOST_SIMULATED))
    if place.total == 1 and (share or 1) == 1:
        return ALONE
    if place.total > 1:
        _join(place, flags, share)
    held = collections.defaultdict(list)
    for device in jax.devices():
        held[device.process_index].append(device)
    counts = [len(held[process]) for process in range(place.total)]
    if len(set(counts)) > 1:
        raise InputError(
            f"The processes have {', '.join(map(str, counts))} devices. Give all the same --devices, and "
            "show each equally many."
        )
    processes = Processes(place.number, place.total)
    processes.agree({"--devices": devices, "The version of jax": jax.__version__})
    if share and share > counts[0]:
        raise InputError(
            f"--devices is {devices}, and JAX has {sum(counts)} ({held[0][0].device_kind}). Give fewer, "
            f"or simulate up to {_MOST_SIMULATED} in a new process with JAX_PLATFORMS=cpu."
        )
    chosen = [device for process in range(place.total) for device in held[process][:share]]
    return Launch(Mesh(np.array(chosen), (AXIS,), axis_types=(AxisType.Auto,)), processes)


def _join(place: Place, flags: ProcessFlags, share: int | None) -> None:
    global _has_joined
    coordinator = place.coordinator or slurm_coordinator(os.environ)
    bind = None
    if place.number:
        _progress.keep_quiet()
    else:
        bind = bind_address(coordinator, os.environ)
        _progress.say(f"Waiting at {bind} up to {flags.join_timeout} s for {place.total} processes to join")
        if is_loopback(bind) and not is_loopback(coordinator):
            _check_reach(coordinator, bind, place)
    # JAX's preemption service swallows SIGTERM, in the hope that the program asks it about preemptions.
    jax.config.update("jax_enable_preemption_service", False)
    # Gloo matches collectives by their program's fingerprint, which covers the source lines that traced it.
    # Processes that were started or installed differently would wait for each other.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    try:
        jax.distributed.initialize(
            coordinator,
            place.total,
            place.number,
            local_device_ids=slurm_gpus(share or 1, os.environ) if place.in_slurm else None,
            cluster_detection_method="slurm" if place.in_slurm else "deactivate",
            initialization_timeout=flags.join_timeout,
            heartbeat_timeout_seconds=flags.peer_timeout,
            coordinator_bind_address=bind,
        )
    except RuntimeError as error:
        raise ConnectionError(f"Process {place.number} could not join the others: {error}") from error
    _has_joined = True
    # Gloo and NCCL write to descriptor 1, which is for the results alone.
    sys.stdout.flush()
    sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors)
    os.dup2(2, 1)


def _check_reach(coordinator: str, bind: str, place: Place) -> None:
    """Many systems resolve their own name to loopback, which serves a job on one machine and no other."""
    cause = (
        f"The coordinator {coordinator} resolves to {bind}, which no other machine reaches. For a job on "
        "several, give --coordinator an IP address of the machine of process 0."
    )
    if place.in_slurm and os.environ.get("SLURM_STEP_NUM_NODES", "1") != "1":
        raise InputError(cause)
    _progress.say(cause)


def has_joined() -> bool:
    return _has_joined


def leave(status: int, *, is_crash: bool) -> None:
    """Ends the process if it has joined others, and otherwise returns.

    JAX's own farewell waits for all, and aborts if one is dead. After an error, the others may be waiting for
    this process in a collective, from which only its end frees them. But the end of process 0 aborts them, so
    it leaves those that failed with it a moment to say why.
    """
    if not _has_joined:
        return

    def farewell() -> None:
        with contextlib.suppress(RuntimeError):
            jax.distributed.shutdown()

    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    if not is_crash:
        thread = threading.Thread(target=farewell, daemon=True)
        thread.start()
        thread.join(_REFUSAL_SECONDS if status > 1 else None)
    elif not _progress.is_quiet():
        time.sleep(_CRASH_SECONDS)
    os._exit(status)
