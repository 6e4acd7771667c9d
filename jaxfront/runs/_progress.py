"""What a job says on standard error while it works."""

import sys
from typing import Any


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def progress(what: str, **options: Any) -> Any:
    """A tqdm bar, which redraws seldom when it goes to a file."""
    from tqdm import tqdm

    interval = 0.2 if sys.stderr.isatty() else 5
    return tqdm(desc=what, file=sys.stderr, mininterval=interval, dynamic_ncols=True, **options)
