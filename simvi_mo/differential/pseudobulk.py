"""Test a contrast against the variation between samples, with each sample's side of it as one observation."""

import numpy as np
from scipy import optimize, special, stats

from simvi_mo.differential.contrast import GroupDifference, TooFewError, orthonormal

_MAX_PRIOR_FREEDOM = 20


def pseudobulk_units(samples: np.ndarray, in_group: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Number each cell's sample and side, and give columns that pair the sides if most samples have both."""
    found, units = np.unique(2 * samples + in_group, return_inverse=True)
    n_group, n_reference = int((found % 2).sum()), int((found % 2 == 0).sum())
    if min(n_group, n_reference) < 2:
        raise TooFewError(
            f"A test across samples needs two or more on each side, but the group is in {n_group} and the reference "
            f"in {n_reference}. Add samples, or leave out sample_key to compare cells."
        )
    names, n_sides = np.unique(found // 2, return_counts=True)
    paired = np.mean(n_sides == 2) > 0.5
    return units, (samples[:, None] == (names if paired else names[:0])).astype(float)


def pseudobulk_pvalues(
    result: GroupDifference, units: np.ndarray, in_group: np.ndarray, covariates: np.ndarray, exposure: np.ndarray
) -> np.ndarray:
    """Give two-sided p-values of a moderated t-test on the units' totals, less what their cells' covariates predict."""
    first = np.unique(units, return_index=True)[1]
    sizes = np.bincount(units, exposure)
    # Sampling noise falls with a unit's size and differences between samples do not.
    root = (1 / sizes + 1 / np.median(sizes))[:, None] ** -0.5
    by_sample = covariates[first][:, (covariates == covariates[first][units]).all(0)]
    design = orthonormal(np.column_stack([np.ones(len(first)), by_sample]) * root)
    side = in_group[first] * root[:, 0]
    side -= design @ (design.T @ side)
    side /= np.linalg.norm(side)
    freedom = len(first) - design.shape[1] - 1
    if freedom < 1:
        raise TooFewError("There are too few samples for these covariates. Drop a covariate, or add samples.")

    tested = ~np.isnan(result.score)
    pvalues = np.full(len(tested), np.nan)
    if tested.any():
        values = result.unit_residuals[:, tested] / sizes[:, None] * root / np.sqrt(result.variance[tested])
        difference = side @ values
        scatter = ((values - design @ (design.T @ values) - np.outer(side, difference)) ** 2).sum(0) / freedom
        prior, prior_freedom = _variance_prior(scatter, freedom, np.log(result.variance[tested]))
        moderated = (freedom * scatter + prior_freedom * prior) / (freedom + prior_freedom)
        pvalues[tested] = 2 * stats.t.sf(np.abs(difference) / np.sqrt(moderated), freedom + prior_freedom)
    return pvalues


def _variance_prior(scatter: np.ndarray, freedom: int, abundance: np.ndarray) -> tuple[np.ndarray, float]:
    """Fit a scaled inverse chi-square prior, with a trend in abundance, by moments of log variances (Smyth 2004)."""
    logs = (
        np.log(np.maximum(scatter, 1e-4 * scatter.mean() + 1e-30)) - special.digamma(freedom / 2) + np.log(freedom / 2)
    )
    basis = orthonormal(np.vander(abundance - abundance.mean(), min(1 + len(logs) // 50, 4)))
    trend = basis @ (basis.T @ logs)
    excess = np.var(logs - trend) - special.polygamma(1, freedom / 2)
    half = min(_MAX_PRIOR_FREEDOM, freedom * len(logs) / 10) / 2
    if excess > special.polygamma(1, half):
        half = optimize.brentq(lambda x: special.polygamma(1, x) - excess, 1e-3, half)
    return np.exp(trend + special.digamma(half) - np.log(half)), 2 * half
