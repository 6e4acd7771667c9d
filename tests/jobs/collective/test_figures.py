import pytest

from jaxfront._jobs.collective.figures import _collectives
from tests.figures import workdirs as made
from tests.figures.checks import column, drawn, numbers


def test_collectives_are_extrapolated_exactly_beyond_the_measured_sizes(tmp_path):
    (rows,), _ = numbers(_collectives.FIGURE, made.collectives(tmp_path / "a"))
    assert [row.nbytes for row in rows if row.measured_seconds] == [2**power for power in range(10, 24)]
    assert (rows[0].nbytes, rows[-1].nbytes, column(rows, "origin")) == (2**10, 2**27, ["nccl.log (A100)"])
    for row in rows:
        assert (row.source == "extrapolated") == (row.nbytes > 2**23)
        assert row.low_seconds <= row.predicted_seconds <= row.high_seconds
        assert row.predicted_seconds == pytest.approx(1e-5 + row.nbytes / 1e9, rel=0.01)


def test_simulated_devices_never_share_a_figure_with_real_ones(tmp_path):
    origin = "psum, JAX 0.12, simulated CPU devices"
    tables, _ = numbers(
        _collectives.FIGURE, made.collectives(tmp_path / "a", origin=origin), made.collectives(tmp_path / "b")
    )
    assert [column(rows, "origin") for rows in tables] == [["nccl.log (A100)"], ["simulated CPU devices"]]
    assert list(map(_collectives.FIGURE.suffix, tables)) == ["", "_simulated"]


@pytest.mark.parametrize("powers", [range(10, 30), [12]])
def test_the_extrapolated_range_starts_at_the_last_measured_size(tmp_path, powers):
    path = made.collectives(tmp_path / "a", origin="psum, simulated CPU devices", powers=powers)
    figure, words = drawn(_collectives.FIGURE, path)
    assert figure.axes[0].patches[0].get_x() == 2 ** powers[-1]
    assert "8 simulated CPU devices" in words
