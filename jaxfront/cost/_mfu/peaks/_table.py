"""The table of accelerators. Every figure is dense, and per JAX device."""

from typing import NamedTuple


class Row(NamedTuple):
    kinds: str  # Exact `device_kind` strings, separated by semicolons.
    gibibytes: int  # Makers write GB for these.
    gigabytes_per_second: int
    sparse_factor: int  # The gain from 2:4 sparsity in tensor-core types.
    teraflops: tuple[float, ...]  # In the order of PEAK_TYPES.


# 0 marks a figure that does not exist or that no public table confirms. float64 is the tensor-core rate where
# there is one, since a matrix product reaches it. GeForce float16 and fp8 rates accumulate in float32.
_V100_SXM = (7.8, 15.7, 0, 125, 0, 0, 0, 0)
_V100_PCIE = (7, 14, 0, 112, 0, 0, 0, 0)
_A100 = (19.5, 19.5, 156, 312, 312, 0, 624, 0)
_HOPPER_SXM = (67, 67, 494.5, 989.5, 989.5, 1979, 1979, 0)
_HOPPER_NVL = (60, 60, 417.5, 835.5, 835.5, 1670.5, 1670.5, 0)
_ROWS = (
    Row("Tesla V100-SXM2-16GB", 16, 900, 1, _V100_SXM),
    Row("Tesla V100-SXM2-32GB", 32, 900, 1, _V100_SXM),
    Row("Tesla V100-PCIE-16GB", 16, 900, 1, _V100_PCIE),
    Row("Tesla V100-PCIE-32GB", 32, 900, 1, _V100_PCIE),
    Row("Tesla V100S-PCIE-32GB", 32, 1134, 1, (8.2, 16.4, 0, 130, 0, 0, 0, 0)),
    Row("Tesla T4", 16, 320, 1, (0, 8.1, 0, 65, 0, 0, 130, 0)),
    Row("NVIDIA A10", 24, 600, 2, (0, 31.2, 62.5, 125, 125, 0, 250, 0)),
    Row("NVIDIA A10G", 24, 600, 2, (0, 0, 35, 70, 70, 0, 0, 0)),
    Row("NVIDIA A100-SXM4-40GB;A100-SXM4-40GB;NVIDIA A100-PCIE-40GB", 40, 1555, 2, _A100),
    Row("NVIDIA A100-SXM4-80GB", 80, 2039, 2, _A100),
    Row("NVIDIA A100 80GB PCIe", 80, 1935, 2, _A100),
    Row("NVIDIA L4", 24, 300, 2, (0, 30.3, 60, 121, 121, 242, 242, 0)),
    Row("NVIDIA L40", 48, 864, 2, (0, 90.5, 90.5, 181, 181, 0, 362, 0)),
    Row("NVIDIA L40S", 48, 864, 2, (0, 91.6, 183, 362, 362, 733, 733, 0)),
    Row("NVIDIA GeForce RTX 3090", 24, 936, 2, (0, 35.6, 35.6, 71, 71, 0, 284, 0)),
    Row("NVIDIA GeForce RTX 4090", 24, 1008, 2, (0, 82.6, 82.6, 165.2, 165.2, 330.3, 660.6, 0)),
    Row("NVIDIA GeForce RTX 5090", 32, 1792, 2, (0, 104.8, 104.8, 209.5, 209.5, 419, 838, 1676)),
    Row("NVIDIA H100 80GB HBM3", 80, 3350, 2, _HOPPER_SXM),
    Row("NVIDIA H100 PCIe", 80, 2000, 2, (51, 51.2, 378, 756, 756, 1513, 1513, 0)),
    Row("NVIDIA H100 NVL", 94, 3900, 2, _HOPPER_NVL),
    Row("NVIDIA H200", 141, 4800, 2, _HOPPER_SXM),
    Row("NVIDIA H200 NVL", 141, 4800, 2, _HOPPER_NVL),
    Row("NVIDIA GH200 480GB;NVIDIA GH200 120GB;NVIDIA GH200 96GB HBM3", 96, 4000, 2, _HOPPER_SXM),
    Row("NVIDIA GH200 144G HBM3e", 144, 4800, 2, _HOPPER_SXM),
    Row("NVIDIA H20", 96, 4000, 0, (1, 44, 74, 148, 148, 296, 296, 0)),
    Row("NVIDIA B200", 180, 7700, 2, (37, 75, 1125, 2250, 2250, 4500, 4500, 9000)),
    Row("NVIDIA GB200", 186, 8000, 2, (40, 80, 1250, 2500, 2500, 5000, 5000, 10000)),
    Row("AMD Instinct MI300X", 192, 5300, 2, (163.4, 163.4, 653.7, 1307.4, 1307.4, 2614.9, 2614.9, 0)),
    Row("TPU v4", 32, 1200, 1, (0, 0, 0, 0, 275, 0, 275, 0)),
    Row("TPU v5 lite;TPU v5e", 16, 820, 1, (0, 0, 0, 0, 197, 0, 394, 0)),
    Row("TPU v5;TPU v5p", 95, 2765, 1, (0, 0, 0, 0, 459, 0, 918, 0)),
    Row("TPU v6 lite;TPU v6e", 32, 1640, 1, (0, 0, 0, 0, 918, 918, 1836, 0)),
    Row("TPU7x;TPU7", 96, 3700, 1, (0, 0, 0, 0, 1153.5, 2307, 0, 0)),  # Half a chip is one device.
)
BY_KIND = {kind: row for row in _ROWS for kind in row.kinds.split(";")}
DEVICE_KINDS = tuple(BY_KIND)
"""The devices whose figures are published, as JAX's `device_kind` names them."""
