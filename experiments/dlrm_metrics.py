"""The quality of click predictions, from labels of 0 and 1 and predicted log-odds."""

import math

import numpy as np


def auc(labels: np.ndarray, logits: np.ndarray) -> float:
    """The chance that a click outscores a non-click, with half for a tie. NaN if one kind is absent."""
    clicks, others = logits[labels == 1], np.sort(logits[labels == 0])
    if not len(clicks) or not len(others):
        return math.nan
    beaten = sum(int(np.searchsorted(others, clicks, side).sum()) for side in ("left", "right"))
    return beaten / (2 * len(clicks) * len(others))


def log_loss(labels: np.ndarray, logits: np.ndarray) -> float:
    return float(np.logaddexp(0, np.where(labels == 1, -logits, logits)).mean(dtype=np.float64))


def constant_log_loss(labels: np.ndarray) -> float:
    """That of always predicting the share of clicks."""
    share = float(labels.mean(dtype=np.float64))
    return -sum(p * math.log(p) for p in (share, 1 - share) if p)
