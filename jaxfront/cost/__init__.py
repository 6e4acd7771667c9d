"""The two sides of MFU: the FLOPs that a function needs, and the peak that a device offers."""

from jaxfront.cost._flops import count_flops
from jaxfront.cost._peaks import peak_flops

__all__ = ["count_flops", "peak_flops"]
