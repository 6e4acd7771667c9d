"""What a step costs: how well it uses its devices, how long its collectives take, and how it would scale.

- MFU: `Monitor` and `Throughput` for a running loop, `utilization` from a run's numbers, `count_flops` for
  the work and `peak_flops` for a device.
- Collectives: `read_measurements` or `measure_collectives`, and then `fit_profile`. A `Network` answers for
  what was not measured.
- A whole step on a cluster that you do not have: `plan`, which builds on both.
"""

from jaxfront.cost._collectives._group import OPS, op_name
from jaxfront.cost._collectives._measure import measure_collectives
from jaxfront.cost._collectives._measurement import Measurement
from jaxfront.cost._collectives._network import Link, Network
from jaxfront.cost._collectives._prediction import Prediction
from jaxfront.cost._collectives._profile import CacheInfo, Profile, fit_profile
from jaxfront.cost._collectives._read import read_measurements, read_profile
from jaxfront.cost._collectives.fit._curve import Curve
from jaxfront.cost._mfu._utilization import Utilization, utilization
from jaxfront.cost._mfu.flops._count import FlopCount
from jaxfront.cost._mfu.flops._trace import count_flops
from jaxfront.cost._mfu.flops._transformer import transformer_flops
from jaxfront.cost._mfu.monitor._monitor import Monitor
from jaxfront.cost._mfu.monitor._throughput import Throughput
from jaxfront.cost._mfu.peaks._lookup import DeviceSpec, device_spec, peak_flops
from jaxfront.cost._mfu.peaks._measure import Roofline, device_roofline, measure_peak
from jaxfront.cost._mfu.peaks._table import DEVICE_KINDS
from jaxfront.cost._mfu.peaks._types import PEAK_TYPES
from jaxfront.cost._plan._lower import as_mesh
from jaxfront.cost._plan._planner import plan
from jaxfront.cost._plan._result import Bounds, Collective, Memory, Plan

__all__ = [
    "DEVICE_KINDS",
    "OPS",
    "PEAK_TYPES",
    "Bounds",
    "CacheInfo",
    "Collective",
    "Curve",
    "DeviceSpec",
    "FlopCount",
    "Link",
    "Measurement",
    "Memory",
    "Monitor",
    "Network",
    "Plan",
    "Prediction",
    "Profile",
    "Roofline",
    "Throughput",
    "Utilization",
    "as_mesh",
    "count_flops",
    "device_roofline",
    "device_spec",
    "fit_profile",
    "measure_collectives",
    "measure_peak",
    "op_name",
    "peak_flops",
    "plan",
    "read_measurements",
    "read_profile",
    "transformer_flops",
    "utilization",
]
