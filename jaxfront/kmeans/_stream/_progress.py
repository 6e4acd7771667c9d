"""The progress bar."""

import sys
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tqdm import tqdm

_TERMINAL_INTERVAL_SECONDS = 0.2
_LOG_INTERVAL_SECONDS = 5


class Progress:
    """One bar on standard error, which each sweep starts anew. Any thread may advance it."""

    def __init__(self, shown: bool) -> None:
        self._shown = shown
        self._bar: tqdm | None = None

    def begin(self, title: str, total: int, unit: str) -> None:
        if self._bar is not None:
            self._bar.desc = title
            self._bar.unit = unit
            self._bar.reset(total)
        elif self._shown:
            self._bar = _new_bar(title, total, unit)

    def advance(self, count: int) -> None:
        if self._bar is not None:
            self._bar.update(count)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _new_bar(title: str, total: int, unit: str) -> "tqdm":
    from tqdm import tqdm

    interval_seconds = _TERMINAL_INTERVAL_SECONDS if sys.stderr.isatty() else _LOG_INTERVAL_SECONDS

    class Bar(tqdm):
        monitor_interval = 0  # tqdm's monitor thread would outlive the call.
        due = 0.0

        def refresh(self, *args: object, **kwargs: object) -> None:
            """Waits until it is due even after a reset, so that quick sweeps flood no log."""
            if time.monotonic() >= self.due:
                self.due = time.monotonic() + interval_seconds
                super().refresh(*args, **kwargs)

    return Bar(
        desc=title,
        total=total,
        unit=unit,
        file=sys.stderr,
        mininterval=0,
        miniters=0,
        smoothing=0,
        unit_scale=True,
        dynamic_ncols=True,
    )
