"""Runs a command in another process, or as a job of several on this machine's CPU."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from typing import IO

from jaxfront._core._errors import InputError
from jaxfront._run._outcome import BAD_INPUT, DIFFERENT

_RESULT_STATUSES = (0, DIFFERENT)
_GRACE_SECONDS = 15  # For the others to say why, once one has failed.


def start_command(
    arguments: Sequence[str], *, stdout: IO[bytes] | int, **variables: str
) -> subprocess.Popen[bytes]:
    """Starts this copy of jaxfront, with more `variables` in its environment."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path)), **variables}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "jaxfront", *arguments], env=environment, stdout=stdout
    )


def output_of(arguments: Sequence[str], count: int) -> str:
    """What process 0 prints. All write to this process's standard error."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        joining = [f"--coordinator=127.0.0.1:{free.getsockname()[1]}", f"--num_processes={count}"]
    with contextlib.ExitStack() as stack:
        output = stack.enter_context(tempfile.TemporaryFile())
        children = []
        for number in range(count):
            command = [*arguments, *joining, f"--process_id={number}"]
            children.append(stack.enter_context(start_command(command, stdout=output, JAX_PLATFORMS="cpu")))
            stack.callback(children[-1].kill)
        deadline = float("inf")
        while None in (statuses := [child.poll() for child in children]) and time.monotonic() < deadline:
            if set(statuses) - {None, *_RESULT_STATUSES}:
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            time.sleep(0.1)
        if BAD_INPUT in statuses:
            raise InputError(f"The {count} processes refused the job, for the reason above.")
        output.seek(0)
        if set(statuses) - set(_RESULT_STATUSES) or not (text := output.read().decode()):
            raise ChildProcessError(f"The {count} processes ended with the statuses {statuses}.")
        return text
