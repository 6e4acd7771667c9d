"""What a step costs: its FLOPs, a device's peak, and the time of its collectives."""

from jaxfront.cost._collectives._measure import measure_collectives
from jaxfront.cost._collectives._measurement import OPS, Group, Measurement, op_name
from jaxfront.cost._collectives._network import Link, Network
from jaxfront.cost._collectives._prediction import Prediction
from jaxfront.cost._collectives._profile import Profile, fit_profile
from jaxfront.cost._collectives._tables import read_profile
from jaxfront.cost._collectives.fit._curve import Curve
from jaxfront.cost._collectives.readers._read import read_measurements
from jaxfront.cost._mfu._devices import DEVICE_KINDS, PEAK_TYPES
from jaxfront.cost._mfu._flops import FlopCount, count_flops
from jaxfront.cost._mfu._measure import Roofline, device_roofline, measure_peak
from jaxfront.cost._mfu._monitor import Monitor
from jaxfront.cost._mfu._peaks import DeviceSpec, device_spec, peak_flops
from jaxfront.cost._mfu._rates import transformer_flops
from jaxfront.cost._mfu._throughput import Throughput
from jaxfront.cost._mfu._utilization import Utilization, utilization
from jaxfront.cost._plan._partition import as_mesh
from jaxfront.cost._plan._plan import plan
from jaxfront.cost._plan._result import Bounds, Collective, Memory, Plan

__all__ = [
    "DEVICE_KINDS",
    "OPS",
    "PEAK_TYPES",
    "Bounds",
    "Collective",
    "Curve",
    "DeviceSpec",
    "FlopCount",
    "Group",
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
