"""The default test as docs/statistics.md writes it: dense, in float64, and one feature and one kernel at a time.

The reference shares no code with the engine. It is given the neighbours, positions and matrices of spill-over.
"""

from itertools import product

import numpy as np
import pytest
from scipy import stats
from scipy.interpolate import BSpline
from scipy.stats import false_discovery_control

import simvi_mo as smo
from simvi_mo.data.slots import read_fit
from simvi_mo.effects.cohort import Cohort
from simvi_mo.tl.outcomes import choose_outcome
from simvi_mo.tl.problems import effect_problem


def projector(design):
    design = design / np.linalg.norm(design, axis=0)
    return np.eye(len(design)) - design @ np.linalg.pinv(design, 1e-3)


def cauchy(pvalues, weights):
    return stats.cauchy.sf(np.average(1 / np.tan(np.pi * np.clip(pvalues, 1e-300, 0.99)), weights=weights))


def composition(kinds_near, n_kinds, remove):
    shares = np.array([np.bincount(row[row >= 0], minlength=n_kinds) / max((row >= 0).sum(), 1) for row in kinds_near])
    left, spread, _ = np.linalg.svd(remove @ np.sqrt(shares), full_matrices=False)
    return (left * np.sqrt(spread))[:, spread > 1e-2 * spread[0]][:, :12]


def field(position, piece, spacing):
    bump = BSpline.basis_element([-1.5, -0.5, 0.5, 1.5], extrapolate=False)
    scaled = position / spacing
    grid = product(*(range(int(axis.min()) - 2, int(axis.max()) + 3) for axis in scaled.T))
    bumps = np.column_stack([np.nan_to_num(bump(scaled - knot)).prod(1) for knot in grid])
    return np.hstack([bumps * (piece == each)[:, None] for each in np.unique(piece)])


def spacings(position, piece):
    for spacing in (3, 6, 12, 24, 48, 96):
        if len(piece) >= 2 * len(np.unique(np.column_stack([piece, np.rint(position / spacing)]), axis=0)):
            yield spacing
            if spacing > np.abs(position).max():
                return


class OneType:
    def __init__(self, strata, covariates, depth, fold):
        self.strata, self.fold = np.unique(strata, return_inverse=True)[1], fold
        self.sizes, self.members = np.bincount(self.strata), np.eye(self.strata.max() + 1)[self.strata]
        depth = stats.zscore(depth).clip(-4, 4)
        self.centre = projector(self.members)
        self.columns = self.centre @ np.hstack([covariates, depth, depth**2, depth**3, np.abs(depth) ** 3])
        self.remove = projector(self.columns) @ self.centre
        self.degrees = round(np.trace(self.remove))

    def cross_fitted(self, values):
        values, design = self.centre @ values, np.column_stack([np.ones(len(values)), self.columns])
        axes, spread, _ = np.linalg.svd(design / np.linalg.norm(design, axis=0), full_matrices=False)
        axes, residuals = axes[:, spread > 1e-3], values.copy()
        for held_out in (self.fold == each for each in np.unique(self.fold)):
            # The singular values are roots of the share of each direction that the training folds hold.
            left, support, right = np.linalg.svd(axes[~held_out], full_matrices=False)
            slopes = right.T @ (left.T @ values[~held_out] / support * (support**2 > 0.2))
            residuals[held_out] -= axes[held_out] @ slopes
        return residuals

    def weights(self, residuals):
        squares = residuals**2 / np.mean(residuals**2)
        prior, sums = 10 * np.mean(squares**2) + 1, self.members.T @ squares
        relative = (sums / (sums.sum() / (self.sizes - 1).sum()) + prior) / (self.sizes - 1 + prior)
        return (np.mean(residuals**2) * relative[self.strata]) ** -0.5

    def kernel(self, basis, origin):
        """A field's higher moments ignore the covariates."""
        outer = self.centre if origin == "field" else self.remove
        return outer @ basis @ basis.T @ outer, np.square(self.remove @ basis).sum()

    def pvalue(self, basis, kernel, trace, z, inflation, spilled=None, ambient=0.0, scale=1.0):
        leverage, square, n = kernel.diagonal(), np.square(kernel).sum(), len(z)
        own = leverage / np.maximum(1 - 1 / self.sizes[self.strata], 0.5)
        by_pairs = square - own @ leverage
        own = own * trace / (own @ self.remove.diagonal())
        if spilled is not None:
            pattern = np.square(scale * (basis.T @ spilled)).sum() - own @ spilled**2
            inflation += 0.3**2 * max(pattern, 0) / (own @ z**2) + ambient * n * square / trace**2
        statistic = trace * (np.square(scale * (basis.T @ z)).sum() / (own @ z**2) / inflation - 1)
        skewness = 8 * np.trace(kernel @ kernel @ kernel) / (2 * square) ** 1.5
        skewness += 4 * stats.skew(z) ** 2 * (leverage @ leverage) / trace / np.sqrt(2 * by_pairs)
        return stats.pearson3.sf(statistic / np.sqrt(2 * by_pairs), skewness)


