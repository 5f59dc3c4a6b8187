"""The variance-component score test of one basis, and the ridge fit on it. docs/statistics.md has the equations."""

from __future__ import annotations

import numpy as np
from scipy import sparse, special

from simvi_mo._utils.arrays import gram
from simvi_mo._utils.matrices import Matrix
from simvi_mo._utils.products import for_products, padded, product, subtract_product
from simvi_mo._utils.threads import cached
from simvi_mo.effects.nuisance import Nuisance

#: Enough for the smooth part of a ridge fit, which is all that noise leaves.
_SWEEPS = 8
#: Sparse counts raise the moments beyond the third as well. Without this, p-values under 2e-5 are thrice too common.
SKEW_MARGIN = 2


class Kernel:
    """K = M B Bᵀ M, for a basis B and the projection M that removes strata and covariates."""

    def __init__(self, basis: Matrix, nuisance: Nuisance) -> None:
        """A dense basis is projected at once. A sparse one stays sparse, and its overlap is tracked."""
        strata = nuisance.strata_axes
        if isinstance(basis, np.ndarray):
            basis = nuisance.projected(basis)
            #: Bᵀ.
            self.by_column = basis.T
            products = sparse.csr_matrix(gram(basis, basis))
            overlap, by_covariates = sparse.csr_matrix((basis.shape[1], strata.shape[1])), 0.0
            leverage = np.square(basis, dtype=np.float64).sum(1)
        else:
            self.by_column = basis.T.tocsr()
            exact, by_knot = _in_precision(basis, np.float64), _in_precision(self.by_column, np.float64)
            products, overlap = by_knot @ exact, by_knot @ strata
            by_covariates = np.square(by_knot @ nuisance.axes).sum()
            by_stratum = _column_squares(overlap) / nuisance.sizes
            overlap.sort_indices()
            knots_strata = overlap[exact.indices, np.repeat(nuisance.strata, np.diff(exact.indptr))]
            crossed = np.add.reduceat(exact.data * np.asarray(knots_strata).ravel(), exact.indptr[:-1])
            leverage = (
                np.add.reduceat(np.square(exact.data), exact.indptr[:-1])
                - 2 * crossed / np.sqrt(nuisance.sizes)[nuisance.strata]
            )
            leverage += by_stratum[nuisance.strata]
        self.products, rounded = _in_precision(products, np.float32), _in_precision(overlap, np.float32)
        self._overlap, self._by_stratum = for_products(rounded), for_products(rounded.T.tocsr())
        self._mass = np.asarray(_with_values(products, np.abs(self.products.data)).sum(1))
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

    @cached
    def _spectrum(self) -> tuple[np.ndarray, np.ndarray]:
        return np.linalg.eigh(self.products.toarray())

    @cached
    def _beside_mass(self) -> sparse.csr_matrix:
        """Only the ridge fit on a sparse basis needs it."""
        return sparse.diags(self._mass[:, 0], format="csr") - self.products

    def pvalues(self, excess: np.ndarray, skewness: np.ndarray, crowding: np.ndarray | float) -> np.ndarray:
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
        if isinstance(self.by_column, np.ndarray):
            variance, axes = self._spectrum
            shrinkage = 1 / (variance.clip(0)[:, None] + penalty)
            return (axes @ (axes.T @ projection * shrinkage)).astype(np.float32), variance @ shrinkage
        # Jacobi sweeps with row sums for the diagonal, which converge, and fastest on the smoothest patterns.
        step, target = padded(1 / (self._mass + penalty)), padded(projection)
        coefficients = step * target
        for _ in range(_SWEEPS):
            rest = product(self._beside_mass, coefficients)
            subtract_product(rest, self._overlap, -product(self._by_stratum, coefficients))
            rest += target
            np.multiply(rest, step, out=coefficients)
        coefficients = coefficients[:, : len(penalty)]
        # A Gaussian kernel in a plane has eigenvalues that fall geometrically from this one.
        largest = 2 * self.trace_of_square / self.trace
        return coefficients, np.minimum(self.trace / largest * np.log1p(largest / penalty), len(coefficients))


class Kernels:
    """Several kernels, whose products with the same residuals are faster together. Dense bases come first."""

    def __init__(self, kernels: list[Kernel]) -> None:
        bases = [kernel.by_column for kernel in kernels]
        dense = [basis for basis in bases if isinstance(basis, np.ndarray)]
        self._ends = np.cumsum([len(basis) for basis in dense])
        self._dense = np.vstack(dense) if dense else None
        self._sparse = bases[len(dense) :]
        self._weights = np.stack([kernel.weights for kernel in kernels])

    def project(self, residuals: np.ndarray) -> list[np.ndarray]:
        """Give each Bᵀ r, whose square is rᵀ K r. `residuals` must be orthogonal to the nuisance."""
        dense = [] if self._dense is None else np.split(product(self._dense, residuals), self._ends[:-1])
        return [*dense, *(product(transposed, residuals) for transposed in self._sparse)]

    def diagonals(self, squares: np.ndarray) -> np.ndarray:
        """Give the part of each rᵀ K r that each cell makes with itself: its mean under the null hypothesis."""
        return product(self._weights, squares).astype(np.float64) + 1e-30


def _with_values(matrix: sparse.csr_matrix, values: np.ndarray) -> sparse.csr_matrix:
    return sparse.csr_matrix((values, matrix.indices, matrix.indptr), matrix.shape)


def _in_precision(matrix: sparse.csr_matrix, dtype: type) -> sparse.csr_matrix:
    """SciPy's `astype` would sort the indices."""
    return _with_values(matrix, matrix.data.astype(dtype))


def _column_squares(matrix: sparse.csr_matrix) -> np.ndarray:
    return np.bincount(matrix.indices, np.square(matrix.data), matrix.shape[1])


def _trace_of_cube(matrix: sparse.csr_matrix) -> float:
    """Add up the triangles of a symmetric matrix once each, which takes a quarter of the products of its square."""
    upper, diagonal = sparse.triu(matrix, 1, "csr"), matrix.diagonal()
    squares = _with_values(upper, np.square(upper.data))
    two_alike = (squares @ diagonal).sum() + (squares.T @ diagonal).sum()
    return float(np.sum(diagonal**3) + 3 * two_alike + 6 * (upper @ upper).multiply(upper).data.sum())


def _traces(products: sparse.csr_matrix, overlap: sparse.csr_matrix) -> tuple[float, float]:
    """Give the traces of the square and the cube of A − C Cᵀ, without forming it."""
    once, transposed = products @ overlap, overlap.T.tocsr()
    inner, outer = transposed @ overlap, transposed @ once
    square = products.data @ products.data - 2 * outer.trace() + inner.data @ inner.data
    cube = _trace_of_cube(products) - 3 * once.data @ once.data
    return square, cube + 3 * inner.multiply(outer).data.sum() - (inner @ inner).multiply(inner).data.sum()
