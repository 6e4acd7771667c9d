"""The look that all figures share, and the only module that loads matplotlib's settings."""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Any, Final, Literal, TypedDict


class LineLook(TypedDict, total=False):
    """Keywords of matplotlib's lines."""

    color: str
    linestyle: Literal["solid", "none"] | tuple[float, tuple[float, ...]]
    linewidth: float
    marker: str
    markersize: float
    markerfacecolor: str
    markeredgecolor: str
    markeredgewidth: float


class AreaLook(TypedDict, total=False):
    """Keywords of matplotlib's patches."""

    facecolor: str
    edgecolor: str
    linewidth: float
    hatch: str
    alpha: float


# Both come with matplotlib. The first matches the Times of most papers, and the second has more scripts.
FONTS = ["STIXGeneral", "DejaVu Sans"]
TEXT_POINTS, TICK_POINTS, SMALL_POINTS = 8.0, 7.5, 7.0
DPI = 300
COLUMN_INCHES = 3.25  # That of MLSys and ICML.

# Okabe and Ito's colours, which stay apart under each kind of colour blindness.
BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"
BLACK, GREY, PALE = "#000000", "#555555", "#E4E4E4"
DASHED, DOTTED = (0, (3.5, 1.5)), (0, (1, 1.5))
HATCH = "////////"
GUIDE: LineLook = {"color": GREY, "linestyle": DOTTED, "linewidth": 0.7}

# The three lengths have no common factor, so no two of the first 60 series look alike, even in grey.
COLOURS = (BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY, BLACK)
_MARKERS = "os^DvPX<>*dp"
_DASHES: Final = ("solid", (0, (5, 1.2)), (0, (4, 1, 1, 1)), (0, (2, 1)), (0, (4, 1, 1, 1, 1, 1)))
MOST_SERIES = len(_MARKERS)  # In one figure, so that points alone tell them apart.

_SETTINGS = {
    "font.family": FONTS,
    "font.size": TEXT_POINTS,
    "text.parse_math": False,
    "text.hinting": "none",  # So text is as wide in the PDF as it was measured.
    "pdf.fonttype": 42,
    "figure.dpi": DPI,
    "axes.linewidth": 0.5,
    "axes.labelpad": 2.5,
    "axes.titlesize": TEXT_POINTS,
    "axes.titlepad": 4,
    "axes.titley": 1,  # Or matplotlib measures the ticks to place each title.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "grid.color": PALE,
    "grid.linewidth": 0.4,
    "lines.linewidth": 1.0,
    "lines.markersize": 3.2,
    "lines.markeredgewidth": 0.6,
    "lines.scale_dashes": False,
    "patch.linewidth": 0.5,
    "hatch.linewidth": 0.4,
    "legend.frameon": False,
    "legend.borderpad": 0,
    "legend.borderaxespad": 0.2,
    "legend.labelspacing": 0.25,
    "legend.columnspacing": 1.0,
    "legend.handlelength": 2.1,
    "legend.handletextpad": 0.4,
}
_TICK_SETTINGS = {
    "labelsize": TICK_POINTS,
    "major.size": 2.5,
    "major.width": 0.5,
    "major.pad": 2,
    "minor.size": 1.3,
    "minor.width": 0.3,
}
_SETTINGS |= {f"{axis}tick.{name}": value for axis in "xy" for name, value in _TICK_SETTINGS.items()}


def series(number: int) -> LineLook:
    """The look of a figure's first, second, ... series, from 0."""
    return {
        "color": COLOURS[number % len(COLOURS)],
        "marker": _MARKERS[number % len(_MARKERS)],
        "linestyle": _DASHES[number % len(_DASHES)],
    }


@contextlib.contextmanager
def styled() -> Iterator[None]:
    """Puts our settings in place of all of the user's, and theirs back afterwards."""
    # No backend is used, but the import fails on one that is not installed, as a notebook's child may have.
    backend = os.environ.pop("MPLBACKEND", None)
    # It warns of a home that is read-only and of the user's settings, and neither changes a figure.
    log = logging.getLogger("matplotlib")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        import matplotlib

        defaults: Any = {key: value for key, value in matplotlib.rcParamsDefault.items() if key != "backend"}
        with matplotlib.rc_context(defaults | _SETTINGS):
            yield
    finally:
        log.setLevel(level)
        if backend is not None:
            os.environ["MPLBACKEND"] = backend
