import pytest

from jaxfront._jobs.plan.figures import _planned_mfu
from tests.figures import workdirs as made
from tests.figures.checks import column, drawn, numbers


@pytest.mark.parametrize(
    ("meshes", "expected"),
    [
        ([(64, 1), (8, 1), (1, 8), (4, 8)], {"data=*, model=1": [8, 64], "data=*, model=8": [8, 32]}),
        ([(4, 2), (8, 4), (16, 8)], {"data × model": [8, 32, 128]}),
        ([(4, 2)], {"data=4, model=2": [8]}),
    ],
)
def test_plans_form_a_line_along_the_axis_that_grows(tmp_path, meshes, expected):
    paths = [made.plan(tmp_path / f"{data}x{model}", data=data, model=model) for data, model in meshes]
    (rows,), _ = numbers(_planned_mfu.FIGURE, *paths)
    assert {
        name: [r.devices for r in rows if r.series == name] for name in column(rows, "series")
    } == expected
    assert rows[0][3:7] == (8, 0.598, 0.7, False)


def test_a_plan_with_an_unknown_bound_is_left_out(tmp_path):
    results = {"memory": {"fits": True}, "mfu": {"low": None, "high": 0.7}}
    paths = made.plan(tmp_path / "a", data=8), made.workdir(tmp_path / "b", "plan", results, {})
    (rows,), omissions = numbers(_planned_mfu.FIGURE, *paths)
    assert column(rows, "devices") == [8]
    assert "not known" in str(omissions)


def test_a_plan_says_that_it_is_one_and_what_does_not_fit(tmp_path):
    figure, words = drawn(_planned_mfu.FIGURE, *(made.plan(tmp_path / str(n), data=n) for n in (8, 64, 2048)))
    hollow = {line.get_xdata()[0] for line in figure.axes[0].lines if line.get_markerfacecolor() == "white"}
    assert hollow == {8}
    assert "Planned, not run: NVIDIA H200" in words
    assert "does not fit" in words