def remove_spill_over(own, rows, residuals, levels, model, nearest):
    """Give the change in the outcome, the ambient step, and a function for the inflation between touching cells."""
    inflow, touching = model.inflow[rows].toarray(), model.within_kind[rows][:, rows].toarray()
    members = np.eye(model.kind.max() + 1)[model.kind]
    means, usual = members.T @ levels / members.sum(0), levels[rows].mean()
    mixed = inflow @ (levels - usual)
    damping = np.log1p(levels[rows]).mean() / np.log1p(usual)
    change = damping * own.cross_fitted(np.log1p((usual + mixed - mixed.mean()).clip(0)))
    noise = np.mean((residuals - change) ** 2)
    richer, poorer = (own.remove @ inflow @ members @ (means - usual).clip(*side) for side in [(0, None), (None, 0)])
    if richer.any():
        prior, slope = 0.3**2 * (richer @ richer) / (richer @ richer + poorer @ poorer), max(richer @ change, 0)
        slope /= richer @ richer
        change *= np.clip(
            1 + slope * (richer @ (residuals - change)) / (slope**2 * richer @ richer + noise / prior), 0, 3
        )
    crowding = own.remove @ touching.sum(1)
    change += crowding * np.clip(crowding @ (residuals - change) / (crowding @ crowding), 0, 2 * noise)
    soup = np.sqrt(members.mean(0) @ (means - usual).clip(0) ** 2)
    apart = np.array([np.isin(np.arange(rows.start, rows.stop), row) for row in nearest[rows, 10:18]])

    def inflation(z, variance):
        products = z @ (touching - apart * touching.sum() / apart.sum()) @ z / variance
        return (1 + max((products / 2 + 1) / (np.square(touching).sum() / 2 + 1), 0) * touching.sum(1).mean() / 2) ** 2

    return change, np.log1p(usual + model.ambient * soup) - np.log1p(usual), inflation


