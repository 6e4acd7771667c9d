import re
import sys
from pathlib import Path
from typing import NamedTuple

from jaxfront._jobs._registry import JOBS
from jaxfront._run._job import Job
from jaxfront._run.figures import Figure, StoredRun, labels
from jaxfront._run.figures._draw import draw_figures, figures_of
from jaxfront._run.options._shared import WorkdirFlags
from tests.figures import workdirs as made

DOCS = Path(__file__).parents[3] / "docs"


def test_the_csvs_have_the_columns_that_the_manual_promises():
    guide, formats = ((DOCS / name).read_text(encoding="utf-8") for name in ("figures.md", "formats.md"))
    columns = {}
    for names, fields in re.findall(r"^\| (`.*?) \| .* \| (`.*) \|$", formats, re.MULTILINE):
        columns |= dict.fromkeys(re.findall(r"\w+", names), tuple(re.findall(r"\w+", fields)))
    assert len(columns) >= 9
    draws = {figure.name: figure.draw for figure in figures_of(list(JOBS.values()))}
    for name, fields in columns.items():
        assert sys.modules[getattr(draws[name], "func", draws[name]).__module__].Row._fields == fields
        assert f"| `{name}` |" in guide


class Area(NamedTuple):
    run: str
    area: float


def tabulate(runs, omissions):
    results = omissions.read_each(runs, StoredRun.finished)
    return (
        [[Area(label, results[run]["area"]) for run, label in labels(list(results)).items()]] if runs else []
    )


def draw(page, rows):
    (axes,) = page.panels([50])
    axes.plot([row.area for row in rows])


class Square(Job):
    """Work out the area of a square."""

    name = "square"
    options = WorkdirFlags

    def run(self, run):
        raise NotImplementedError

    def figures(self):
        return [Figure("area", tabulate, draw)]


def test_a_new_jobs_figure_gets_its_runs_and_no_others(tmp_path):
    other = made.replay(tmp_path / "runs" / "other")
    report = draw_figures([str(other)], tmp_path / "out", [Square()])
    assert report.skipped == {"area": ["Run: jaxfront square --workdir=DIR"]}
    for side in (2, 3):
        made.workdir(tmp_path / "runs" / str(side), "square", {"area": side**2}, {"side": side})
    report = draw_figures([str(tmp_path / "runs")], tmp_path / "out", [Square()])
    assert Path(report.figures["area"]["csv"]).read_text().split() == ["run,area", "side=2,4", "side=3,9"]
