"""The options of `jaxfront replay`."""

import dataclasses
import os
import re
from typing import Self

from jaxfront._core._errors import InputError
from jaxfront._run.options._flags import Role, option, storable_delimiter
from jaxfront._run.options._shared import BUCKET_ROWS, POLICIES, WorkdirFlags, ids_option

_INTEGER_TYPES = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReplayOptions(WorkdirFlags):
    trace: str | None = option(
        None,
        Role.INPUT,
        "The ids in the order of their use: text, CSV, Parquet, .npy or raw integers, or a folder of such "
        "shards. It may be compressed with gzip, xz, bzip2 or zstd.",
        is_data=True,
    )
    cache_rows: str | None = option(
        None,
        Role.RESULT,
        f"Sizes, with commas between them, each rounded up to a multiple of {BUCKET_ROWS}. Default: five "
        "powers of two, up to half of the distinct ids.",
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

    @property
    def sizes(self) -> list[int] | None:
        return None if self.cache_rows is None else _sizes(self.cache_rows)

    @property
    def policies(self) -> list[str]:
        names = [name.strip().lower() for name in self.policy.split(",")]
        if unknown := [name for name in names if name not in POLICIES]:
            raise InputError(
                f"--policy names {unknown[0]!r}. Give some of {', '.join(POLICIES)}, with commas between "
                "them; the optimum is always shown."
            )
        return names

    def refuse_ambiguous_sizes(self) -> None:
        if self.cache_rows and _could_be_one_size(self.cache_rows):
            raise InputError(
                f"--cache_rows={self.cache_rows} could be one size or several. Write one without commas, or "
                f"several with spaces too: --cache_rows='{self.cache_rows.replace(',', ', ')}'."
            )

    def checked(self) -> Self:
        """Refuses what is missing or malformed, and spells the rest as a flagfile needs it."""
        if not self.trace:
            raise InputError("--trace is missing. Give a file of ids, such as --trace=ids.csv.")
        return dataclasses.replace(
            self,
            trace=os.path.abspath(self.trace),
            cache_rows=_as_flag(self.sizes) if self.sizes else None,
            policy=",".join(self.policies),
            delimiter=storable_delimiter(self.delimiter),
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
    return bool(is_grouped) and any(size % (BUCKET_ROWS // 2) for size in _sizes(text))


def _as_flag(sizes: list[int]) -> str:
    text = ",".join(map(str, sizes))
    return text.replace(",", ", ") if _could_be_one_size(text) else text
