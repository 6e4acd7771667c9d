"""A figure of an exact width: a legend, rows of panels, and notes. Lengths are in points.

It is laid out here, since matplotlib's constraint solver cannot let the height follow from the content.
"""

import io
import math
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxfront._figures._style import DPI, GREY, SMALL_POINTS, TEXT_POINTS
from jaxfront._figures._text import fitted

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_INCH = 72
_EDGE, _GAP = 1.5, 5.0
_HANDLE = 22.0  # A legend's sample, with the space after it.
_MOST_KEYS = 24
_LEADING = 1.1


class _Panel(NamedTuple):
    axes: "Axes"
    title: tuple[str, ...]
    height: float
    column: int
    columns: int


class _Margins(NamedTuple):
    """How far a panel's labels reach beyond it."""

    left: float
    right: float
    top: float
    bottom: float


class Page:
    """Use it inside `styled()`. Its methods take anyone's text; text put on the axes must be `fitted`."""

    def __init__(self, inches: float) -> None:
        from matplotlib.backends.backend_agg import FigureCanvasAgg
        from matplotlib.figure import Figure

        self.width = inches * _INCH
        self._figure = Figure((inches, 1))
        self._renderer = FigureCanvasAgg(self._figure).get_renderer()
        self._rows: list[list[_Panel]] = []
        self._keys: dict[str, Any] = {}
        self._notes: dict[str, None] = {}

    def panel(self, *title: str, height: float, columns: int = 1) -> "Axes":
        """The next panel, in a grid of so many columns. Each part of its title starts a line."""
        if not self._rows or len(self._rows[-1]) == self._rows[-1][0].columns:
            self._rows.append([])
        axes = self._figure.add_axes((0, 0, 1, 1))
        self._rows[-1].append(_Panel(axes, tuple(filter(None, title)), height, len(self._rows[-1]), columns))
        return axes

    def line_key(self, label: str, **look: Any) -> None:
        from matplotlib.lines import Line2D

        self._keys.setdefault(label, Line2D([], [], **look))

    def area_key(self, label: str, **look: Any) -> None:
        from matplotlib.patches import Patch

        self._keys.setdefault(label, Patch(**look))

    def note(self, sentence: str) -> None:
        """Says under the panels what a reader must know, wherever the figure ends up."""
        self._notes[sentence] = None

    def laid_out(self) -> "Figure":
        """Call it once, when all is drawn."""
        spans = self._spans()
        self._align_labels()
        legend, depth = self._legend(), _EDGE
        if legend:
            depth += self._height(legend) + _GAP
        texts = []
        tops: dict[Axes, float] = {}
        for row in self._rows:
            titles = [self._title(panel, spans[panel.axes][0]) for panel in row if panel.title]
            margins = [self._margins(panel.axes) for panel in row]
            depth += max((self._height(title) + 2 for title in titles), default=0)
            texts += [(title, depth - 2 - self._height(title)) for title in titles]
            depth += max(margin.top for margin in margins)
            tops |= {panel.axes: depth for panel in row}
            depth += row[0].height + max(margin.bottom for margin in margins) + _GAP
        if self._notes:
            words = fitted(" ".join(self._notes), self.width - 2 * _EDGE, SMALL_POINTS, 8)
            note = self._text(_EDGE, words, size=SMALL_POINTS, color=GREY)
            texts.append((note, depth - 2))
            depth += self._height(note) + _GAP - 2

        pixel = _INCH / DPI
        height = (math.ceil((depth - _GAP + _EDGE) / pixel) + 1e-6) * pixel
        self._figure.set_figheight(height / _INCH)
        for row in self._rows:
            for panel in row:
                self._place(panel, *spans[panel.axes], height - tops[panel.axes] - panel.height)
        for text, top in texts:
            text.set_y(1 - top / height)
        if legend:
            legend.set_bbox_to_anchor((0.5, 1 - _EDGE / height))
        return self._figure

    def _spans(self) -> dict["Axes", tuple[float, float]]:
        """Each panel's left and right edge. Those of a column are aligned, and all columns equally wide."""
        panels = [panel for row in self._rows for panel in row]
        columns = panels[0].columns
        edges = [(0.0, self.width / columns)] * columns
        for _ in range(2):  # How far a tick's label juts out depends on the panel's width.
            lefts, rights = [0.0] * columns, [0.0] * columns
            for panel in panels:
                self._place(panel, *edges[panel.column], 0)
                margins = self._margins(panel.axes)
                lefts[panel.column] = max(lefts[panel.column], margins.left)
                rights[panel.column] = max(rights[panel.column], margins.right)
            each = (self.width - 2 * _EDGE - (columns - 1) * _GAP - sum(lefts) - sum(rights)) / columns
            edges, start = [], _EDGE
            for left, right in zip(lefts, rights, strict=True):
                edges.append((start + left, start + left + each))
                start += left + each + right + _GAP
        for panel in panels:
            self._place(panel, *edges[panel.column], 0)
        return {panel.axes: edges[panel.column] for panel in panels}

    def _align_labels(self) -> None:
        """Moves the labels of the first column's vertical axes as far out as the farthest."""
        labelled = [row[0].axes for row in self._rows if row[0].axes.get_ylabel()]
        for axes in labelled:
            axes.yaxis.get_tightbbox(self._renderer)  # Puts its label in place.
        farthest = min((axes.yaxis.label.get_position()[0] for axes in labelled), default=0)
        for axes in labelled:
            axes.yaxis.set_label_coords((farthest - axes.bbox.x0) / axes.bbox.width, 0.5)

    def _place(self, panel: _Panel, left: float, right: float, bottom: float) -> None:
        width, height = self.width, self._figure.get_figheight() * _INCH
        panel.axes.set_position(
            (left / width, bottom / height, (right - left) / width, panel.height / height)
        )

    def _margins(self, axes: "Axes") -> _Margins:
        inner, outer = axes.get_window_extent(), axes.get_tightbbox(self._renderer)
        assert outer is not None
        reaches = inner.x0 - outer.x0, outer.x1 - inner.x1, outer.y1 - inner.y1, inner.y0 - outer.y0
        return _Margins(*(round(max(reach, 0) * _INCH / DPI, 2) for reach in reaches))

    def _height(self, artist: Any) -> float:
        return round(artist.get_window_extent(self._renderer).height * _INCH / DPI, 2)

    def _text(self, left: float, words: str, **look: Any) -> Any:
        return self._figure.text(left / self.width, 0, words, va="top", linespacing=_LEADING, **look)

    def _title(self, panel: _Panel, left: float) -> Any:
        right = self.width - _EDGE
        if panel.column < panel.columns - 1:
            right = panel.axes.get_position().x1 * self.width + _GAP
        return self._text(left, "\n".join(fitted(part, right - left, TEXT_POINTS, 3) for part in panel.title))

    def _legend(self) -> Any:
        """In as few rows as fit, to be read across."""
        if not self._keys:
            return None
        if (extra := len(self._keys) - _MOST_KEYS) > 0:
            self.note(f"The legend omits {extra:,} more; the CSV names all.")
        handles = list(self._keys.values())
        names: list[str] = []
        for label in list(self._keys)[:_MOST_KEYS]:
            name = fitted(label, self.width - 2 * _EDGE - _HANDLE, TEXT_POINTS, 2)
            if name in names:
                name = fitted(f"{label} [{len(names) + 1}]", self.width - 2 * _EDGE - _HANDLE, TEXT_POINTS, 2)
            names.append(name)
        for columns in sorted({min(-(-len(names) // rows), 6) for rows in range(1, len(names) + 1)})[::-1]:
            order = sorted(range(len(names)), key=lambda index: index % columns)
            legend = self._figure.legend(
                [handles[i] for i in order], [names[i] for i in order], loc="upper center", ncols=columns
            )
            if columns == 1 or legend.get_window_extent(self._renderer).width <= self._figure.bbox.width - 12:
                break
            legend.remove()
        for text in legend.get_texts():
            text.set_linespacing(_LEADING)
        return legend


def encoded(figure: "Figure", name: str) -> dict[str, bytes]:
    """The files' contents by their suffixes. Neither holds a date."""
    metadata: dict[str, Any] = {
        "pdf": {"Title": name, "Creator": "jaxfront", "CreationDate": None},
        "png": {"Software": "jaxfront"},
    }
    files = {suffix: io.BytesIO() for suffix in metadata}
    for suffix, file in files.items():
        figure.savefig(file, format=suffix, metadata=metadata[suffix])
    return {suffix: file.getvalue() for suffix, file in files.items()}
