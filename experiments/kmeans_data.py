"""The data sets of the KMeans benchmarks, all float32."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np


def gpt2_embeddings() -> np.ndarray:
    """GPT-2's 50,257 x 768 token embeddings (OpenAI, 2019), downloaded once from Hugging Face."""
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    with safe_open(hf_hub_download("openai-community/gpt2", "model.safetensors"), "np") as file:
        return file.get_tensor("wte.weight")


def gaussian(rows: int, columns: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((rows, columns), np.float32)


def groups(rows: int, columns: int, count: int, spread: float) -> np.ndarray:
    """Standard normal rows about `count` centres, whose coordinates are uniform within `spread` of zero."""
    random = np.random.default_rng(1)
    centres = random.uniform(-spread, spread, (count, columns)).astype(np.float32)
    return gaussian(rows, columns) + centres[random.integers(count, size=rows)]


class DataSet(NamedTuple):
    make: Callable[[], np.ndarray]
    k: int
    iterations: int = 10


DATA_SETS = {
    "gpt2": DataSet(gpt2_embeddings, 1024),
    "gaussian": DataSet(functools.partial(gaussian, 200_000, 256), 1024),
    "blobs": DataSet(functools.partial(groups, 100_000, 256, 2560, 10), 2560),
    "narrow": DataSet(functools.partial(gaussian, 500_000, 32), 64),
    "ragged": DataSet(functools.partial(gaussian, 200_000, 100), 1000),
    "index": DataSet(functools.partial(gaussian, 131_072, 128), 65_536, iterations=1),
    "far_groups": DataSet(functools.partial(groups, 100_000, 256, 4, 1e4), 1024),
}


def inertia(x: np.ndarray, centroids: np.ndarray) -> float:
    """In float64 NumPy, so that no contender marks its own work."""
    c, step = centroids.astype(np.float64), max(1, 2**22 // len(centroids))
    squares, total = (c * c).sum(1), 0.0
    for start in range(0, len(x), step):
        block = x[start : start + step].astype(np.float64)
        total += np.square(block - c[(squares - 2 * block @ c.T).argmin(1)]).sum()
    return float(total)
