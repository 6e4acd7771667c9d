import itertools

import numpy as np
import pytest

from jaxfront._figures import format_count, format_number, format_quantity, format_seconds, log_axis, style
from jaxfront._figures._text import fitted, width_of
from tests.figures.checks import AWKWARD, laid_out


def test_series_differ_without_their_colours():
    assert len({(look["marker"], look["linestyle"]) for look in map(style.series, range(60))}) == 60


def test_any_text_fits_any_width():
    random = np.random.default_rng(0)
    for _ in range(10):
        text = "".join(random.choice(list("iW 数$\n"), random.integers(1, 120)))
        width, most = random.uniform(20, 200), random.integers(1, 4)
        lines = fitted(text, width, 8, most).split("\n")
        assert len(lines) <= most
        assert max(width_of(line, 8) for line in lines) <= width


def test_numbers_are_written_in_their_units():
    assert list(map(format_seconds, (1e-3, 9.999e-4, 2.1749e-4, 1500))) == [
        "1 ms",
        "1 ms",
        "217 µs",
        "1,500 s",
    ]
    assert (format_count(2**30, "B"), format_count(2048), format_count(512, "B")) == ("1 GiB", "2Ki", "512 B")
    assert (format_quantity(1.5e6, ""), format_quantity(4.8e12, "B/s")) == ("1.5M", "4.8 TB/s")
    assert list(map(format_number, (0, 0.001234, 100, 12345))) == ["0", "0.00123", "100", "12,345"]


def test_panels_are_as_tall_as_asked_whatever_stands_round_them():
    def draw(page):
        for axes in page.panels([90, 90, 40], columns=2):
            page.title(axes, AWKWARD)
        for number in range(30):
            page.line_key(f"series {number}", **style.series(number))

    figure, words = laid_out(draw)
    assert [axes.bbox.height * 72 / style.DPI for axes in figure.axes] == pytest.approx([90, 90, 40], abs=0.5)
    assert (figure.bbox.width, "omits 6 more" in words) == (975, True)


@pytest.mark.parametrize(("base", "most"), [(2, 3), (2, 9), (10, 6), (32, 3)])
def test_a_log_axis_has_at_least_two_labels_and_at_most_as_many_as_asked(base, most):
    from matplotlib.figure import Figure

    axis = Figure().add_subplot().xaxis
    for low, ratio in itertools.product([1, 3, 1000], [1, 1.1, 2.5, 9, 40, 300, 5000, 1e6, 1e9]):
        log_axis(axis, low, low * ratio, base=base, most=most)
        start, stop = axis.get_view_interval()
        assert start < low <= low * ratio < stop
        assert 2 <= sum(start <= tick <= stop for tick in axis.get_majorticklocs()) <= most, (low, ratio)
