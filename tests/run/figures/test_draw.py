import sys
from pathlib import Path

from jaxfront._jobs._registry import JOBS
from jaxfront._run.figures._draw import figures_of


def test_the_manual_lists_each_csvs_columns():
    manual = (Path(__file__).parents[3] / "docs" / "figures.md").read_text(encoding="utf-8")
    for figure in figures_of(list(JOBS.values())):
        module = sys.modules[getattr(figure.draw, "func", figure.draw).__module__]
        columns = ", ".join(f"`{name}`" for name in module.Row._fields)
        assert f"| {columns} |" in manual, figure.name
