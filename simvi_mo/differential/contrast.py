"""Test every column of a sparse matrix for a difference between two sets of rows, given covariates.

The null model is ``mean = exposure × (design @ coefficients)``. As it is linear, all columns share one projection and
the test needs only products with the sparse matrix. Cells × peaks and peaks × motifs both use it.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from simvi_mo._utils.streaming import row_blocks
from simvi_mo.errors import InputError


class TooFewError(InputError):
    """One side of a comparison is too small. A run over many groups notes this and goes on."""


@dataclass(frozen=True)
class GroupDifference:
    """By column. The means are per unit of exposure, over rows weighted so that the covariates balance."""

    mean_group: np.ndarray
    mean_reference: np.ndarray
    #: A t statistic; NaN for a column that does not vary.
    score: np.ndarray
    degrees_of_freedom: int
    #: The exposure that each side effectively has after balancing.
    overlap: float
    #: Residual variance per unit of exposure.
    variance: np.ndarray
    #: Units × columns: observed minus expected totals.
    unit_residuals: np.ndarray

    def log2_ratio(self) -> np.ndarray:
        """Compare the means of non-negative values, each raised by half a count."""
        group, reference = (np.maximum(mean, 0) + 0.5 / self.overlap for mean in (self.mean_group, self.mean_reference))
        return np.log2(group / reference)


def orthonormal(design: np.ndarray) -> np.ndarray:
    """Give an orthonormal basis of the columns, without the redundant ones."""
    scaled = design / np.maximum(np.linalg.norm(design, axis=0), 1e-30)
    basis, singular, _ = np.linalg.svd(scaled, full_matrices=False)
    return basis[:, singular > 1e-6]


def curve_basis(values: np.ndarray, n_knots: int) -> np.ndarray:
    """Give columns that span the natural cubic splines of `values`, but for the constant."""
    values = (values - values.mean()) / (values.std() or 1)
    knots = np.unique(np.quantile(values, np.linspace(0.01, 0.99, n_knots)).round(6))
    cubes = np.maximum(values[:, None] - knots, 0) ** 3
    slopes = (cubes[:, :-1] - cubes[:, -1:]) / (knots[-1] - knots[:-1])
    return np.column_stack([values, slopes[:, :-1] - slopes[:, -1:]])


def contrast(
    matrix: Any,
    rows: np.ndarray,
    in_group: np.ndarray,
    covariates: np.ndarray,
    *,
    exposure: np.ndarray | None = None,
    units: np.ndarray | None = None,
) -> GroupDifference:
    """Compare those `rows` of `matrix` that are `in_group` with the others. All other arguments follow `rows`."""
    n_rows = len(rows)
    exposure = np.ones(n_rows) if exposure is None else exposure
    root = np.sqrt(exposure)[:, None]
    design = orthonormal(np.column_stack([np.ones(n_rows), covariates]) * root) / root
    weighted = design * exposure[:, None]
    unexplained = in_group - design @ (weighted.T @ in_group)
    overlap, freedom = float(exposure @ unexplained**2), n_rows - design.shape[1]
    if freedom < 3 or overlap < 1e-6 * exposure[in_group].sum():
        raise TooFewError(
            "What is adjusted for tells the two groups apart completely, so nothing is left to compare. "
            "Drop the covariate that encodes the groups, or compare larger groups that overlap in it."
        )
    # The score's variance can be had from the labels as they fell, or as the covariates predict them. In a small group
    # the first fails when it has no counts and the second when it has a few; one to two cancels the skew of both.
    predicted = np.maximum(design @ (weighted.T @ unexplained**2), 0)
    spread = (unexplained**2 + 2 * predicted) / 3

    n_terms = design.shape[1]
    linear = np.column_stack([design, weighted * spread[:, None], unexplained * in_group, unexplained])
    quadratic = np.column_stack([spread, 1 / exposure])
    codes = np.zeros(n_rows, int) if units is None else units
    membership = sparse.csc_matrix((np.ones(n_rows), (codes, np.arange(n_rows))))
    sums, squares = np.zeros((matrix.shape[1], linear.shape[1])), np.zeros((matrix.shape[1], 2))
    unit_totals = np.zeros((membership.shape[0], matrix.shape[1]))
    for part, block in row_blocks(matrix, rows, "Testing"):
        by_column = block.T.tocsr()  # each sum is then finished while it is in the cache
        sums += by_column @ linear[part]
        squares += by_column.power(2) @ quadratic[part]
        if units is not None:
            unit_totals += (membership[:, part].tocsr() @ block).toarray()

    coefficients, cross, (in_group_sum, total) = sums[:, :n_terms], sums[:, n_terms:-2], sums[:, -2:].T
    fitted_squares = coefficients @ (weighted.T @ (weighted * spread[:, None]))
    score_variance = squares[:, 0] + (coefficients * (fitted_squares - 2 * cross)).sum(1)
    variance = (squares[:, 1] - (coefficients**2).sum(1)) / freedom
    varies = (variance * freedom > 1e-10 * squares[:, 1]) & (score_variance > 0)
    return GroupDifference(
        mean_group=in_group_sum / overlap,
        mean_reference=(in_group_sum - total) / overlap,
        score=total / np.sqrt(np.where(varies, score_variance, np.nan) * n_rows / freedom),
        degrees_of_freedom=freedom,
        overlap=overlap,
        variance=np.where(varies, variance, np.nan),
        unit_residuals=unit_totals[:0] if units is None else unit_totals - (membership @ weighted) @ coefficients.T,
    )
