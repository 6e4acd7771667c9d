"""A script: has XLA's CPU compiler partition FOLDER/program.mlir, and leaves FOLDER/partitioned.hlo.

    python _partition_child.py FOLDER DEVICES shardy|gspmd

It imports only jaxlib, which takes a third of JAX's time. It ends as soon as the partitioner has run: the
later passes take far longer, make the program a CPU's, and fail on an accelerator's custom calls.
"""

import os
import pathlib
import re
import sys
import threading
from typing import Any

import numpy as np
from jaxlib import xla_client


def _unconstrained(program: str) -> tuple[list[bool], list[bool]]:
    """Which parameters and results have no sharding. GSPMD would split replicated ones too, if let."""
    signature = program.partition(" @main(")[2].partition("\n")[0]
    parameters, results = (
        ["mhlo.sharding" not in part for part in re.split(r"tensor<|!stablehlo\.token", side)[1:]]
        for side in signature.partition(") -> ")[::2]
    )
    return parameters or [False], results or [False]


def _compile(folder: pathlib.Path, devices: int, partitioner: str) -> None:
    program = (folder / "program.mlir").read_text(encoding="utf-8")
    options = xla_client.CompileOptions()
    options.num_partitions = devices
    # Offsets and trip counts are read from constants.
    options.env_option_overrides = [("xla_dump_large_constants", True)]
    build = options.executable_build_options
    build.use_spmd_partitioning = True
    build.use_shardy_partitioner = partitioner == "shardy"
    parameters, results = ([True], [True]) if partitioner == "shardy" else _unconstrained(program)
    build.allow_spmd_sharding_propagation_to_parameters = parameters
    build.allow_spmd_sharding_propagation_to_output = results
    # Nothing runs, so one device can stand for all. A client starts several threads for each that it has.
    build.device_assignment = xla_client.DeviceAssignment.create(np.zeros((1, devices), np.int32))
    build.debug_options.xla_dump_to = str(folder / "dump")
    build.debug_options.xla_dump_hlo_as_text = True
    build.debug_options.xla_dump_hlo_pass_re = "^(spmd-partitioning|sharding-remover)$"
    client: Any = xla_client.make_cpu_client(num_devices=1)
    try:
        client.compile_and_load(program, xla_client.DeviceList(tuple(client.devices()) * devices), options)
    except Exception as error:
        (folder / "error.txt").write_text(str(error), encoding="utf-8")


def _finished_dump(folder: pathlib.Path) -> pathlib.Path | None:
    for name in ("spmd-partitioning", "sharding-remover"):
        for path in folder.glob(f"dump/*.after_{name}.*.txt"):
            if b"\n}\n" in path.read_bytes().partition(b"\nENTRY ")[2]:
                return path
    return None


def _main(folder: pathlib.Path, devices: int, partitioner: str) -> None:
    compiler = threading.Thread(target=_compile, args=(folder, devices, partitioner), daemon=True)
    compiler.start()
    while True:
        compiler.join(0.02)
        ended = not compiler.is_alive()
        if dump := _finished_dump(folder):
            dump.rename(folder / "partitioned.hlo")
        if dump or ended:
            sys.stderr.flush()
            os._exit(0 if dump else 1)


if __name__ == "__main__":
    _main(pathlib.Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
