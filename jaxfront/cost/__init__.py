"""What a step costs: its FLOPs, a device's peak, and the time of its collectives."""

from jaxfront.cost._collectives._measure import measure_collectives
from jaxfront.cost._collectives._measurement import Measurement
from jaxfront.cost._collectives._network import Link, Network
from jaxfront.cost._collectives._prediction import Prediction
from jaxfront.cost._collectives._profile import Profile, fit_profile
from jaxfront.cost._collectives.readers._read import read_measurements
from jaxfront.cost._mfu._flops import count_flops
from jaxfront.cost._mfu._measure import measure_peak
from jaxfront.cost._mfu._monitor import Monitor
from jaxfront.cost._mfu._peaks import DeviceSpec, device_spec, peak_flops
from jaxfront.cost._mfu._rates import transformer_flops
from jaxfront.cost._mfu._throughput import Throughput
from jaxfront.cost._plan._plan import plan
from jaxfront.cost._plan._result import Plan

__all__ = [
    "DeviceSpec",
    "Link",
    "Measurement",
    "Monitor",
    "Network",
    "Plan",
    "Prediction",
    "Profile",
    "Throughput",
    "count_flops",
    "device_spec",
    "fit_profile",
    "measure_collectives",
    "measure_peak",
    "peak_flops",
    "plan",
    "read_measurements",
    "transformer_flops",
]
