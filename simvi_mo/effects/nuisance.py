"""Remove what strata and covariates predict, each cell by a model fitted on the other folds."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse

from simvi_mo._utils.arrays import by_level, column_dots, cross, gram, indicator, levels, whitener
from simvi_mo._utils.products import for_products, product, subtract_product
from simvi_mo._utils.threads import cached
from simvi_mo.effects.predictors import Predictors

#: Beyond this many standard deviations, a depth's square would let one cell set the curve.
_MAX_DEPTH = 4
#: With fewer degrees of freedom left, residuals say nothing of their own variance.
MIN_DEGREES = 5
#: Training folds should hold 80% of any direction's variance. With under this share, a slope on it is extrapolation.
MIN_SUPPORT = 0.2


class Nuisance:
    """Least squares within strata."""

    def __init__(self, predictors: Predictors, adjust_intrinsic: bool, min_support: float = MIN_SUPPORT) -> None:
        self.strata, self.fold = cross(predictors.strata), cross(predictors.fold)
        self.sizes = np.bincount(self.strata)
        self.members = indicator(self.strata).T.tocsr()
        self._summing = for_products(self.members)
        technical = predictors.technical.clip(-_MAX_DEPTH, _MAX_DEPTH)
        curves = (
            indicator(cross(predictors.classes)).toarray()[:, :, None] * np.hstack([technical, technical**2])[:, None]
        )
        parts = [predictors.covariates, technical**3, np.abs(technical) ** 3, curves.reshape(len(technical), -1)]
        raw = np.hstack([*parts, predictors.intrinsic] if adjust_intrinsic else parts, dtype=np.float32)
        #: The first is an intercept, as a fold's training cells need their own.
        self.columns = np.hstack([np.ones((len(raw), 1), np.float32), self.centred(raw)])
        self.columns[:, 1:] *= self.columns[:, 1:].std(0) > 1e-5 * np.abs(raw).max(0)  # constant within strata
        by_fold = np.stack([gram(*[self.columns[rows]] * 2) for _, rows in levels(self.fold)])
        # Each fold has a copy of the columns, so that one product serves all folds' regressions.
        self._in_folds = by_level(self.columns, self.fold)
        self._by_fold = self._in_folds.T.tocsr()
        whole = _whitening(by_fold.sum(0), len(raw))
        variance, axes = np.linalg.eigh(whole.T @ (by_fold.sum(0) - by_fold) @ whole)
        roots = whole @ axes / np.sqrt(np.where(variance > min_support, variance, np.inf))[:, None]
        self._solvers = roots @ roots.transpose(0, 2, 1)
        #: An orthonormal basis of the columns within strata.
        self.axes = orthonormal(self.columns[:, 1:])
        self.degrees = len(raw) - len(self.sizes) - self.axes.shape[1]

    def centred(self, values: np.ndarray) -> np.ndarray:
        means = product(self._summing, values) / self.sizes[:, None].astype(np.float32)
        return np.subtract(values, means if len(means) == 1 else means[self.strata], dtype=np.float32)

    def residualise(self, values: np.ndarray, learner: Any = None, observed: np.ndarray | None = None) -> np.ndarray:
        """Give cross-fitted residuals, by least squares or by a scikit-learn regressor; 0 where not `observed`."""
        if observed is not None:
            return self.residualise(self._without_gaps(values, observed), learner) * observed
        residuals = self.centred(values)
        if learner is not None:
            from sklearn.model_selection import PredefinedSplit, cross_val_predict

            design = self.columns[:, 1:] if self.columns.shape[1] > 1 else self.columns
            for column in residuals.T:
                column -= cross_val_predict(learner, design, column, cv=PredefinedSplit(self.fold))
            return residuals
        products = product(self._by_fold, residuals).reshape(*self._solvers.shape[:2], residuals.shape[1])
        coefficients = self._solvers @ (products.sum(0) - products)
        residuals -= product(self._in_folds, coefficients.reshape(self._by_fold.shape[0], residuals.shape[1]))
        return residuals

    def _without_gaps(self, values: np.ndarray, observed: np.ndarray) -> np.ndarray:
        """Give each column's least-squares residuals among its own observed cells, and 0 elsewhere."""
        counts = np.maximum(self.members @ observed, 1)

        def centred(each: np.ndarray) -> np.ndarray:
            return (each - (self.members @ (each * observed) / counts)[self.strata]) * observed

        # Conjugate gradients, which need one step for a few gaps and never more than there are covariates.
        residuals = centred(np.nan_to_num(values))
        direction, previous, enough = np.float32(0), np.float32(1), 1e-7 * column_dots(residuals, residuals)
        for _ in self.axes.T:
            gradient = self.axes.T @ residuals
            if ((length := column_dots(gradient, gradient)) <= enough).all():
                break
            direction, previous = gradient + direction * (length / previous), length + 1e-30
            moved = centred(self.axes @ direction)
            residuals -= moved * (length * (length > enough) / (column_dots(moved, moved) + 1e-30))
        return residuals

    def projected(self, values: np.ndarray) -> np.ndarray:
        """Give residuals that are exactly orthogonal to strata and covariates."""
        residuals = self.centred(values)
        return subtract_product(residuals, self.axes, product(self.axes.T, residuals))

    @cached
    def strata_axes(self) -> sparse.csr_matrix:
        """An orthonormal basis of the strata."""
        return sparse.csr_matrix(self.members.T @ sparse.diags(self.sizes**-0.5))


def observed_mask(values: np.ndarray) -> np.ndarray | None:
    """Give 1 where there is a value and 0 for a gap, or None if there is no gap."""
    return np.isfinite(values).astype(np.float32) if np.isnan(values.min()) else None


def orthonormal(columns: np.ndarray) -> np.ndarray:
    """Give an orthonormal basis of the columns' span, whatever their units."""
    return columns @ _whitening(gram(columns, columns), len(columns)).astype(np.float32)


def _whitening(products: np.ndarray, n_cells: int) -> np.ndarray:
    scale = np.sqrt(np.where(products.diagonal() > 1e-8 * n_cells, products.diagonal(), np.inf))
    return whitener(products / np.outer(scale, scale), 1e-6) / scale[:, None]
