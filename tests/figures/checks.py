"""What a figure takes from its workdirs, and what its drawing says."""

import itertools
import warnings

import pytest

from jaxfront._figures import Page, style
from jaxfront._run.figures import Omissions
from tests.figures.workdirs import read

AWKWARD = "_$\\frac{x$ Größe Данные 数据\n" + "W" * 300


def numbers(figure, *paths):
    """Each page's rows, and what was left out."""
    omissions = Omissions()
    return list(figure.tabulate([read(path) for path in paths], omissions)), omissions.lines


def column(rows, name):
    return list(dict.fromkeys(getattr(row, name) for row in rows))


def drawn(figure, *paths):
    (rows,), _ = numbers(figure, *paths)
    return laid_out(lambda page: figure.draw(page, rows))


def laid_out(draw):
    """Returns matplotlib's figure and its words, having checked that none collides or is cut off."""
    from matplotlib.text import Text

    boxes, draw_text = [], Text.draw

    def record(text, renderer):
        if text.get_visible() and text.get_text():
            assert text.get_size() >= 6
            boxes.append((text.get_text(), text.get_window_extent(renderer)))
        draw_text(text, renderer)

    with style.styled(), pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="error"):
        page = Page(3.25)
        draw(page)  # A missing glyph warns, and so does a layout that fails.
        figure = page.laid_out()
        patch.setattr(Text, "draw", record)
        figure.draw_without_rendering()
    assert figure.get_figheight() < 9
    cut_off = [words for words, box in boxes if not all(figure.bbox.contains(*c) for c in box.corners())]
    assert not cut_off, cut_off
    pairs = itertools.combinations(boxes, 2)
    colliding = [(a, b) for (a, one), (b, other) in pairs if one.padded(-1).overlaps(other.padded(-1))]
    assert not colliding, colliding
    return figure, " ".join(words.replace("\n", " ") for words, _ in boxes)
