"""`jaxfront replay`."""

import dataclasses
import hashlib
import os
import re
from typing import TYPE_CHECKING, Any

from jaxfront._core._errors import InputError
from jaxfront._run._calculation import Calculation, Findings, calculate
from jaxfront._run._command import Command, Outcome, WorkdirFlags
from jaxfront._run._progress import say
from jaxfront._run.options._flags import Role, ids_option, option, storable_delimiter
from jaxfront.pallas.cache._layout import POLICIES, WAYS

if TYPE_CHECKING:
    from jaxfront._jobs.replay._trace import Trace

_INTEGER_TYPES = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(WorkdirFlags):
    trace: str | None = option(
        None,
        Role.INPUT,
        "The ids in the order of their use: text, CSV, Parquet, .npy or raw integers, or a folder of such "
        "shards. It may be compressed with gzip, xz, bzip2 or zstd.",
    )
    cache_rows: str | None = option(
        None,
        Role.RESULT,
        f"Sizes, with commas between them, each rounded up to a multiple of {WAYS}. Default: five powers of "
        "two, up to half of the distinct ids.",
    )
    policy: str = option("decay,lru,lfu", Role.RESULT, "Eviction policies, with commas between them.")
    batch_size: int = option(1, Role.RESULT, "Requests in one lookup.", lower_bound=1)
    max_requests: int | None = option(
        None, Role.INPUT, "Replay only the start of the trace. Default: all of it.", lower_bound=1
    )

    id_column: str | None = option(None, Role.INPUT, "A name, or a position from 1. Default: a usual name.")
    ids: str | None = ids_option()
    delimiter: str | None = option(None, Role.INPUT, "Between a text's columns, or 'tab'. Default: detected.")
    encoding: str | None = option(None, Role.INPUT, "Of a text with no byte-order mark. Default: UTF-8.")
    header: bool | None = option(None, Role.INPUT, "Whether a text names its columns. Default: detected.")

    dtype: str | None = option(
        None, Role.INPUT, "Of raw integers. Default: detected.", enum_values=_INTEGER_TYPES
    )
    byte_order: str | None = option(
        None, Role.INPUT, "Of raw integers. Default: detected.", enum_values=["little", "big"]
    )


def _sizes(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(re.fullmatch(r"[1-9](_?[0-9]){0,17}", part) for part in parts):
        raise InputError(
            f"--cache_rows={text!r} is not a list of sizes. Give whole numbers above 0, with commas only "
            "between them, such as 8192,65536."
        )
    return [int(part) for part in parts]


def _could_be_one_size(text: str) -> bool:
    """As `65,536` could, and `128,256` could not."""
    is_grouped = re.fullmatch(r"[0-9]{1,3}(,[0-9]{3})+", text.strip())
    return bool(is_grouped) and any(size % (WAYS // 2) for size in _sizes(text))


def _as_flag(sizes: list[int]) -> str:
    text = ",".join(map(str, sizes))
    return text.replace(",", ", ") if _could_be_one_size(text) else text


def _policies(text: str) -> list[str]:
    names = [name.strip().lower() for name in text.split(",")]
    if unknown := [name for name in names if name not in POLICIES]:
        raise InputError(
            f"--policy names {unknown[0]!r}. Give some of {', '.join(POLICIES)}, with commas between them; "
            "the optimum is always shown."
        )
    return names


def _summary(results: dict[str, Any]) -> list[str]:
    rates: dict[int, dict[str, float]] = {}
    for row in results["results"]:
        rates.setdefault(row["cache_rows"], {})[row["policy"]] = row["hit_rate"]
    for row in results["results"]:
        rates[row["cache_rows"]]["optimum"] = row["optimal_hit_rate"]
    return [
        f"Trace     {results['trace']}",
        f"          {results['requests']:,} requests for {results['ids']:,} distinct ids, "
        f"in batches of {results['batch_size']:,}",
        f"Hit rate  of each batch's distinct ids, from a cold start; "
        f"{results['unlimited_hit_rate']:.4f} with room for every id",
        "",
        f"{'cache rows':>13}" + "".join(f"{name:>9}" for name in rates[results["cache_rows"]]),
        *(f"{size:>13,}" + "".join(f"{r:9.4f}" for r in row.values()) for size, row in rates.items()),
    ]


def _check(flags: Flags) -> tuple[list[int] | None, list[str]]:
    """Returns the sizes and the policies."""
    if not flags.trace:
        raise InputError("--trace is missing. Give a file of ids, such as --trace=ids.csv.")
    return None if flags.cache_rows is None else _sizes(flags.cache_rows), _policies(flags.policy)


def _checksum(trace: "Trace") -> str:
    digest = hashlib.sha256(len(trace.ids).to_bytes(8, "little"))
    digest.update(trace.ids.astype("<i8", order="C", copy=False).data)
    digest.update(trace.requests.astype("<i4", order="C", copy=False).data)
    return digest.hexdigest()


def _replayed(trace: "Trace", sizes: list[int] | None, policies: list[str], batch_size: int) -> Findings:
    from jaxfront.embedding._cache._replay import default_sizes, replay

    found = replay(trace, sizes or default_sizes(len(trace.ids)), policies, batch_size)
    rows = [
        {**dataclasses.asdict(one), "hit_rate": one.hit_rate, "optimal_hit_rate": one.optimal_hit_rate}
        for one in found
    ]
    results = {
        "trace": trace.source,
        "requests": len(trace.requests),
        "ids": len(trace.ids),
        "batch_size": batch_size,
        "unlimited_hit_rate": 1 - len(trace.ids) / (found[0].hits + found[0].misses),
        **rows[0],
        "results": rows,
    }
    return Findings(results, _summary(results))


def calculation(flags: Flags) -> Calculation:
    (sizes, policies), path = _check(flags), str(flags.trace)

    from jaxfront._jobs.replay._trace import TraceFormat, read_trace

    form = TraceFormat(**{name: getattr(flags, name) for name in TraceFormat._fields})
    trace = read_trace(path, form, flags.max_requests)
    for note in trace.notes:
        say(note)
    return Calculation(
        command="replay",
        options=dataclasses.replace(
            flags,
            trace=os.path.abspath(path),
            cache_rows=_as_flag(sizes) if sizes else None,
            policy=",".join(policies),
            delimiter=storable_delimiter(flags.delimiter),
        ),
        source=trace.source,
        sha256=lambda: _checksum(trace),
        run=lambda: _replayed(trace, sizes, policies, flags.batch_size),
    )


def _run(flags: Flags) -> Outcome:
    if flags.cache_rows and _could_be_one_size(flags.cache_rows):
        raise InputError(
            f"--cache_rows={flags.cache_rows} could be one size or several. Write one without commas, or "
            f"several with spaces too: --cache_rows='{flags.cache_rows.replace(',', ', ')}'."
        )
    return Outcome(*calculate(calculation(flags), flags.workdir)[:2])


COMMAND = Command(
    "replay",
    (),
    "Run a trace of ids through the table's cache, and give the hit rate by size and policy.",
    "jaxfront replay --trace=ids.csv --cache_rows=8192,65536 --policy=decay,lru --batch_size=4096",
    Flags,
    _run,
    _check,
)
