"""Turn each feature's statistics into q-values, a call, and the paper's label."""

import numpy as np
import pandas as pd

from simvi_mo._utils.multiple_testing import adjust_pvalues

Q_THRESHOLD = 0.05
#: An effect is confounded if more than this share of its sum of squares lies in flagged cells.
_CONFOUNDED_SHARE = 0.5
HUBER_SCALES, INTRINSIC_R2 = 10, 0.6
#: Fewer features cannot tell a line's outliers from its spread.
_MIN_HUBER_FEATURES = 10
#: Below this, a spread of R² is rounding error.
_MIN_SCALE = 1e-12
#: In units of the last scale: far beyond Huber's 1.35, and near enough to 1 for the optimiser's tolerances.
_FAR_OUT, _WELL_SCALED = 100, 0.1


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
    """Give the slope, intercept and scale of the robust line through `points`."""
    from sklearn.linear_model import HuberRegressor

    if len(points) < _MIN_HUBER_FEATURES:
        return (np.nan, np.nan, np.nan)
    centre, spread = points[:, 0].mean(), points[:, 0].std() + _MIN_SCALE
    x, y = (points[:, :1] - centre) / spread, points[:, 1]
    slope, intercept, scale = 0.0, np.median(y), y.std()
    # Null features' R² can be a millionth of a response's, where one fit stops short. So zoom in on the residuals.
    # Clipping them changes nothing, as the line depends only on which side an outlier is.
    while scale > _MIN_SCALE:
        residuals = ((y - slope * x[:, 0] - intercept) / scale).clip(-_FAR_OUT, _FAR_OUT)
        try:
            line = HuberRegressor(alpha=0, max_iter=1000).fit(x, residuals)
        except ValueError:  # its line search found no step that improves on the start
            break
        slope, intercept = slope + line.coef_[0] * scale, intercept + line.intercept_ * scale
        scale *= line.scale_
        if line.scale_ > _WELL_SCALED:
            break
    return float(slope / spread), float(intercept - slope * centre / spread), float(max(scale, _MIN_SCALE))
