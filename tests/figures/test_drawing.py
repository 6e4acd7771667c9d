"""What the drawings say, and that none of it collides or is cut off."""

import itertools

import numpy as np
import pytest

from jaxfront._figures import _style, _ticks
from jaxfront._figures._page import Page
from jaxfront._figures._text import fitted, width_of
from jaxfront._run.figures._draw import KINDS
from tests.figures import workdirs as made

AWKWARD = "_$\\frac{x$ Größe Данные 数据\n" + "W" * 300


def drawn(name, *paths):
    """Returns the figure and its words, having checked where they stand."""
    from matplotlib.text import Text

    (kind,) = (kind for kind in KINDS if kind.name == name)
    (rows,), _ = made.numbers(kind, *paths)
    boxes, draw = [], Text.draw

    def record(text, renderer):
        if text.get_visible() and text.get_text():
            assert text.get_size() >= 6
            boxes.append((text.get_text(), text.get_window_extent(renderer)))
        draw(text, renderer)

    with _style.styled(), pytest.MonkeyPatch.context() as patch:
        page = Page(3.25)
        kind.draw(page, rows)
        figure = page.laid_out()
        patch.setattr(Text, "draw", record)
        figure.draw_without_rendering()
    assert figure.get_figheight() < 9
    assert [words for words, box in boxes if not all(figure.bbox.contains(*c) for c in box.corners())] == []
    pairs = itertools.combinations(boxes, 2)
    assert [(a, b) for (a, one), (b, other) in pairs if one.padded(-1).overlaps(other.padded(-1))] == []
    return figure, " ".join(words.replace("\n", " ") for words, _ in boxes)


pytestmark = pytest.mark.filterwarnings("error")  # Such as that of a missing glyph.


def test_hit_rates_of_several_traces(tmp_path):
    _, words = drawn(
        "hit_rate", made.replay(tmp_path / "a"), made.replay(tmp_path / "b", trace=AWKWARD, sha256="1")
    )
    assert "optimum" in words
    assert "_$\\frac{x$ Größe Данные \\u6570\\u636e\\n" in words


def test_a_long_run_is_thinned_and_keeps_its_extremes(tmp_path):
    figure, words = drawn("training", made.train(tmp_path / "a", logged=5000, compiles=(0, 70), results=None))
    steps, losses = figure.axes[0].lines[0].get_data()
    assert (len(steps) < 110, steps[0], steps[-1], losses[0]) == (True, 0, 4999, 1)
    assert "unfinished" in words
    assert "resumed" in words


def test_runs_of_one_step_with_long_names_stay_apart(tmp_path):
    paths = [made.train(tmp_path / n, logged=1, **{"_column": f"{AWKWARD}{n}{AWKWARD}"}) for n in "ab"]
    figure, words = drawn("training", *paths)
    assert len({text.get_text() for text in figure.legends[0].get_texts()}) == 2
    assert "No step was timed" in words


def test_a_roofline_says_what_is_measured_and_what_is_simulated(tmp_path):
    published = made.TRAINED | {"device": "NVIDIA H200", "peak_flops": 67e12, "mfu": 1e-5}
    published |= {"memory_bytes_per_second": 4.8e12, "peak_source": "published", "memory_source": "published"}
    paths = made.train(tmp_path / "a", devices=4), made.train(tmp_path / "b", results=published, devices=1)
    _, words = drawn("roofline", *paths)
    for part in ("200 GFLOP/s float32, measured", "4.8 TB/s, published", "4 simulated CPU devices"):
        assert part in words


def test_a_pass_of_many_chunks_shows_its_start(tmp_path):
    paths = [made.cluster(tmp_path / str(o), computes=[3], chunks=200, overlap=o) for o in (True, False)]
    figure, words = drawn("kmeans_timeline", *paths)
    assert "Without overlap: 800 s a pass, 25% of it waiting" in words
    assert "start of a pass of 200 chunks" in words
    assert figure.axes[0].get_xlim() == figure.axes[1].get_xlim() == pytest.approx((0, 97), abs=1)


def test_speed_beside_peers(tmp_path):
    _, words = drawn("kmeans_speed", made.kmeans_speed(tmp_path / "a", peers=[AWKWARD], absent=["faiss"]))
    assert "200 (2.00×)" in words
    assert "inertias differ by up to 20%" in words
    assert "Not run: faiss" in words


@pytest.mark.parametrize("powers", [range(10, 30), [12]])
def test_the_extrapolated_range_starts_at_the_last_measured_size(tmp_path, powers):
    path = made.collectives(tmp_path / "a", origin="psum, simulated CPU devices", powers=powers)
    figure, words = drawn("collectives", path)
    assert figure.axes[0].patches[0].get_x() == 2 ** powers[-1]
    assert "8 simulated CPU devices" in words


def test_a_plan_says_that_it_is_one_and_what_does_not_fit(tmp_path):
    figure, words = drawn("planned_mfu", *(made.plan(tmp_path / str(n), data=n) for n in (8, 64, 2048)))
    hollow = {line.get_xdata()[0] for line in figure.axes[0].lines if line.get_markerfacecolor() == "white"}
    assert hollow == {8}
    assert "Planned, not run: NVIDIA H200" in words
    assert "does not fit" in words


def test_one_differing_record_shows_among_many_requests(tmp_path):
    from matplotlib.colors import to_hex

    requests = [AWKWARD, *range(150)]
    second = made.generate(tmp_path / "b", requests=requests, changes={(77, 6): [0.5, 1]})
    figure, words = drawn("divergence", made.generate(tmp_path / "a", requests=requests), second)
    bars = [
        bars
        for bars in figure.axes[0].collections
        if to_hex(bars.get_facecolor()[0]) == _style.ORANGE.lower()
    ]
    assert [set(path.vertices[:, 0]) for each in bars for path in each.get_paths()] == [{5.5, 6.5}]
    assert "Bits differ in 1 of 151 requests, tokens in none" in words


def test_series_differ_without_their_colours():
    assert len({(look["marker"], look["linestyle"]) for look in map(_style.series, range(60))}) == 60


def test_any_text_fits_any_width():
    random = np.random.default_rng(0)
    for _ in range(10):
        text = "".join(random.choice(list("iW 数$\n"), random.integers(1, 120)))
        width, most = random.uniform(20, 200), random.integers(1, 4)
        lines = fitted(text, width, 8, most).split("\n")
        assert len(lines) <= most
        assert max(width_of(line, 8) for line in lines) <= width


def test_ticks_are_written_in_their_units():
    written = _ticks.seconds(1e-3), _ticks.seconds(9.999e-4), _ticks.nbytes(2**30), _ticks.count(1.5e6)
    assert written == ("1 ms", "1,000 µs", "1 GiB", "1.5M")
    assert list(map(_ticks.number, (0, 0.001234, 100, 12345))) == ["0", "0.00123", "100", "12,345"]
