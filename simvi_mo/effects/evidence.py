"""Test, for each feature in one cell type, that its residuals have nothing to do with where cells are."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np
from scipy import special

from simvi_mo._utils.arrays import column_dots
from simvi_mo._utils.multiple_testing import cauchy_combination
from simvi_mo.effects.cell_type import CellType, Residuals
from simvi_mo.effects.kernels import Kernel
from simvi_mo.effects.nuisance import Nuisance
from simvi_mo.effects.spill_rates import RATE_SPREAD

#: Shared among the sources of each origin. The learned one gets less, as it is tested again across types.
SOURCE_WEIGHTS = {"learned": 1, "composition": 2, "field": 2}
#: The null hypothesis allows the predicted spill-over to be wrong by this share: about as much as its rates vary.
SPILL_ERROR = RATE_SPREAD
#: And the ambient signal to vary by this share of its mean, further out than the model's 60 neighbours reach.
AMBIENT_ERROR = 0.7
#: A stratum's variance is shrunk as if it had this many more cells per unit of kurtosis, which bounds its error at 15%.
PRIOR_CELLS = 10


@dataclass(frozen=True, eq=False)
class Evidence:
    """Features are on the last axis."""

    #: By source: the p-value, the one had nothing been done about spill-over, and the sum over pairs of cells.
    by_source: np.ndarray
    uncorrected_by_source: np.ndarray
    excess: np.ndarray
    projections: list[np.ndarray]
    #: The residuals that were tested, their variance, and the outcome's units in one of theirs.
    standardised: np.ndarray
    variance: np.ndarray
    unit: np.ndarray


def gather_evidence(cell_type: CellType, residuals: Residuals) -> Evidence:
    nuisance, receiver, observed = cell_type.nuisance, cell_type.receiver, residuals.observed
    weight = _inverse_spread(residuals, nuisance)
    unit, values = 1 / weight.mean(0), nuisance.projected(residuals.values * weight)
    squares = np.square(values)
    total = squares.sum(0).astype(np.float64) + 1e-30
    variance, skewness = total / nuisance.degrees, column_dots(squares, values) * len(values) ** 0.5 / total**1.5
    by_contact = receiver.contact_inflation(values, variance) if receiver else 1.0
    kernels = cell_type.kernels
    projections, diagonals = kernels.project(values), kernels.diagonals(squares)
    if residuals.spilled is not None:
        spilled = nuisance.projected(residuals.spilled * weight)
        of_spills, spilled_diagonals = kernels.project(spilled), kernels.diagonals(np.square(spilled))
        uncorrected_diagonals = kernels.diagonals(np.square(values + spilled))
        ambient = np.square(AMBIENT_ERROR * residuals.ambient_step / unit) / variance  # type: ignore[operator]
    pvalues, uncorrected, excess = np.empty((3, len(cell_type.sources), values.shape[1]))
    for at, (source, projection, diagonal) in enumerate(zip(cell_type.sources, projections, diagonals, strict=True)):
        kernel, learned = source.kernel, source.origin == "learned"
        scale = cell_type.cohort.problem.direction_scale if learned else 1
        projection *= scale
        inflation = cell_type.learned_inflation if learned else by_contact
        crowding = 1.0 if observed is None else _crowding(kernel, observed)
        if residuals.spilled is not None:
            of_spill = of_spills[at] * scale
            ratio = _square(projection + of_spill) / uncorrected_diagonals[at] / inflation
            uncorrected[at] = kernel.pvalues((ratio - 1) * kernel.trace, skewness, crowding)
            misfit = SPILL_ERROR**2 * (_square(of_spill) - spilled_diagonals[at]).clip(0) / diagonal
            inflation = inflation + misfit + ambient * len(values) * kernel.trace_of_square / kernel.trace**2
        excess[at] = (_square(projection) / diagonal / inflation - 1) * kernel.trace
        pvalues[at] = kernel.pvalues(excess[at], skewness, crowding)
    uncorrected = pvalues if residuals.spilled is None else uncorrected
    return Evidence(pvalues, uncorrected, excess, projections, values, variance, unit)


def join_sources(cell_type: CellType, by_source: np.ndarray) -> np.ndarray:
    """Give one p-value per feature."""
    sizes = Counter(source.origin for source in cell_type.sources)
    weights = [SOURCE_WEIGHTS[source.origin] / sizes[source.origin] for source in cell_type.sources]
    return cauchy_combination(by_source, np.array(weights))


def learned_in_all_types(found: list[tuple[CellType, Evidence, np.ndarray]], n_features: int) -> np.ndarray:
    """Test the learned directions with one slope for all types. Each type comes with a mask of its tested features."""
    found = [each for each in found if each[0].sources[0].origin == "learned"]
    if not found:
        return np.full(n_features, np.nan)
    scores = sum(evidence.projections[0] * tested for _, evidence, tested in found)
    covariance = sum(
        own.sources[0].kernel.products.toarray() * (evidence.variance * tested)[:, None, None]
        for own, evidence, tested in found
    )
    sizes, correlations = np.array([(own.n_cells, own.self_correlation) for own, _, _ in found]).T
    inverse = np.linalg.pinv(covariance, 1e-5, hermitian=True)
    statistic = np.einsum("jg,gjk,kg->g", scores, inverse, scores) / (1 + (sizes @ correlations) ** 2 / sizes.sum())
    degrees = np.rint((inverse * covariance).sum((1, 2)))
    return np.where(degrees > 0, special.chdtrc(degrees.clip(1), statistic.clip(0)), np.nan)


def _inverse_spread(residuals: Residuals, nuisance: Nuisance) -> np.ndarray:
    """Give weights that make the residuals' variance about 1 in every stratum."""
    values, observed = residuals.values, residuals.observed
    overall = residuals.squares[None] / len(values) + np.float32(1e-30)
    if len(nuisance.sizes) == 1:
        return overall**-0.5
    squares = np.square(values) / overall
    degrees = ((nuisance.sizes[:, None] if observed is None else nuisance.members @ observed) - 1).clip(0).astype("f")
    prior, by_stratum = PRIOR_CELLS * column_dots(squares, squares) / len(values) + 1, nuisance.members @ squares
    usual = by_stratum.sum(0) / degrees.sum(0).clip(1) + 1e-30
    return ((overall * (by_stratum / usual + prior) / (degrees + prior)) ** -0.5)[nuisance.strata]


def _crowding(kernel: Kernel, observed: np.ndarray) -> np.ndarray:
    """Give how much likelier two cells that lie together are both measured than any two. Rows are in order of place."""
    weights = kernel.weights / kernel.weights.sum()
    return (weights[1:] @ (observed[1:] * observed[:-1]) / np.square(weights @ observed + 1e-9)).clip(1)


def _square(projection: np.ndarray) -> np.ndarray:
    return column_dots(projection, projection).astype(np.float64)
