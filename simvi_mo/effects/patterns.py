"""The part of an effect that follows neighbours' types and smooth fields: how it is fitted, kept and computed."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from simvi_mo._utils.arrays import column_dots, cross, indicator, inverse_map
from simvi_mo._utils.multiple_testing import cauchy_combination
from simvi_mo._utils.products import product
from simvi_mo.effects.bases import spline_basis
from simvi_mo.effects.cell_type import CellType, Residuals
from simvi_mo.effects.evidence import Evidence, gather_evidence

#: A pattern counts half at this p-value, where about half of a typical panel's features are null.
EVEN_ODDS = 0.002
#: From this p-value it would count under a tenth, and is not fitted.
MAX_FITTED_P = 10 * EVEN_ODDS
#: Later sweeps only trade weight between fits that are nearly equal.
_STACKING_SWEEPS = 12


@dataclass
class Pattern:
    """One source's coefficients in one cell type, for the features that follow it."""

    #: The type's rows.
    start: int
    stop: int
    #: A field has a spacing of knots, and its basis is made again. Any other keeps its basis.
    spacing: int | None
    basis: np.ndarray | None
    features: np.ndarray
    coefficients: np.ndarray


@dataclass
class Patterns:
    """All of them, with what their bases need for each tested cell."""

    parts: list[Pattern]
    position: np.ndarray
    piece: np.ndarray
    strata: np.ndarray

    def add_to(self, effects: np.ndarray, cells: np.ndarray, features: np.ndarray, loadings: np.ndarray) -> None:
        """Add the patterns of `features` in `cells`, times a number for each or a matrix with a row for each."""
        for part in self.parts:
            rows = np.flatnonzero((cells >= part.start) & (cells < part.stop))
            stored = inverse_map(part.features, max(part.features.max(), features.max(initial=0)) + 1)[features]
            if not len(rows) or not len(asked := np.flatnonzero(stored >= 0)):
                continue
            own, wanted = slice(part.start, part.stop), cells[rows] - part.start
            basis = spline_basis(self.position[own], self.piece[own], part.spacing) if part.spacing else part.basis
            assert basis is not None
            coefficients = part.coefficients[:, stored[asked]]
            coefficients = coefficients * loadings[asked] if loadings.ndim == 1 else coefficients @ loadings[asked]
            strata = cross(self.strata[own])
            means = (indicator(strata).T @ basis) @ coefficients / np.bincount(strata)[:, None]
            columns = asked if loadings.ndim == 1 else np.arange(loadings.shape[1])
            effects[np.ix_(rows, columns)] += basis[wanted] @ coefficients - means.astype(np.float32)[strata[wanted]]


def fit_patterns(
    cell_type: CellType, residuals: Residuals, evidence: Evidence, tested: np.ndarray, effects: np.ndarray
) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """Fit what `effects` leave of the residuals, and add it to them. Give features and coefficients by source.

    Each source gets a ridge fit. Their weights minimise an unbiased estimate of the squared error (Stein 1981).
    """
    sources = [at for at, source in enumerate(cell_type.sources) if source.origin != "learned"]
    if not sources:
        return {}
    chosen = np.flatnonzero(tested & (_joined(evidence, sources) < MAX_FITTED_P))
    if not len(chosen):
        return {}
    rest = residuals.of(chosen, before := effects.take(chosen, 1))
    evidence = gather_evidence(cell_type, rest)
    fits, ridges = np.zeros((len(chosen), len(sources), len(effects)), np.float32), []
    cost, gains = np.full(fits.shape[:2], np.inf), np.zeros(fits.shape[:2])
    for index, at in enumerate(sources):
        kernel, used = cell_type.sources[at].kernel, np.flatnonzero(evidence.by_source[at] < MAX_FITTED_P)
        projection = evidence.projections[at].take(used, 1)
        coefficients, degrees = kernel.ridge(projection, evidence.excess[at, used])
        fits[used, index] = cell_type.nuisance.centred(product(kernel.by_column.T, coefficients)).T
        gains[used, index] = column_dots(coefficients, projection)
        # One more degree, for the prior variance that was estimated too.
        cost[used, index] = (degrees + 1) * evidence.variance[used]
        ridges.append((used, coefficients))
    if rest.observed is not None:
        fits *= rest.observed.T[:, None]
        gains = (fits @ evidence.standardised.T[:, :, None])[:, :, 0]
    weights = _stack(product(fits, fits.transpose(0, 2, 1)), gains - cost)
    weights = (weights * (evidence.unit / (1 + _joined(evidence, sources) / EVEN_ODDS))[:, None]).astype(np.float32)
    effects[:, chosen] = before + product(weights[:, None], fits)[:, 0].T
    found = {}
    for at, weight, (used, coefficients) in zip(sources, weights.T, ridges, strict=True):
        if (kept := weight[used] > 0).any():
            found[at] = chosen[used[kept]], (coefficients * weight[used])[:, kept]
    return found


def _joined(evidence: Evidence, sources: list[int]) -> np.ndarray:
    return cauchy_combination(evidence.by_source[sources], np.ones(len(sources)))


def _stack(products: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """Minimise wᵀ P w − 2 gᵀ w over w ≥ 0 for each feature, by coordinate descent."""
    diagonal = products.diagonal(0, 1, 2) + 1e-30
    others = (products * (1 - np.eye(gains.shape[1])) / diagonal[:, :, None]).transpose(1, 2, 0).copy()
    alone, weights = (gains / diagonal).T, np.zeros(gains.shape[::-1])
    for _ in range(_STACKING_SWEEPS):
        for at, overlap in enumerate(others):
            np.maximum(alone[at] - column_dots(overlap, weights), 0, out=weights[at])
    return weights.T
