"""The XLA flags that the commands set, so that a run on a GPU repeats."""

import os
import re
from pathlib import Path

from jaxfront._core._errors import InputError

# Each flag, and a pattern for the user's flags that make the same choice. Every supported jaxlib must know
# these, since an unknown flag aborts the process.
_REPEATABLE = {
    # No atomic sums in scatters, products, convolutions and attention.
    "--xla_gpu_exclude_nondeterministic_ops=true": "xla_gpu_exclude_nondeterministic_ops",
    # No choice of kernels by timing them. Stored timings make the choice repeat too.
    "--xla_gpu_autotune_level=0": "xla_gpu_(autotune_level|(dump|load)_autotune_results_(to|from))",
}


def ask_for_repeatable_gpu_ops() -> None:
    """Adds to `XLA_FLAGS`, which XLA reads when its backend starts, what the user has not decided."""
    given = os.environ.get("XLA_FLAGS", "").strip()
    if given and not given.startswith("-"):  # XLA takes this for the name of a file of flags.
        try:
            given = " ".join(Path(given).read_text(encoding="utf-8").split("\n")).strip()
        except (OSError, UnicodeError) as error:
            raise InputError(
                f"XLA_FLAGS is {given!r}, neither flags nor a readable file; start each flag with --."
            ) from error
    missing = [flag for flag, choice in _REPEATABLE.items() if not re.search(rf"(^|\s)--{choice}\b", given)]
    os.environ["XLA_FLAGS"] = " ".join([given, *missing]).strip()
