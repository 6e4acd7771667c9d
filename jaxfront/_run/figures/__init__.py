"""Draws the figures that jobs declare, from the workdirs that they left.

A `Figure` is two functions. One reads runs and gives rows, which become the CSV. The other draws those rows
and sees nothing else, so the CSV always holds what the picture shows.

To add one, write a module in the job's `figures/` folder with a `Row`, the two functions and a `FIGURE`, and
list it in the job's `figures()`. `_jobs/cluster/figures/_speed.py` is a short example. This package exports
what such a module needs. `_draw.draw_figures` is the way in for commands.

`_divergence` is the one figure here, since every job that logs fingerprints has it.
"""

from jaxfront._run.figures._figure import Figure, NothingToShow, Omissions, grouped, paginate
from jaxfront._run.figures._labels import differing, labels, series_labels
from jaxfront._run.figures._stored_run import SIMULATED, StoredRun, counted, read_log

__all__ = [
    "SIMULATED",
    "Figure",
    "NothingToShow",
    "Omissions",
    "StoredRun",
    "counted",
    "differing",
    "grouped",
    "labels",
    "paginate",
    "read_log",
    "series_labels",
]
