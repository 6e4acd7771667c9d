"""What a job says on standard error while it works."""

import sys
from typing import Any


def say(message: str) -> None:
    """Writes a line, above any progress bar."""
    if "tqdm" in sys.modules:
        sys.modules["tqdm"].tqdm.write(message, file=sys.stderr)
    else:
        print(message, file=sys.stderr)
    sys.stderr.flush()


def progress(what: str, **options: Any) -> Any:
    """A tqdm bar, which redraws seldom when it goes to a file."""
    from tqdm import tqdm

    interval = 0.2 if sys.stderr.isatty() else 5
    return tqdm(desc=what, file=sys.stderr, mininterval=interval, dynamic_ncols=True, **options)
