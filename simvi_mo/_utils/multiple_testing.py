"""Multiple-testing correction."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import false_discovery_control


def adjust_pvalues(pvalues: ArrayLike, weights: np.ndarray | None = None) -> np.ndarray:
    """Give Benjamini–Hochberg q-values. Untested (NaN) entries stay NaN and do not count.

    `weights` must not depend on a null test's p-value (Genovese et al. 2006).
    """
    pvalues = np.asarray(pvalues, np.float64)
    qvalues = np.full(pvalues.shape, np.nan)
    tested = ~np.isnan(pvalues)
    if tested.any():
        relative = 1 if weights is None else weights[tested] / weights[tested].mean()
        qvalues[tested] = false_discovery_control(np.clip(pvalues[tested] / relative, 0, 1))
    return np.maximum(qvalues, pvalues.clip(0, 1))


def cauchy_combination(pvalues: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Join p-values along the first axis, however they depend on each other (Liu and Xie 2020). NaN is skipped."""
    weights = np.where(np.isnan(pvalues), 0, weights.reshape(len(weights), -1))
    # The cap keeps one p-value near 1 from outvoting a small one.
    terms = 1 / np.tan(np.pi * np.clip(np.nan_to_num(pvalues), 1e-300, 0.99))
    total = weights.sum(0)
    return np.arctan2(1, (weights * terms).sum(0) / np.where(total > 0, total, np.nan)) / np.pi
