"""What the CPU that Numba compiles for can do."""

from llvmlite import binding

from jaxfront._numba._internals import target_features


def _has(*names: str) -> bool:
    """Asks Numba's target, not the hardware, so that NUMBA_CPU_FEATURES is obeyed."""
    features = target_features()
    return all(f"+{name}" in features and f"-{name}" not in features for name in names)


HAS_AVX512 = _has("avx", "avx2", "avx512f", "avx512bw")
HAS_WIDE_VNNI = HAS_AVX512 and _has("avx512vnni")

HAS_VNNI = HAS_WIDE_VNNI or _has("avx", "avx2", "avxvnni")
"""Whether `multiply_add` takes packed bytes, and sums them in 32 bits."""

HAS_PAIRS = not HAS_VNNI and _has("avx", "avx2")
"""Whether `multiply_add` takes packed bytes, but sums them in pairs of 16 bits, to be joined by `joined`."""

HAS_INT8 = HAS_VNNI or HAS_PAIRS

REGISTER_LANES = 16 if HAS_AVX512 else 8 if _has("avx") else 4
"""How many 32-bit values fit in one register."""

REGISTERS = 32 if HAS_AVX512 or binding.get_process_triple().startswith(("aarch64", "arm64")) else 16
