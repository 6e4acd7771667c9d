"""A figure of an exact width: a legend, a grid of panels, and notes. Lengths are in points.

matplotlib's constrained layout places them all. It takes the figure's size as given, so the page then
corrects the height, to make the panels as tall as was asked.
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
_ROW_MARGIN = 32.0  # About what the ticks and labels of a row of panels take.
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
        self._columns = 1
        self._titles: dict[Axes, list[str]] = {}
        self._keys: dict[str, Artist] = {}
        self._notes: list[str] = []

    def panels(self, heights: Sequence[float], *, columns: int = 1) -> list[Axes]:
        """Call it once: a panel of each height, row by row. A row is as tall as its first panel."""
        self._row_heights = heights[::columns]
        self._columns = columns
        grid = self._figure.add_gridspec(len(self._row_heights), columns, height_ratios=self._row_heights)
        panels = [self._figure.add_subplot(grid[index]) for index in range(len(heights))]
        for axes in panels:
            linear_axis(axes.xaxis)
            linear_axis(axes.yaxis)
            axes.spines[:].set_in_layout(False)  # They are slow to measure, and lie within the padding.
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
        figure = self._figure
        figure.align_ylabels([axes for axes in figure.axes if axes.get_ylabel()])
        self._add_legend()
        notes = fitted(" ".join(self._notes), self.width - 2 * _EDGE, SMALL_POINTS, 8)
        footer = figure.supxlabel(
            notes, x=_EDGE / self.width, ha="left", size=SMALL_POINTS, color=GREY, linespacing=_LEADING
        )
        footer.set_in_layout(bool(notes))
        self._wrap_titles()
        self._solve(footer)
        if self._wrap_titles():  # The panels' widths are known only now.
            self._solve(footer)
        self._fit_height()
        footer.set_y(_EDGE / _INCH / figure.get_figheight())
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

    def _wrap_titles(self) -> bool:
        """Fits each to its panel's present width. Returns whether any changed."""
        has_changed = False
        for axes, parts in self._titles.items():
            width = axes.get_position().width * self.width
            lines = "\n".join(fitted(part, width, TEXT_POINTS, 3) for part in parts)
            has_changed |= lines != axes.get_title("left")
            axes.set_title(lines, loc="left", linespacing=_LEADING)
        return has_changed

    def _solve(self, footer: Artist) -> None:
        """At about the right height, since how far a tick's label juts out of its panel depends on that."""
        from matplotlib.layout_engine import ConstrainedLayoutEngine

        figure = self._figure
        rows = len(self._row_heights)
        title_lines = max(len(axes.get_title("left").splitlines()) for axes in figure.axes)
        margins = rows * (_ROW_MARGIN + title_lines * _LEADING * TEXT_POINTS)
        other_pixels = sum(artist.get_window_extent().height for artist in [*figure.legends, footer])
        figure.set_figheight((sum(self._row_heights) + margins) / _INCH + other_pixels / DPI)
        pad = _EDGE / _INCH
        ConstrainedLayoutEngine(w_pad=pad, h_pad=pad, wspace=0, hspace=0).execute(figure)

    def _fit_height(self) -> None:
        """Gives each row its height, and keeps the margins. That takes far less time than solving again.

        Edges go to whole pixels, or the solver's last digits, which differ by process, would reach the PDF.
        """
        from matplotlib.transforms import Bbox

        figure = self._figure
        rows = [
            figure.axes[start : start + self._columns] for start in range(0, len(figure.axes), self._columns)
        ]
        boxes: dict[Axes, tuple[float, ...]] = {}
        excess = 0.0  # That of the rows so far, from the bottom.
        for row, height in reversed(list(zip(rows, self._row_heights, strict=True))):
            bottom = row[0].bbox.y0 - excess
            top = bottom + height * DPI / _INCH
            excess = row[0].bbox.y1 - top
            boxes |= {axes: (axes.bbox.x0, bottom, axes.bbox.x1, top) for axes in row}
        # The PNG's height is rounded down.
        figure.set_figheight((_whole_pixels(figure.bbox.height - excess) + 1e-6) / DPI)
        for axes, edges in boxes.items():
            box = Bbox.from_extents(*map(_whole_pixels, edges))
            axes.set_position(box.transformed(figure.transFigure.inverted()))


def _whole_pixels(length: float) -> int:
    """Rounds twice, so that a length of a half goes the same way whatever its last digits."""
    return round(round(length, 6))
