"""What the CPU that Numba compiles for can do. That obeys NUMBA_CPU_FEATURES, whatever the hardware has."""

from llvmlite import binding

from jaxfront._numba._internals import target_features


def _has(*names: str) -> bool:
    features = target_features()
    return all(f"+{name}" in features and f"-{name}" not in features for name in names)


HAS_AVX2 = _has("avx", "avx2")
HAS_AVX512 = HAS_AVX2 and _has("avx512f", "avx512bw")
HAS_AVX512_VNNI = HAS_AVX512 and _has("avx512vnni")

HAS_VNNI = HAS_AVX512_VNNI or (HAS_AVX2 and _has("avxvnni"))
"""Whether one instruction multiplies bytes and sums them in 32 bits."""

REGISTER_LANES = 16 if HAS_AVX512 else 8 if _has("avx") else 4
"""How many 32-bit values fit in one register."""

REGISTERS = 32 if HAS_AVX512 or binding.get_process_triple().startswith(("aarch64", "arm64")) else 16
