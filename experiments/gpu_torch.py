"""The GPU benchmark's ops as one would write them in PyTorch. Each returns seconds a call and its answer."""

from collections.abc import Callable

import numpy as np
import torch

from experiments.gpu_timing import seconds_per_call

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _timed(call: Callable[[], torch.Tensor], budget_seconds: float) -> tuple[float, np.ndarray]:
    wait = torch.cuda.synchronize if DEVICE == "cuda" else lambda: None
    seconds = seconds_per_call(call, lambda _: wait(), budget_seconds)
    return seconds, call().cpu().numpy()


def _words(array: np.ndarray) -> torch.Tensor:
    return torch.tensor(np.ascontiguousarray(array).view(np.int32), device=DEVICE)


def assign(
    x: np.ndarray, centroids: np.ndarray, dtype: str, budget_seconds: float
) -> tuple[float, np.ndarray]:
    """A product in `dtype`, with TF32 for float32, and an argmin. Close calls may come out wrong."""
    torch.set_float32_matmul_precision("high")
    x, centroids = (torch.tensor(a, device=DEVICE).to(getattr(torch, dtype)) for a in (x, centroids))
    return _timed(
        lambda: torch.addmm(centroids.square().sum(1), x, centroids.T, alpha=-2).argmin(1), budget_seconds
    )


def lookup(
    directory: np.ndarray, keys: np.ndarray, homes: np.ndarray, budget_seconds: float
) -> tuple[float, np.ndarray]:
    """Probes and stamps under LRU, for keys that are all present. It is given their buckets for free."""
    directory, keys, homes = _words(directory), _words(keys.T), _words(homes).long()
    words, ways = len(keys), directory.shape[2]

    def probe() -> torch.Tensor:
        way = (directory[:words, homes] == keys[:, :, None]).all(0).byte().argmax(1)
        directory[words:, homes, way] = 1
        return homes * ways + way

    return _timed(probe, budget_seconds)
