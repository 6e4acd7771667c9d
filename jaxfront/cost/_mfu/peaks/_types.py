"""The names of the types in which products run."""

PEAK_TYPES = ("float64", "float32", "tf32", "float16", "bfloat16", "fp8", "int8", "fp4")
"""The types for which a peak may be published."""

_ALIASES = {
    "fp64": "float64",
    "fp32": "float32",
    "tensorfloat32": "tf32",
    "fp16": "float16",
    "bf16": "bfloat16",
    "float8_e4m3fn": "fp8",
    "float8_e4m3fnuz": "fp8",
    "float8_e5m2": "fp8",
    "float8_e5m2fnuz": "fp8",
    "float4_e2m1fn": "fp4",
    "uint8": "int8",
}


def short_name(name: str) -> str:
    """One name for the types that share a peak."""
    return _ALIASES.get(name, name)
