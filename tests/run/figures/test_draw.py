import sys
from pathlib import Path

from jaxfront._run.figures._draw import figures_of
from jaxfront._run.figures._interim import JOBS


def test_the_manual_lists_each_csvs_columns():
    manual = (Path(__file__).parents[3] / "docs" / "figures.md").read_text(encoding="utf-8")
    for figure in figures_of(JOBS):
        module = sys.modules[getattr(figure.draw, "func", figure.draw).__module__]
        columns = ", ".join(f"`{name}`" for name in module.Row._fields)
        assert f"| {columns} |" in manual, figure.name
