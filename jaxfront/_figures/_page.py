"""A figure of an exact width: a legend, a grid of panels, and notes. Lengths are in points.

matplotlib's constrained layout places them all. It takes the figure's size as given, so the page then changes
the height until the panels are as tall as was asked.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Unpack

from jaxfront._figures._axis import linear_axis
from jaxfront._figures._style import DPI, GREY, SMALL_POINTS, TEXT_POINTS, AreaLook, LineLook
from jaxfront._figures._text import fitted

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_INCH = 72
_EDGE = 2.0  # Round the page, and round each panel.
_HANDLE = 22.0  # A legend's sample, with the space after it.
_MOST_KEYS, _MOST_LEGEND_COLUMNS = 24, 6
_SPARE_INCHES = 20  # Room for any legend, titles and notes, before the height is known.
_LEADING = 1.1


class Page:
    """Use it inside `styled()`. Its methods take anyone's text, and fit it to the page."""

    def __init__(self, inches: float) -> None:
        from matplotlib.backends.backend_agg import FigureCanvasAgg
        from matplotlib.figure import Figure

        self.width = inches * _INCH
        self._figure = Figure((inches, 1))
        FigureCanvasAgg(self._figure)
        self._row_heights: Sequence[float] = []
        self._titles: dict[Axes, list[str]] = {}
        self._keys: dict[str, Artist] = {}
        self._notes: list[str] = []

    def panels(self, heights: Sequence[float], *, columns: int = 1) -> list[Axes]:
        """Call it once: a panel of each height, row by row. A row is as tall as its first panel."""
        self._row_heights = heights[::columns]
        grid = self._figure.add_gridspec(len(self._row_heights), columns, height_ratios=self._row_heights)
        panels = [self._figure.add_subplot(grid[index]) for index in range(len(heights))]
        for axes in panels:
            linear_axis(axes.xaxis)
            linear_axis(axes.yaxis)
        return panels

    def title(self, axes: Axes, *parts: str) -> None:
        """Each part that is not empty starts a line."""
        self._titles[axes] = [part for part in parts if part]

    def line_key(self, label: str, **look: Unpack[LineLook]) -> None:
        """Adds a line to the legend, unless it has this label already."""
        from matplotlib.lines import Line2D

        self._keys.setdefault(label, Line2D([], [], **look))

    def area_key(self, label: str, **look: Unpack[AreaLook]) -> None:
        """Adds a patch to the legend, unless it has this label already."""
        from matplotlib.patches import Patch

        self._keys.setdefault(label, Patch(**look))

    def note(self, sentence: str) -> None:
        """Says under the panels what a reader must know, wherever the figure ends up."""
        if sentence not in self._notes:
            self._notes.append(sentence)

    def laid_out(self) -> Figure:
        """Call it once, when all is drawn."""
        from matplotlib.layout_engine import ConstrainedLayoutEngine

        figure = self._figure
        layout = ConstrainedLayoutEngine(w_pad=_EDGE / _INCH, h_pad=_EDGE / _INCH, wspace=0, hspace=0)
        figure.set_figheight(sum(self._row_heights) / _INCH + _SPARE_INCHES)
        self._add_legend()
        self._add_notes()
        figure.align_ylabels()
        self._wrap_titles()
        layout.execute(figure)
        if self._wrap_titles():  # The panels' widths are known only now.
            layout.execute(figure)
        self._fit_height()
        layout.execute(figure)
        self._round_to_pixels()
        return figure

    def _add_legend(self) -> None:
        """In as few rows as fit."""
        if (omitted := len(self._keys) - _MOST_KEYS) > 0:
            self.note(f"The legend omits {omitted:,} more; the CSV names all.")
        room = self.width - 2 * _EDGE - _HANDLE
        names: list[str] = []
        for number, label in enumerate(list(self._keys)[:_MOST_KEYS], 1):
            name = fitted(label, room, TEXT_POINTS, 2)
            names.append(fitted(f"{label} [{number}]", room, TEXT_POINTS, 2) if name in names else name)
        handles = list(self._keys.values())[:_MOST_KEYS]
        choices = {min(-(-len(names) // rows), _MOST_LEGEND_COLUMNS) for rows in range(1, len(names) + 1)}
        for columns in sorted(choices, reverse=True):
            legend = self._figure.legend(handles, names, loc="outside upper center", ncols=columns)
            if columns == 1 or legend.get_window_extent().width * _INCH / DPI <= self.width - 2 * _EDGE:
                for text in legend.get_texts():
                    text.set_linespacing(_LEADING)
                return
            legend.remove()

    def _add_notes(self) -> None:
        if self._notes:
            words = fitted(" ".join(self._notes), self.width - 2 * _EDGE, SMALL_POINTS, 8)
            left = _EDGE / self.width
            self._figure.supxlabel(
                words, x=left, ha="left", size=SMALL_POINTS, color=GREY, linespacing=_LEADING
            )

    def _wrap_titles(self) -> bool:
        """Fits each to its panel's present width. Returns whether any changed."""
        has_changed = False
        for axes, parts in self._titles.items():
            width = axes.get_position().width * self.width
            lines = "\n".join(fitted(part, width, TEXT_POINTS, 3) for part in parts)
            has_changed |= lines != axes.get_title("left")
            axes.set_title(lines, loc="left", linespacing=_LEADING)
        return has_changed

    def _fit_height(self) -> None:
        """Takes away what the panels have in excess. All are too tall by the same factor."""
        factor = self._figure.axes[0].bbox.height * _INCH / DPI / self._row_heights[0]
        excess_inches = (factor - 1) * sum(self._row_heights) / _INCH
        pixels = _whole_pixels((self._figure.get_figheight() - excess_inches) * DPI)
        self._figure.set_figheight((pixels + 1e-6) / DPI)  # The PNG's height is rounded down.

    def _round_to_pixels(self) -> None:
        """The solver's last digits differ between processes, and would reach the PDF's bytes."""
        from matplotlib.transforms import Bbox

        for axes in self._figure.axes:
            corners = [_whole_pixels(edge) for edge in axes.bbox.extents]
            axes.set_position(Bbox.from_extents(*corners).transformed(self._figure.transFigure.inverted()))


def _whole_pixels(length: float) -> int:
    """Rounds twice, so that a length of a half goes the same way whatever its last digits."""
    return round(round(length, 6))
