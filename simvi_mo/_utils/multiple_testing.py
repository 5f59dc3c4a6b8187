"""Multiple-testing correction."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import false_discovery_control


def adjust_pvalues(pvalues: ArrayLike) -> np.ndarray:
    """Give Benjamini–Hochberg q-values. Untested (NaN) entries stay NaN and do not count."""
    pvalues = np.asarray(pvalues, np.float64)
    qvalues = np.full(pvalues.shape, np.nan)
    tested = ~np.isnan(pvalues)
    if tested.any():
        qvalues[tested] = false_discovery_control(np.clip(pvalues[tested], 0, 1))
    return qvalues
