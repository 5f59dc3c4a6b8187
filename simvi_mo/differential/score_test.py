"""The default test for a difference between two groups of cells."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from simvi_mo.differential.contrast import contrast, curve_basis
from simvi_mo.differential.noise import could_be_noise, cut_from_noise, null_spread
from simvi_mo.differential.pseudobulk import pseudobulk_pvalues, pseudobulk_units

#: Saturation per unit of detection rate: 0.5 for Poisson counts, and more as the cells' rates vary.
_SATURATION = 1.0


@dataclass(frozen=True)
class Comparison:
    """The `rows` of a matrix that are compared. The other arrays follow `rows`."""

    matrix: Any
    rows: np.ndarray
    in_group: np.ndarray
    depth: np.ndarray
    #: Relative depth for counts, and ones for values that were normalised.
    exposure: np.ndarray
    samples: np.ndarray | None
    binary: bool


def score_test(comparison: Comparison, design: np.ndarray, embedding: np.ndarray | None) -> tuple[pd.DataFrame, bool]:
    """Test each feature given `design`, and tell whether the groups were cut from noise.

    `embedding` has the stored coordinates, if any, that the groups may have been clustered from; None skips that check.
    """
    matrix, rows = comparison.matrix, comparison.rows
    # Comparing shares of the total fails if values saturate with depth, as binary ones do. Comparing cells of equal
    # depth fails if one group was sequenced less, as its deepest kinds of cell then meet the other's shallowest.
    with_depth = np.column_stack([design, curve_basis(np.log(comparison.depth), 4 if len(rows) >= 100 else 2)])
    at_equal_depth, variance = _one_test(comparison, with_depth)
    by_share = _one_test(comparison, design)[0]
    if comparison.binary:
        _scale_scores(by_share, _beyond_saturation(by_share, comparison))
    table = _weaker(by_share, at_equal_depth)
    scores = at_equal_depth["score"].to_numpy()
    spread = null_spread(scores, variance)
    if embedding is None or not could_be_noise(scores, spread, len(rows)):
        return table, False
    if not cut_from_noise(matrix, rows, comparison.in_group, covariates=with_depth, embedding=embedding):
        return table, False
    _scale_scores(table, 1 / spread)
    return table, True


def _scale_scores(table: pd.DataFrame, factors: np.ndarray) -> None:
    table["score"] *= factors
    table["pval"] = np.maximum(table["pval"], 2 * stats.norm.sf(table["score"].abs()))


def _beyond_saturation(table: pd.DataFrame, comparison: Comparison) -> np.ndarray:
    """Give the share of each binary feature's fold change that the groups' depths cannot account for.

    A feature that is often detected gains little from depth, which leaves more of the total to the rare ones.
    """
    depths = [comparison.exposure[side].mean() for side in (comparison.in_group, ~comparison.in_group)]
    detected = (table["mean_group"] * depths[0] + table["mean_reference"] * depths[1]).to_numpy().clip(0, 2) / 2
    typical = detected @ detected / detected.sum()
    tolerance = abs(np.log2(depths[0] / depths[1])) * _SATURATION * np.maximum(detected, typical)
    return np.maximum(1 - tolerance / np.maximum(table["log2fc"].abs().to_numpy(), 1e-9), 0)


def _one_test(comparison: Comparison, design: np.ndarray) -> tuple[pd.DataFrame, np.ndarray]:
    in_group, exposure, units = comparison.in_group, comparison.exposure, None
    if comparison.samples is not None:
        units, pairing = pseudobulk_units(comparison.samples, in_group)
        design = np.column_stack([design, pairing])
    result = contrast(comparison.matrix, comparison.rows, in_group, design, exposure=exposure, units=units)
    pvalues = 2 * stats.t.sf(np.abs(result.score), result.degrees_of_freedom)
    if units is not None:
        # A few samples can agree by luck, but cannot be surer than their cells.
        pvalues = np.maximum(pvalues, pseudobulk_pvalues(result, units, in_group, design, exposure))
    means = {"mean_group": result.mean_group, "mean_reference": result.mean_reference}
    table = pd.DataFrame({"log2fc": result.log2_ratio(), "pval": pvalues, "score": result.score, **means})
    return table, result.variance


def _weaker(first: pd.DataFrame, second: pd.DataFrame) -> pd.DataFrame:
    """Give each feature's less significant result, and no difference if the two point opposite ways."""
    table = first.mask((second["pval"] > first["pval"]) | second["pval"].isna(), second, axis=0)
    table.loc[first["score"] * second["score"] < 0, ["pval", "score"]] = 1.0, 0.0
    return table
