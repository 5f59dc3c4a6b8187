"""Turn each feature's statistics into q-values, a call, and the paper's label."""

import warnings

import numpy as np
import pandas as pd

from simvi_mo.arrays import subsample
from simvi_mo.stats import adjust_pvalues

Q_THRESHOLD = 0.05
#: An effect is confounded if more than this share of its sum of squares lies in flagged cells.
_CONFOUNDED_SHARE = 0.5
HUBER_SCALES, INTRINSIC_R2 = 10, 0.6


def complete_table(
    table: pd.DataFrame, flagged_share: np.ndarray, notes: np.ndarray
) -> tuple[pd.DataFrame, tuple[float, float, float]]:
    """Give the finished table, and the slope, intercept and scale of its Huber line."""
    qval = adjust_pvalues(table["pval"])
    spill_over, confounded = (table["spill_over"] == 1) & (qval < Q_THRESHOLD), flagged_share > _CONFOUNDED_SHARE
    conditions = [np.isnan(qval), qval >= Q_THRESHOLD, spill_over, confounded]
    call = np.select(conditions, ["untested", "none", "spill-over", "confounded"], "response")
    slope, intercept, scale = huber = _huber_line(table[["r2_intrinsic", "r2_spatial"]].dropna().to_numpy())
    outlying = table["r2_spatial"] - slope * table["r2_intrinsic"] - intercept > HUBER_SCALES * scale
    # Shrinkage leaves null features so close to zero that mere noise can be an outlier.
    kinds = [outlying & (call == "response"), table["r2_intrinsic"] > INTRINSIC_R2]
    label = np.select(kinds, ["spatial-induced", "intrinsic-specific"], "other")
    added = {"qval": qval, "call": call, "spill_over": spill_over, "confounded": confounded, "label": label}
    return table.drop(columns="spill_over").assign(**added, note=notes.astype(str)), huber


def _huber_line(points: np.ndarray) -> tuple[float, float, float]:
    if len(points) < 10:
        return (np.nan, np.nan, np.nan)
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import HuberRegressor

    points = points[subsample(np.arange(len(points)), 10_000, 0)]
    unit = points[:, 1].mean() or 1.0
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        try:
            line = HuberRegressor().fit(points[:, :1], points[:, 1] / unit)
        except ValueError:  # its optimiser gives up when most points lie exactly on a line
            return (np.nan, np.nan, np.nan)
    return float(line.coef_[0] * unit), float(line.intercept_ * unit), float(line.scale_ * unit)