def reference_pvalues(cohort, values):
    """Give types × features, and features, for a log1p outcome without gaps."""
    cells, geometry, model, problem = cohort.predictors, cohort.geometry, cohort.spill_over, cohort.problem
    kind, scale = problem.identities.kind[cohort.rows], problem.inflation**-0.5
    pvalues, detected = np.zeros((2, len(cohort.runs()), values.shape[1]))
    scores, covariance, bias = (
        np.zeros((values.shape[1], len(scale))),
        np.zeros((values.shape[1], len(scale), len(scale))),
        0,
    )
    for code, rows in enumerate(cohort.runs()):
        own = OneType(cells.strata[rows], cells.covariates[rows], cells.technical[rows].astype(float), cells.fold[rows])
        near, position, piece = geometry.nearest[rows], geometry.position[rows], geometry.piece[rows]
        learned = own.remove @ cells.treatment[rows, : len(scale)]
        bases = [("learned", learned)]
        bases += [
            ("composition", composition(np.append(kind, -1)[near[:, :k]], kind.max() + 1, own.remove))
            for k in (6, 18, 60)
        ]
        bases += [("field", field(position, piece, spacing)) for spacing in spacings(position, piece)]
        origins, kernels = [origin for origin, _ in bases], [own.kernel(basis, origin) for origin, basis in bases]
        weights = [(1 if origin == "learned" else 2) / origins.count(origin) for origin in origins]
        alike = (np.append(cells.strata, -1)[near[:, :18]] == cells.strata[rows, None]).mean(1)
        correlation = np.sqrt(18) * np.mean(alike / own.sizes[own.strata])
        correlation += (model.inflow[rows].sum() + model.within_kind[rows].sum()) / len(near) / 2 if model else 0
        bias += len(near) * correlation
        for feature, outcome in enumerate(values.T):
            residuals, spilled, ambient = own.cross_fitted(outcome[rows]), None, 0.0
            if model:
                change, step, by_contact = remove_spill_over(
                    own, rows, residuals, np.expm1(outcome), model, geometry.nearest
                )
                residuals = residuals - change
            weight = own.weights(residuals)
            z = own.remove @ (residuals * weight)
            variance, inflation = z @ z / own.degrees, 1.0
            if model:
                spilled, inflation = own.remove @ (change * weight), by_contact(z, variance)
                ambient = (0.7 * step * weight.mean()) ** 2 / variance
            by_source = [
                own.pvalue(basis, *kernel, z, 1 + len(z) * correlation**2, spilled, ambient, scale)
                if origin == "learned"
                else own.pvalue(basis, *kernel, z, inflation, spilled, ambient)
                for (origin, basis), kernel in zip(bases, kernels, strict=True)
            ]
            pvalues[code, feature] = cauchy(by_source, weights)
            detected[code, feature] = (outcome[rows] > outcome[rows].min()).sum()
            scores[feature] += scale * (learned.T @ z)
            covariance[feature] += variance * learned.T @ learned

    by_feature = []
    for each, counts, score, products in zip(pvalues.T, detected.T, scores, covariance, strict=True):
        pooled = stats.chi2.sf(score @ np.linalg.solve(products, score) / (1 + bias**2 / len(values)), len(score))
        by_feature.append(
            min(cauchy(each, np.sqrt(counts)) / 0.8, stats.combine_pvalues(each).pvalue * 10, pooled * 10, 1)
        )
    return pvalues, np.array(by_feature), detected.T


def qvalues(pvalues, weights):
    return np.maximum(false_discovery_control((pvalues * weights.mean() / weights).clip(0, 1)), pvalues)


@pytest.mark.parametrize("spill_over", [0, 0.25])
def test_pvalues_follow_the_manuals_equations(spill_over):
    adata = smo.datasets.simulate(1200, 80, 0, n_proteins=0, n_sections=2, spill_over=spill_over)["rna"].copy()
    smo.fit(adata, library_key="section", labels_key="cell_type", config={"epochs": 2, "progress": False})
    features = [*adata.var_names[:20], *adata.var_names[20:][adata.var["is_spatial"][20:]][:4]]
    effects, fitted = smo.spatial_effects(adata, features=features), read_fit(adata)
    problem = effect_problem(adata, fitted, choose_outcome(adata, None, fitted, features=features), [], None, None, 0)
    cohort = Cohort.of(problem, problem.usable_rows(), 0)
    assert (cohort.spill_over is not None) == bool(spill_over)

    by_type, by_feature, detected = reference_pvalues(cohort, cohort.outcome.load())
    assert by_type.min() < 1e-4 < 0.5 < by_type.max()
    np.testing.assert_allclose(np.log(effects.by_type["pval"]), np.log(by_type.T.ravel()), rtol=5e-3, atol=5e-3)
    np.testing.assert_allclose(np.log(effects.table["pval"]), np.log(by_feature), rtol=5e-3, atol=5e-3)

    np.testing.assert_array_equal(effects.by_type["n_detected"], detected.ravel())
    np.testing.assert_allclose(effects.table["qval"], qvalues(effects.table["pval"], np.sqrt(detected).sum(1)))
    of_rows = qvalues(effects.by_type["pval"], np.sqrt(detected).ravel())
    expected = np.maximum(of_rows, effects.table["qval"].repeat(detected.shape[1]).to_numpy())
    np.testing.assert_allclose(effects.by_type["qval"], expected)
