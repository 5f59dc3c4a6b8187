"""Turn statistics into q-values and calls, by cell type and by feature, and give the paper's label."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special

from simvi_mo._utils.multiple_testing import adjust_pvalues, cauchy_combination
from simvi_mo.effects.cell_type import CONSTANT, FIXED, NOTES, TOO_FEW_CELLS, is_estimated
from simvi_mo.effects.sums import EffectSums

#: The false discovery rate that the field reports by convention.
Q_THRESHOLD = 0.05
#: An effect is confounded if subtypes explain most of it, and what is left within them would not be a discovery.
SUBTYPE_SHARE, WITHIN_SUBTYPES = 0.5, 0.001
#: Bonferroni weights of a feature's best type, which serves most real responses, all types summed, and one slope.
FEATURE_WEIGHTS = (0.8, 0.1, 0.1)
_CALLS = np.array(["untested", "confounded", "response", "spill-over", "none"], object)
#: The thresholds of the paper's label: in scales above the Huber line, and in ``r2_intrinsic``.
HUBER_SCALES, INTRINSIC_R2 = 10, 0.6
#: Fewer features cannot tell a line's outliers from its spread.
_MIN_HUBER_FEATURES = 10
#: Below this, a spread of R² is rounding error.
_MIN_SCALE = 1e-12
#: In units of the last scale: far beyond Huber's 1.35, and near enough to 1 for the optimiser's tolerances.
_FAR_OUT, _WELL_SCALED = 100, 0.1


def _across_types(pvalues: np.ndarray, pooled: np.ndarray) -> np.ndarray:
    """Give a feature's weighted p-value from the sum of its types' evidence, and from one slope for them all."""
    summed = special.chdtrc(2 * np.isfinite(pvalues).sum(0).clip(1), -2 * np.nansum(np.log(pvalues), 0))
    return np.fmin(summed / FEATURE_WEIGHTS[1], pooled / FEATURE_WEIGHTS[2])


def tabulate(sums: EffectSums, of_removed_cells: np.ndarray | bool = False) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Give the table by feature and the one by feature and type. `Problem` describes `of_removed_cells`."""
    by_feature, by_type, drivers = sums.by_feature, sums.by_type, sums.drivers
    # Power grows with the root of the number of cells in which a feature is seen.
    pvalues, uncorrected, weights = by_type["pval"], by_type["uncorrected"], np.sqrt(by_type["n_detected"])
    pval = cauchy_combination(pvalues, weights)
    # Types can share a field beside an exposure, so their evidence for one does not add up.
    if drivers.exposures is None:
        pval = np.minimum(pval / FEATURE_WEIGHTS[0], _across_types(pvalues, by_feature["pooled"])).clip(0, 1)
    qval = adjust_pvalues(pval, (weights * np.isfinite(pvalues)).sum(0))

    # No type is called in a feature that is not, or features with one false type would pass for discoveries.
    qvalues = np.maximum(adjust_pvalues(pvalues, weights), qval)
    significant = (qvalues < Q_THRESHOLD) & ~np.asarray(of_removed_cells)
    confounded = significant & (by_type["within_subtypes"] > WITHIN_SUBTYPES)
    # At least half of the evidence, on the scale of log p, must have gone with the spill-over.
    spilled = ~significant & (adjust_pvalues(uncorrected, weights) < Q_THRESHOLD) & (pvalues**2 > uncorrected)
    spilled |= (qvalues < Q_THRESHOLD) & ~significant
    sources = np.append(sums.senders, "")
    r2_spatial = _share(by_type["effect_squares"], by_type["residual_squares"], np.isfinite(pvalues))
    columns = {
        "n_cells": by_type["n_cells"],
        "n_detected": by_type["n_detected"],
        "r2_spatial": r2_spatial,
        "pval": pvalues,
        "qval": qvalues,
        "call": _CALLS[np.select([np.isnan(pvalues), confounded, significant, spilled], range(4), 4)],
        "spill_share": by_type["spill_share"].astype(np.float64),
        "spill_source": sources[np.where(by_type["spill_share"] > 0, by_type["spill_source"], -1)],
        "identity_share": np.where(significant, by_type["identity_share"], np.nan),
        "note": np.array(NOTES, object)[by_type["note"]],
        **drivers.named(significant & ~confounded, r2_spatial),
    }
    features, types = sums.features, sums.types
    names = {"feature": features.repeat(len(types)), "cell_type": np.tile(types, len(features))}
    rows = pd.DataFrame(names | {name: values.T.ravel() for name, values in columns.items()})

    responds = (significant & ~confounded).any(0)
    doubted = ~responds & confounded.any(0)
    # Evidence can be clear in the types together and in none alone, unless it is what spill-over leaves.
    responds |= (qval < Q_THRESHOLD) & ~doubted & ~spilled.any(0) & ~np.asarray(of_removed_cells)
    call = _CALLS[np.select([np.isnan(pval), doubted, responds, spilled.any(0)], range(4), 4)]
    estimated = is_estimated(by_type["note"])
    table = {
        "r2_intrinsic": 1 - _share(by_type["beyond_identity"].sum(0), by_feature["total"], estimated),
        "r2_spatial": _share(by_type["effect_squares"].sum(0), by_type["residual_squares"].sum(0), estimated),
        "pval": pval,
        "qval": qval,
        "call": call,
        "spill_over": call == "spill-over",
        "confounded": call == "confounded",
        "note": _notes(by_type, by_feature["total"]),
    }
    return pd.DataFrame(table, features), rows


def with_labels(table: pd.DataFrame) -> tuple[pd.DataFrame, tuple[float, float, float]]:
    """Give the table with the paper's label, and the slope, intercept and scale of its Huber line."""
    slope, intercept, scale = huber = _huber_line(table[["r2_intrinsic", "r2_spatial"]].dropna().to_numpy())
    outlying = table["r2_spatial"] - slope * table["r2_intrinsic"] - intercept > HUBER_SCALES * scale
    # Shrinkage leaves null features so close to zero that mere noise can be an outlier.
    kinds = [outlying & (table["call"] == "response"), table["r2_intrinsic"] > INTRINSIC_R2]
    label = np.select(kinds, ["spatial-induced", "intrinsic-specific"], "other")
    return table.drop(columns="note").assign(label=label, note=table["note"]), huber


def _share(part: np.ndarray, whole: np.ndarray, known: ArrayLike) -> np.ndarray:
    return (part.astype(np.float64) / np.where(np.logical_and(known, whole > 0), whole, np.nan)).clip(0, 1)


def _notes(by_type: dict[str, np.ndarray], total: np.ndarray) -> np.ndarray:
    """Give the reason that holds in the type that came nearest to a test."""
    notes = by_type["note"]
    note = np.where((notes == 0).any(0), 0, notes.max(0))
    # A feature that is constant within each type can still differ between them.
    note = np.where((note == CONSTANT) & (total > 0), FIXED, note)
    text = np.array(NOTES, object)[note]
    too_few = note == TOO_FEW_CELLS
    text[too_few] = [f"{NOTES[TOO_FEW_CELLS]} ({count})" for count in by_type["n_cells"].sum(0)[too_few]]
    return text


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
