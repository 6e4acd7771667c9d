"""Plans a training step of a 70 B transformer on 8 to 512 H100s, beside the published runs.

    python -m experiments.plan_transformer --data=nccl_perf.parquet [--csv=sweep.csv] [--json=sweep.json]

The model is MPT-70B as llm-foundry benchmarked it (scripts/train/benchmarking/README.md and mpt-70b.yaml in
mosaicml/llm-foundry): 64,862,437,376 parameters, 8 sequences of 2,048 tokens a GPU and no accumulation.
Attention is a Pallas call that declares the arrays and FLOPs of a fused kernel.

`--data` is a table of collectives on one node of H100s. Ours is aiconfigurator's for H100 SXM and NCCL
2.29.2, which ends at 512 MiB (docs/experiments.md). Groups that span nodes are answered by the analytical
model. `measured_seconds` covers all sizes within the table's range.
"""

import csv
import json
import pathlib
from collections.abc import Iterator
from typing import Any

from absl import app, flags
from jax.sharding import AbstractMesh, AxisType

from experiments import plan_model
from jaxfront import cost

DEVICE = "NVIDIA H100 80GB HBM3"
NODE = 8
DEVICES = (8, 16, 32, 64, 128, 256, 512)
# NVLink 4, and one 400 Gb/s adapter for each GPU. The latencies are assumed.
NETWORK = cost.Network(intra_node=cost.Link(450e9, 1e-6), inter_node=cost.Link(50e9, 5e-6))
# llm-foundry's table "H100 80GB BF16 (Large Scale)": fully sharded, 8 sequences a GPU, no accumulation.
PUBLISHED_MFU = {128: 0.4336, 256: 0.4242, 512: 0.4125}
LAYOUTS = {"fully sharded": 1, "fully sharded + tensor": NODE}


def row(
    profile: cost.Profile, layout: str, devices: int, shape: plan_model.Shape, efficiency: float = 1.0
) -> dict[str, Any]:
    model = LAYOUTS[layout]
    mesh = AbstractMesh((devices // model, model), ("data", "model"), (AxisType.Auto,) * 2)
    plan = cost.plan(
        plan_model.train_step,
        *plan_model.arguments(mesh, shape),
        mesh=mesh,
        device=DEVICE,
        profile=profile,
        analytical=NETWORK,
        devices_per_node=NODE,
        efficiency=efficiency,
    )
    sources = plan.collective_seconds_by_source
    return {
        "layout": layout,
        "devices": devices,
        "efficiency": efficiency,
        "model_flops": plan.model_flops,
        "compute_seconds": plan.compute_seconds,
        "roofline_seconds": plan.roofline_seconds,
        "measured_seconds": sources.get("measured", 0.0) + sources.get("interpolated", 0.0),
        "extrapolated_seconds": sources.get("extrapolated", 0.0),
        "analytical_seconds": sources.get("analytical", 0.0),
        "step_seconds_low": plan.step_seconds.low,
        "step_seconds_high": plan.step_seconds.high,
        "mfu_low": plan.mfu.low,
        "mfu_high": plan.mfu.high,
        "published_mfu": PUBLISHED_MFU.get(devices) if model == 1 else None,
        "peak_nbytes": plan.memory.peak_nbytes,
        "fits": plan.memory.fits,
    }


def _rows(profile: cost.Profile, efficiency: float) -> Iterator[dict[str, Any]]:
    for layout in LAYOUTS:
        for devices in DEVICES:
            yield row(profile, layout, devices, plan_model.Shape(), efficiency)


def _line(one: dict[str, Any]) -> str:
    parts = ("roofline", "measured", "extrapolated", "analytical")
    fits = {True: "", None: "  may not fit", False: "  does not fit"}[one["fits"]]
    published = f"{one['published_mfu']:.2%}" if one["published_mfu"] else ""
    return (
        f"{one['layout']:23}{one['devices']:5}"
        + "".join(f"{one[f'{part}_seconds']:13.2f}" for part in parts)
        + f"{one['step_seconds_low']:7.2f} to {one['step_seconds_high']:5.2f}"
        + f"{one['mfu_low']:7.1%} to {one['mfu_high']:5.1%}{published:>10}"
        + f"{one['peak_nbytes'] / 2**30:6.0f}{fits}"
    )


def main(_: list[str]) -> None:
    options = flags.FLAGS
    profile = cost.fit_profile(cost.read_measurements(options.data))
    parts = "".join(f"{name:>13}" for name in ("roofline s", "measured s", "extrapolated", "analytical s"))
    print(f"{'':23}{'GPUs':>5}{parts}{'step s':>16}{'MFU':>16}{'published':>10}{'GiB':>6}")
    rows = []
    for one in _rows(profile, options.efficiency):
        print(_line(one), flush=True)
        rows.append(one)
    if missed := [one for one in rows if (one["published_mfu"] or 1) < one["mfu_low"]]:
        print(
            f"The published MFU lies below both bounds on {', '.join(str(one['devices']) for one in missed)} "
            f"GPUs. The bounds assume products at {options.efficiency:.0%} of the peak; see --efficiency."
        )
    if options.json:
        pathlib.Path(options.json).write_text(json.dumps({"rows": rows}, indent=1) + "\n", encoding="utf-8")
    if options.csv:
        with open(options.csv, "w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)


if __name__ == "__main__":
    flags.DEFINE_string("data", None, "Measured collectives on one node of H100s.", required=True)
    flags.DEFINE_float("efficiency", 1.0, "The share of the peak that products reach.")
    flags.DEFINE_string("csv", None, "Write the rows here.")
    flags.DEFINE_string("json", None, "Write the rows here.")
    app.run(main)
