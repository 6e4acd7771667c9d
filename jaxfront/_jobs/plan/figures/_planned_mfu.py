"""Planned MFU against the number of devices, between its two bounds."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from jaxfront._core._errors import InputError
from jaxfront._figures import Page, linear_axis, log_axis, style
from jaxfront._run.figures import Figure, Omissions, StoredRun, differing, grouped, labels, paginate

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# These may change along a line, as MFU's numerator usually grows with the mesh.
_PLOTTED_FLAGS = ("mesh", "model_flops")


class Row(NamedTuple):
    """A plan. `collective_sources` says where the collectives' times come from."""

    series: str
    device: str
    mesh: str
    devices: int
    planned_mfu_no_overlap: float
    planned_mfu_full_overlap: float
    fits_in_memory: bool | None
    peak_nbytes: int
    capacity_nbytes: int
    efficiency: float
    peak_source: str
    collective_sources: str


def tabulate(runs: Sequence[StoredRun], omissions: Omissions) -> Iterator[list[Row]]:
    plans = omissions.read_each(runs, _row)
    flags = differing(list(plans), _PLOTTED_FLAGS)
    groups = grouped(plans, lambda run: repr([run.input_sha256, *map(run.flags.get, flags)]))
    names = labels([group[0] for group in groups], _PLOTTED_FLAGS)
    rows = []
    for group in groups:
        for shape, line in _lines(group).items():
            series = "; ".join(filter(None, [shape, names[group[0]]]))
            points = {plans[run]._replace(series=series) for run in line}
            rows += sorted(points, key=lambda row: (row.devices, row))
    return paginate(grouped(rows, lambda row: row.series), style.MOST_SERIES)


def _row(run: StoredRun) -> Row:
    plan = run.finished()
    if None in plan["mfu"].values():
        raise InputError("its MFU is not known. Its summary.txt says why.")
    return Row(
        series="",
        device=plan["device"],
        mesh=_mesh_text(plan["mesh"]),
        devices=plan["devices"],
        planned_mfu_no_overlap=plan["mfu"]["low"],
        planned_mfu_full_overlap=plan["mfu"]["high"],
        fits_in_memory=plan["memory"]["fits"],
        peak_nbytes=plan["memory"]["peak_nbytes"],
        capacity_nbytes=plan["memory"]["capacity_nbytes"],
        efficiency=plan["efficiency"],
        peak_source=plan["roofline_source"],
        collective_sources=" ".join(sorted(plan["collective_seconds_by_source"])),
    )


def _lines(runs: list[StoredRun]) -> dict[str, list[StoredRun]]:
    """Splits meshes into those that differ only in the axis that takes the most sizes, and names each."""
    meshes = {run: run.finished()["mesh"] for run in runs}
    axes = list(dict.fromkeys(axis for mesh in meshes.values() for axis in mesh))
    growing = max(axes, key=lambda axis: len({mesh.get(axis) for mesh in meshes.values()}), default=None)

    def shape(run: StoredRun) -> str:
        return _mesh_text({axis: "*" if axis == growing else size for axis, size in meshes[run].items()})

    lines = grouped(runs, shape)
    if len(lines) == len(runs) == len({run.finished()["devices"] for run in runs}):  # All axes grow together.
        return {_mesh_text(meshes[runs[0]]) if len(runs) == 1 else " × ".join(axes): runs}
    lines.sort(key=lambda line: [size for axis, size in meshes[line[0]].items() if axis != growing])
    return {shape(line[0]): line for line in lines}


def _mesh_text(mesh: Mapping[str, int | str]) -> str:
    return ", ".join(f"{axis}={size}" for axis, size in mesh.items())


def draw(page: Page, rows: list[Row]) -> None:
    (axes,) = page.panels([110])
    lines = grouped(rows, lambda row: row.series)
    for number, line in enumerate(lines):
        look = style.series(number) | {"linestyle": "none"}
        page.line_key(line[0].series, **look | {"markersize": 4})
        if number == 0 and len(lines) > 1:  # Upper bounds often coincide, and later series are drawn on top.
            look["markersize"] = 5.2
        _draw_bounds(axes, line, look)
    page.line_key("full overlap", color=style.GREY)
    page.line_key("no overlap", color=style.GREY, linestyle=style.DASHED)
    if not all(row.fits_in_memory for row in rows):
        verb = "may" if any(row.fits_in_memory is None for row in rows) else "does"
        label = f"{verb} not fit in memory"
        page.line_key(label, color=style.GREY, marker="o", markerfacecolor="white", linestyle="none")

    sizes = [row.devices for row in rows]
    log_axis(axes.xaxis, min(sizes), max(sizes), base=2, most=8)
    linear_axis(axes.yaxis, most=6)
    highest = max(row.planned_mfu_full_overlap for row in rows)
    axes.set(xlabel="Devices", ylabel="Planned MFU (%)", ylim=(0, 112 * highest or 1))
    devices = ", ".join(dict.fromkeys(row.device for row in rows))
    reached = " or ".join(f"{share:.0%}" for share in sorted({row.efficiency for row in rows}))
    peaks = " or ".join(sorted({row.peak_source for row in rows}))
    page.note(f"Planned, not run: {devices}, with products at {reached} of the {peaks} peak.")
    if sources := sorted({source for row in rows for source in row.collective_sources.split()}):
        page.note(f"Collectives: {', '.join(sources)}.")


def _draw_bounds(axes: Axes, line: list[Row], markers: style.LineLook) -> None:
    colour = markers["color"]
    sizes = [row.devices for row in line]
    lows = [100 * row.planned_mfu_no_overlap for row in line]
    highs = [100 * row.planned_mfu_full_overlap for row in line]
    axes.fill_between(sizes, lows, highs, color=colour, alpha=0.15, linewidth=0)
    if len(line) == 1:
        axes.vlines(sizes, lows, highs, color=colour, alpha=0.3, linewidth=3)
    for percents, dashes in ((highs, "solid"), (lows, style.DASHED)):
        axes.plot(sizes, percents, color=colour, linestyle=dashes)
        for row, percent in zip(line, percents, strict=True):
            face = colour if row.fits_in_memory else "white"
            axes.plot(row.devices, percent, zorder=3, **markers | {"markerfacecolor": face})


FIGURE = Figure(
    "planned_mfu",
    tabulate,
    draw,
    remedy="Run, for several meshes: jaxfront plan --function=FILE.py:NAME --mesh=MESH --device=NAME "
    "--workdir=DIR",
)
