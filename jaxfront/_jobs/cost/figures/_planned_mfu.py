"""Planned MFU against cluster size, between its two bounds."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxfront._core._errors import InputError
from jaxfront._figures import _style, _ticks
from jaxfront._figures._page import Page
from jaxfront._run.figures._kind import Kind, Omissions, pages
from jaxfront._run.figures._labels import differing, grouped, labels
from jaxfront._run.figures._run import Run

# MFU's numerator usually grows with the mesh.
_ALONG = ("mesh", "model_flops")


class Row(NamedTuple):
    """`collective_sources` says where the collectives' times come from."""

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


def numbers(runs: Sequence[Run], omissions: Omissions) -> Iterator[list[Row]]:
    plans = []
    for run in runs:
        with omissions.reading(run):
            if None in run.finished()["mfu"].values():
                raise InputError("its MFU is not known. Its summary.txt says why.")
            plans.append(run)
    flags = differing(plans, _ALONG)
    groups = grouped(plans, lambda run: repr([run.input["sha256"], *map(run.flags.get, flags)]))
    names, rows = labels([group[0] for group in groups], _ALONG), []
    for group in groups:
        for shape, line in _lines(group):
            series = "; ".join(filter(None, [shape, names[group[0]]]))
            rows += sorted({_row(series, run.finished()) for run in line}, key=lambda row: (row.devices, row))
    return pages(grouped(rows, lambda row: row.series), _style.MOST_SERIES)


def _lines(runs: list[Run]) -> list[tuple[str, list[Run]]]:
    """Splits meshes into those that differ only in the axis that takes the most sizes, and names each."""
    meshes = {run: run.finished()["mesh"] for run in runs}
    axes = list(dict.fromkeys(axis for mesh in meshes.values() for axis in mesh))
    growing = max(axes, key=lambda axis: len({mesh.get(axis) for mesh in meshes.values()}), default=None)

    def shape(run: Run) -> str:
        return _mesh_text(meshes[run] | ({growing: "*"} if growing in meshes[run] else {}))

    lines = grouped(runs, shape)
    if len(lines) == len(runs) == len({run.finished()["devices"] for run in runs}):
        return [(_mesh_text(meshes[runs[0]]) if len(runs) == 1 else " × ".join(axes), runs)]
    lines.sort(key=lambda line: [size for axis, size in meshes[line[0]].items() if axis != growing])
    return [(shape(line[0]), line) for line in lines]


def _mesh_text(mesh: dict[Any, Any]) -> str:
    return ", ".join(f"{axis}={size}" for axis, size in mesh.items())


def _row(series: str, plan: dict[str, Any]) -> Row:
    values = (
        *(series, plan["device"], _mesh_text(plan["mesh"]), plan["devices"]),
        *(plan["mfu"][bound] for bound in ("low", "high")),
        *(plan["memory"][key] for key in ("fits", "peak_nbytes", "capacity_nbytes")),
        *(
            plan["efficiency"],
            plan["roofline_source"],
            " ".join(sorted(plan["collective_seconds_by_source"])),
        ),
    )
    return Row._make(values)


def draw(page: Page, rows: list[Row]) -> None:
    axes = page.panel(height=110)
    for number, line in enumerate(grouped(rows, lambda row: row.series)):
        colour, marker = (_style.series(number)[key] for key in ("color", "marker"))
        sizes = [row.devices for row in line]
        lows = [100 * row.planned_mfu_no_overlap for row in line]
        highs = [100 * row.planned_mfu_full_overlap for row in line]
        axes.fill_between(sizes, lows, highs, color=colour, alpha=0.15, linewidth=0)
        if len(line) == 1:
            axes.vlines(sizes, lows, highs, color=colour, alpha=0.3, linewidth=3)
        # Upper bounds often coincide, so the earlier series are drawn larger and further back.
        size = 5.2 if number == 0 and len(line) < len(rows) else 3.2
        for shares, dashes in ((highs, "solid"), (lows, _style.DASHED)):
            axes.plot(sizes, shares, color=colour, linestyle=dashes)
            for row, share in zip(line, shares, strict=True):
                face = colour if row.fits_in_memory else "white"
                axes.plot(row.devices, share, color=colour, marker=marker, ms=size, mfc=face, zorder=3)
        page.line_key(line[0].series, color=colour, marker=marker, linestyle="none", markersize=4)
    page.line_key("full overlap", color=_style.GREY)
    page.line_key("no overlap", color=_style.GREY, linestyle=_style.DASHED)
    if not all(row.fits_in_memory for row in rows):
        verb = "may" if any(row.fits_in_memory is None for row in rows) else "does"
        page.line_key(f"{verb} not fit in memory", color=_style.GREY, marker="o", mfc="white", ls="none")

    sizes, devices = [row.devices for row in rows], list(dict.fromkeys(row.device for row in rows))
    _ticks.logarithmic(axes.xaxis, min(sizes), max(sizes), _ticks.number, base=2, most=8)
    _ticks.linear(axes.yaxis, most=6)
    highest = max(row.planned_mfu_full_overlap for row in rows)
    axes.set(xlabel="Devices", ylabel="Planned MFU (%)", ylim=(0, 112 * highest or 1))
    reached = " or ".join(f"{share:.0%}" for share in sorted({row.efficiency for row in rows}))
    peaks = " or ".join(sorted({row.peak_source for row in rows}))
    page.note(f"Planned, not run: {', '.join(devices)}, with products at {reached} of the {peaks} peak.")
    if sources := sorted({source for row in rows for source in row.collective_sources.split()}):
        page.note(f"Collectives: {', '.join(sources)}.")


KIND = Kind(
    "planned_mfu",
    ("plan",),
    "Run, for several meshes: jaxfront plan --function=FILE.py:NAME --mesh=MESH --device=NAME --workdir=DIR",
    numbers,
    draw,
)
