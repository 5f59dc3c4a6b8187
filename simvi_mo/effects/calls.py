"""Turn each feature's statistics into q-values, a call, and the paper's label."""

import numpy as np
import pandas as pd

from simvi_mo._utils.multiple_testing import adjust_pvalues

Q_THRESHOLD = 0.05
#: An effect is confounded if more than this share of its sum of squares lies in flagged cells.
_CONFOUNDED_SHARE = 0.5
HUBER_SCALES, INTRINSIC_R2 = 10, 0.6
_HUBER_EPSILON = 1.35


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
    """Fit Huber's line and its scale by reweighting, which is quicker than importing scikit-learn's."""
    if len(points) < 10:
        return (np.nan, np.nan, np.nan)
    design, heights = np.column_stack([points[:, 0], np.ones(len(points))]), points[:, 1]
    weights, scale = np.ones(len(points)), heights.std() + 1e-12
    for _ in range(200):
        line = np.linalg.lstsq(design.T * weights @ design, design.T * weights @ heights, rcond=None)[0]
        distances = np.abs(heights - design @ line) + 1e-12
        scale = np.sqrt(np.mean(np.minimum(distances, _HUBER_EPSILON * scale) ** 2))
        weights = np.minimum(_HUBER_EPSILON * scale / distances, 1)
    return float(line[0]), float(line[1]), float(scale)
