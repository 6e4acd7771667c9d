"""Has a child process partition a lowered program, so that a crash of the compiler ends only the child.

The child gives it to XLA's CPU compiler for the mesh's number of devices, and stops once the SPMD partitioner
has run. That program still has the types as written. The finished CPU program widens bfloat16 to float32, so
neither it nor its cost and memory analyses are used. Only text crosses to the child, so the user's function
may be any closure, and its module is not imported again.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from jaxfront._core._errors import InputError
from jaxfront._io.store._atomic import writing_to

_CHILD = Path(__file__).with_name("_partition_child.py")
_NATIVE_FRAME = re.compile(r"\s+@\s+0x|\*\*\* ")


def partition(stablehlo: str, devices: int) -> str:
    """Returns one device's program, as HLO text."""
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
        "TF_CPP_MIN_LOG_LEVEL": "2",
    }
    # Flags for a GPU's plugin would be unknown there, and those for dumps would move ours.
    environment.pop("XLA_FLAGS", None)
    # Not by JAX's flag, which newer versions keep and ignore.
    partitioner = "gspmd" if "mhlo.sharding" in stablehlo and "sdy.mesh" not in stablehlo else "shardy"
    with tempfile.TemporaryDirectory(prefix="jaxfront-plan-") as name:
        folder = Path(name)
        with writing_to(folder):
            (folder / "program.mlir").write_text(stablehlo, encoding="utf-8")
        command = [sys.executable, "-P", str(_CHILD), name, str(devices), partitioner]
        child = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
        if (folder / "partitioned.hlo").exists():
            return (folder / "partitioned.hlo").read_text(encoding="utf-8", errors="replace")
        if (folder / "error.txt").exists():
            cause = one_line((folder / "error.txt").read_text(encoding="utf-8"))
            raise InputError(f"XLA cannot partition the function for {devices} devices: {cause}")
    raise _crash(child)


def one_line(message: str) -> str:
    """A compiler's message as one sentence of ours."""
    words = " ".join(message.split())
    return (words if len(words) <= 600 else words[:600] + " ..").removesuffix(".") + "."


def _crash(child: subprocess.CompletedProcess[bytes]) -> ChildProcessError:
    ending = f"by signal {-child.returncode}" if child.returncode < 0 else f"with status {child.returncode}"
    # A native stack's frames would crowd out the cause, which comes before them.
    lines = child.stderr.decode(errors="replace").splitlines()
    output = " ".join(line for line in lines if not _NATIVE_FRAME.match(line)).strip()[-2000:]
    return ChildProcessError(
        f"The process that partitions the function ended {ending}. It printed: "
        f"{output or 'nothing, as when memory runs out'}"
    )
