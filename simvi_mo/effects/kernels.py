"""The variance-component score test of one basis, and the ridge fit on it. docs/statistics.md has the equations."""

from __future__ import annotations

import numpy as np
from scipy import sparse, special

from simvi_mo._utils.matrices import Matrix
from simvi_mo.effects.nuisance import Nuisance

#: Enough for the smooth part of a ridge fit, which is all that noise leaves.
_SWEEPS = 8
#: Sparse counts raise the moments beyond the third as well. Without this, p-values under 2e-5 are thrice too common.
SKEW_MARGIN = 2


class Kernel:
    """K = M B Bᵀ M, for a basis B and the projection M that removes strata and covariates."""

    def __init__(self, basis: Matrix, nuisance: Nuisance) -> None:
        """A dense basis is projected at once. A sparse one stays sparse, and its overlap is tracked."""
        strata = nuisance.strata_axes()
        if isinstance(basis, np.ndarray):
            self.basis = nuisance.projected(basis)
            self._transposed = self.basis.T
            products = sparse.csr_matrix(self.basis.T.astype(np.float64) @ self.basis)
            overlap, by_covariates = sparse.csr_matrix((basis.shape[1], strata.shape[1])), 0.0
            leverage = np.square(self.basis, dtype=np.float64).sum(1)
        else:
            self.basis, self._transposed, exact = basis, basis.T.tocsr(), basis.astype(np.float64)
            products, overlap = (exact.T @ exact).tocsr(), (exact.T @ strata).tocsr()
            by_covariates = np.square(self._transposed @ nuisance.axes).sum()
            by_stratum = _column_squares(overlap) / nuisance.sizes
            knots_strata = overlap[exact.indices, np.repeat(nuisance.strata, np.diff(exact.indptr))]
            crossed = np.add.reduceat(exact.data * np.asarray(knots_strata).ravel(), exact.indptr[:-1])
            leverage = _column_squares(exact.T) - 2 * crossed / np.sqrt(nuisance.sizes)[nuisance.strata]
            leverage += by_stratum[nuisance.strata]
        self.products, self._overlap = products.astype(np.float32), overlap.astype(np.float32)
        self._mass = np.asarray(abs(self.products).sum(1))
        self.trace = max(leverage.sum() - by_covariates, 0)
        self.trace_of_square, self._trace_of_cube = _traces(products, overlap)

        # A residual's variance falls short of 1 by its cell's share in the fit of the nuisance.
        left = np.maximum(1 - 1 / nuisance.sizes[nuisance.strata] - np.square(nuisance.axes).sum(1), 0)
        weights = leverage / np.maximum(1 - 1 / nuisance.sizes[nuisance.strata], 0.5)
        self.weights = (weights * self.trace / max(weights @ left, 1e-300)).astype(np.float32)
        self._by_pairs = self.trace_of_square - weights @ leverage
        self._leverage_squares = leverage @ leverage

    @property
    def testable(self) -> bool:
        """Whether pairs of different cells hold a part of the kernel that rounding error cannot."""
        return bool(self.trace > 1e-6 and self._by_pairs > 0.05 * self.trace_of_square)

    def project(self, residuals: np.ndarray) -> np.ndarray:
        """Give Bᵀ r, whose square is rᵀ K r. `residuals` must be orthogonal to the nuisance."""
        return self._transposed @ residuals

    def diagonal(self, squares: np.ndarray) -> np.ndarray:
        """Give the part of rᵀ K r that each cell makes with itself, which is its mean under the null hypothesis."""
        return (self.weights @ squares).astype(np.float64) + 1e-30

    def pvalues(self, excess: np.ndarray, skewness: np.ndarray, crowding: np.ndarray | float = 1.0) -> np.ndarray:
        """Refer the sum over pairs of different cells to the chi-square distribution with its first three moments.

        `skewness` is the residuals'. `crowding` is above 1 where the measured cells lie together.
        """
        variance = 2 * self._by_pairs
        of_kernel = 8 * self._trace_of_cube / (2 * self.trace_of_square) ** 1.5
        of_residuals = SKEW_MARGIN * 2 * skewness**2 * self._leverage_squares / self.trace / variance**0.5
        degrees = 8 / (crowding * (of_kernel + of_residuals) ** 2)
        statistic = excess / np.sqrt(variance * crowding)
        return special.chdtrc(degrees, np.maximum(degrees + statistic * np.sqrt(2 * degrees), 0))

    def ridge(self, projection: np.ndarray, excess: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give the posterior mean coefficients under the prior variance that `excess` implies, and their degrees."""
        penalty = (self._by_pairs / np.maximum(excess, 1e-9 * self.trace)).astype(np.float32)
        if isinstance(self.basis, np.ndarray):
            variance, axes = np.linalg.eigh(self.products.toarray())
            shrinkage = 1 / (variance.clip(0)[:, None] + penalty)
            return (axes @ (axes.T @ projection * shrinkage)).astype(np.float32), variance @ shrinkage
        # Jacobi sweeps with row sums for the diagonal, which converge, and fastest on the smoothest patterns.
        step = 1 / (self._mass + penalty)
        coefficients = step * projection
        for _ in range(_SWEEPS):
            explained = self.products @ coefficients - self._overlap @ (self._overlap.T @ coefficients)
            coefficients += step * (projection - explained - penalty * coefficients)
        # A Gaussian kernel in a plane has eigenvalues that fall geometrically from this one.
        largest = 2 * self.trace_of_square / self.trace
        return coefficients, np.minimum(self.trace / largest * np.log1p(largest / penalty), len(coefficients))


def _column_squares(matrix: sparse.spmatrix) -> np.ndarray:
    return np.asarray(matrix.multiply(matrix).sum(0)).ravel()


def _traces(products: sparse.csr_matrix, overlap: sparse.csr_matrix) -> tuple[float, float]:
    """Give the traces of the square and the cube of A − C Cᵀ, without forming it."""
    once, inner = products @ overlap, overlap.T @ overlap
    outer = overlap.T @ once
    square = products.multiply(products).sum() - 2 * outer.trace() + inner.multiply(inner).sum()
    cube = (products @ products).multiply(products).sum() - 3 * once.multiply(once).sum()
    return square, cube + 3 * inner.multiply(outer).sum() - (inner @ inner).multiply(inner).sum()
