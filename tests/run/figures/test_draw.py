import sys
from pathlib import Path
from typing import NamedTuple

from jaxfront._jobs._registry import JOBS
from jaxfront._run._job import Job
from jaxfront._run.figures import Figure, StoredRun, labels
from jaxfront._run.figures._draw import draw_figures, figures_of
from jaxfront._run.options._shared import WorkdirFlags
from tests.figures import workdirs as made

DIVERGENCE = "command first_run second_run shared_flags hardware finished name first last state"
# Users' scripts read these.
COLUMNS = {
    "hit_rate": "trace batch_size policy cache_rows hit_rate optimal_hit_rate unlimited_hit_rate",
    "kmeans_timeline": "run hardware overlap pass_seconds passes fastest_pass_seconds slowest_pass_seconds "
    "stage chunk in_pass start_seconds stop_seconds",
    "kmeans_speed": "run hardware data rows columns k name ours seconds_per_pass inertia",
    "collectives": "run origin op devices devices_per_node nbytes source measured_seconds predicted_seconds "
    "low_seconds high_seconds",
    "training": "run series hardware finished step loss samples_per_second",
    "roofline": "run series hardware flops_per_byte flops_per_second peak_flops peak_source "
    "memory_bytes_per_second memory_source",
    "planned_mfu": "series device mesh devices planned_mfu_no_overlap planned_mfu_full_overlap "
    "fits_in_memory peak_nbytes capacity_nbytes efficiency peak_source collective_sources",
    "divergence": DIVERGENCE,
    "divergence_by_step": DIVERGENCE,
}


def test_the_csvs_keep_their_columns_and_the_manual_names_their_figures():
    manual = (Path(__file__).parents[3] / "docs" / "figures.md").read_text(encoding="utf-8")
    figures = {figure.name: figure for figure in figures_of(list(JOBS.values()))}
    for name, columns in COLUMNS.items():
        draw = figures[name].draw
        assert " ".join(sys.modules[getattr(draw, "func", draw).__module__].Row._fields) == columns
        assert f"| `{name}` |" in manual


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
