"""Kinds of axis. matplotlib places the ticks, and `most` keeps them few enough not to touch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from jaxfront._figures._numbers import format_number
from jaxfront._figures._style import TICK_POINTS
from jaxfront._figures._text import fitted

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import XAxis, YAxis

_LARGEST_IN_FULL = 20_000
_LOG_MARGIN = 0.04  # As a share of the axis.


def linear_axis(axis: XAxis | YAxis, *, most: int = 5) -> None:
    """What a page's panels start with."""
    from matplotlib.ticker import MaxNLocator

    axis.set_major_locator(MaxNLocator(most, steps=[1, 2, 5, 10], min_n_ticks=1))
    axis.set_major_formatter("{x:z,.10g}")


def count_axis(axis: XAxis | YAxis, *, most: int = 7) -> None:
    """Whole numbers, with large ones written as "50k". Set the limits first."""
    from matplotlib.ticker import EngFormatter, MaxNLocator

    axis.set_major_locator(MaxNLocator(most, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    if max(axis.get_view_interval()) > _LARGEST_IN_FULL:
        axis.set_major_formatter(EngFormatter(sep=""))


def log_axis(
    axis: XAxis | YAxis,
    low: float,
    high: float,
    label: Callable[[float], str] = format_number,
    *,
    base: int = 10,
    most: int = 6,
) -> None:
    """Spans `low` to `high`, widened until it holds two powers of `base`, so that it has two labels."""
    from matplotlib.ticker import LogLocator, NullFormatter

    first, last = (round(math.log(limit, base), 9) for limit in (low, high))
    if math.floor(last) <= math.ceil(first):
        first, last = math.floor(first), math.ceil(last)
    if first == last:
        first, last = first - 1, last + 1
    margin = _LOG_MARGIN * (last - first)
    limits = base ** (first - margin), base ** (last + margin)
    axis.axes.set(**{f"{axis.axis_name}scale": "log", f"{axis.axis_name}lim": limits})
    axis.set_major_locator(LogLocator(base, numticks=most))
    axis.set_major_formatter(lambda value, _: label(value))
    axis.set_minor_formatter(NullFormatter())
    if base != 10:
        axis.minorticks_off()


def category_axis(axes: Axes, names: Sequence[str], *, width: float, every: int = 1) -> None:
    """Names the rows 0, 1, ... of the vertical axis with anyone's text, cut to `width` points."""
    shown = range(0, len(names), every)
    axes.set_yticks(shown, [fitted(names[row], width, TICK_POINTS) for row in shown])
    axes.tick_params(left=every > 1)
    axes.grid(False, axis="y")
