"""What a job says on standard error while it works."""

import sys
from typing import TYPE_CHECKING, NoReturn

from jaxfront._core._printable import printable

if TYPE_CHECKING:
    from tqdm import tqdm

_is_quiet = False


def keep_quiet() -> None:
    """Leaves progress and results to process 0, which would say the same."""
    global _is_quiet
    _is_quiet = True


def is_quiet() -> bool:
    return _is_quiet


def say(message: str, *, always: bool = False) -> None:
    """Writes one line, above any progress bar. `always` is for what may concern this process alone."""
    if _is_quiet and not always:
        return
    if "tqdm" in sys.modules:
        sys.modules["tqdm"].tqdm.write(printable(message), file=sys.stderr)
    else:
        print(printable(message), file=sys.stderr)
    sys.stderr.flush()


def progress(what: str, **options: str | float | None) -> "tqdm[NoReturn]":
    """A bar with tqdm's `options`, which redraws seldom when it goes to a file."""
    from tqdm import tqdm

    interval = 0.2 if sys.stderr.isatty() else 5
    return tqdm(
        desc=printable(what),
        file=sys.stderr,
        mininterval=interval,
        dynamic_ncols=True,
        disable=_is_quiet,
        **options,
    )
