"""Reads the JSON that nccl-tests writes with -J."""

import json
import re

from jaxfront._core._errors import InputError
from jaxfront._core._types import Json
from jaxfront.cost._collectives._measurement import Measurement
from jaxfront.cost._collectives.readers._nccl_run import (
    LAUNCH_TIMES,
    WRONG_VALUES,
    Rank,
    Row,
    Run,
    measurements_of,
)
from jaxfront.cost._collectives.readers._source import PrintedFormat, Source

_PROGRAM = re.compile(r"([a-z_]+)_perf(?:_mpi)?(?:\.exe)?$")
_MOST_LOCAL_DEVICES = 1024  # So that a damaged count is refused at once.


def _is_json(text: str) -> bool:
    return re.match(r'[\s\[]*\{\s*"', text) is not None


def _read(text: str, source: Source) -> list[Measurement]:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"this is not one whole JSON document ({error}); give that of one finished run of nccl-tests, or "
            "its printed table."
        ) from None
    try:
        run = _run(document)
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(
            f"this JSON is not as nccl-tests writes it with -J ({error!r}); give the table that the test "
            "prints, or one with the columns op, nbytes, devices and seconds."
        ) from None
    return measurements_of([run], source)


def _run(document: Json) -> Run:
    config = document["config"]
    run = Run(local_devices=int(config["nthreads"]) * int(config["ngpus"]))
    if program := _PROGRAM.search((document.get("args") or [""])[0]):
        run.program = program[1]
    run.ranks = _ranks(config.get("devices", ()), run.local_devices or 1)
    run.rows = [_row(result, run) for result in document["results"]]
    if not run.rows:
        raise InputError("this run of nccl-tests has no results; give one that got that far.")
    if int(document.get("out_of_bounds", {}).get("count", 0)):
        run.faults.append(WRONG_VALUES)
    return run


def _ranks(devices: list[Json], local_devices: int) -> dict[int, Rank]:
    """The file lists only the first device of each process. The others have the numbers that follow."""
    listed = {int(device["rank"]): device for device in devices}
    ranks = {}
    for first, device in listed.items():
        for offset in range(min(local_devices, _MOST_LOCAL_DEVICES)):
            if offset and first + offset in listed:
                break
            ranks[first + offset] = Rank(
                group=int(device.get("group", 0)),
                host=str(device["hostname"]),
                device=int(device["device"]) + offset,
                bus=str(device.get("device_hex", "")),
                kind=str(device.get("device_info", "")).strip(),
            )
    return ranks


def _row(result: Json, run: Run) -> Row:
    timing = result.get("out_of_place") or result["in_place"]
    if "cpu_time" in timing:
        run.faults.append(LAUNCH_TIMES)
    if float(timing.get("nwrong") or 0):
        run.faults.append(WRONG_VALUES)
    # A bandwidth that is no number is written as the text "nan".
    algbw, busbw = (float(timing[name]) if result["size"] else 0.0 for name in ("alg_bw", "bus_bw"))
    seconds = float(timing["cpu_time" if "cpu_time" in timing else "time"]) / 1e6
    return Row(int(result["size"]), int(result["count"]), str(result["type"]), {}, seconds, algbw, busbw)


FORMAT = PrintedFormat(recognises=_is_json, read=_read)
