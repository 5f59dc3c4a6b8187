"""All that the features of one cell type share: its nuisance model, its kernels and what spills into it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from simvi_mo._utils.arrays import column_dots, cross, indicator
from simvi_mo._utils.products import product
from simvi_mo._utils.threads import cached
from simvi_mo.data.graph import SHELLS
from simvi_mo.effects.bases import composition_axes, field_spacings, spline_basis, type_shares
from simvi_mo.effects.cohort import Cohort
from simvi_mo.effects.exposures import Terms, exposure_terms, neighbour_terms
from simvi_mo.effects.kernels import Kernel, Kernels
from simvi_mo.effects.nuisance import MIN_DEGREES, Nuisance, observed_mask, orthonormal
from simvi_mo.effects.problem import MIN_CELLS
from simvi_mo.effects.spill_over import Receiver, Senders, Spilled

#: Fewer values above a feature's least, such as non-zero counts, cannot reach a p-value that survives correction.
MIN_VALUES = 10
#: Why a feature is untested in a type, by code; 0 if it is tested.
NOTES = (
    "",
    "measured in too few cells",
    "constant",
    "fixed by identity and covariates",
    "detected in too few cells",
    "the exposure does not vary",
)
TOO_FEW_CELLS, CONSTANT, FIXED, TOO_FEW_VALUES, UNEXPOSED = 1, 2, 3, 4, 5


def is_estimated(notes: np.ndarray) -> np.ndarray:
    """Mark, from types × features of notes, the features with an effect. Too few values rule out only the test."""
    return np.asarray(np.isin(notes, [0, TOO_FEW_VALUES]).any(0))


@dataclass(frozen=True, eq=False)
class EvidenceSource:
    """One description of the surroundings."""

    origin: Literal["learned", "composition", "field"]
    #: The number of neighbours, or the spacing of knots.
    reach: int
    kernel: Kernel


@dataclass(frozen=True, eq=False)
class Residuals:
    """Cells × features without nuisance and spill-over, in the outcome's units, and 0 where unmeasured."""

    values: np.ndarray
    #: 1 where measured; None if all are.
    observed: np.ndarray | None
    #: The `change` and `ambient_step` of what spilled in; None without a model of it.
    spilled: np.ndarray | None
    ambient_step: np.ndarray | None

    @cached
    def squares(self) -> np.ndarray:
        return column_dots(self.values, self.values)

    def of(self, features: np.ndarray, less: np.ndarray | None = None) -> Residuals:
        """Keep some features, and subtract `less` from them."""
        others = self.observed, self.spilled, self.ambient_step
        kept = Residuals(self.values.take(features, 1), *(None if x is None else x.take(features, -1) for x in others))
        if less is None:
            return kept
        return replace(kept, values=kept.values - (less if kept.observed is None else less * kept.observed))


class CellType:
    """The cells in `rows` of a cohort."""

    def __init__(self, cohort: Cohort, rows: slice, learner: Any = None) -> None:
        self.cohort, self.rows, self.learner, self.n_cells = cohort, rows, learner, rows.stop - rows.start
        self.predictors = cohort.predictors[rows].as_one_class()
        self.nuisance = Nuisance(self.predictors, cohort.problem.adjusts_intrinsic)
        self.receiver = Receiver(cohort.spill_over, rows, cohort.geometry, self.nuisance) if cohort.spill_over else None

    @property
    def large_enough(self) -> bool:
        return self.n_cells >= MIN_CELLS and self.nuisance.degrees >= MIN_DEGREES

    def terms(self) -> Terms:
        """Give the problem's exposures or, without any, the neighbours' types."""
        problem, rows = self.cohort.problem, self.cohort.rows[self.rows]
        if problem.exposures:
            return exposure_terms(problem.exposures, rows)
        types = problem.identities.cell_type
        neighbours = np.append(types.codes, -1)[problem.geometry.nearest[rows]]
        return neighbour_terms(neighbours, len(types.categories), types.codes[rows[0]])

    @cached
    def sources(self) -> list[EvidenceSource]:
        """Empty if the type has too few cells."""
        if not self.large_enough:
            return []
        problem, geometry, nuisance = self.cohort.problem, self.cohort.geometry, self.nuisance
        kind = problem.identities.kind
        neighbours = np.append(kind, -1)[problem.geometry.nearest[self.cohort.rows[self.rows]]]
        sources = [
            EvidenceSource("learned", 0, Kernel(self.predictors.treatment[:, : len(problem.direction_scale)], nuisance))
        ]
        for reach in SHELLS:
            axes = composition_axes(nuisance.projected(np.sqrt(type_shares(neighbours[:, :reach], kind.max() + 1))))
            sources.append(EvidenceSource("composition", reach, Kernel(axes, nuisance)))
        position, piece = geometry.position[self.rows], geometry.piece[self.rows]
        for spacing in field_spacings(position, piece):
            sources.append(EvidenceSource("field", spacing, Kernel(spline_basis(position, piece, spacing), nuisance)))
        return [source for source in sources if source.kernel.testable]

    @cached
    def kernels(self) -> Kernels:
        return Kernels([source.kernel for source in self.sources])

    @cached
    def self_correlation(self) -> float:
        """Bound the correlation that a learned direction can have with a cell's noise although nothing responds.

        It reads the neighbours' profiles. Those hold what spilled from the cell, and are what the cell is centred on.
        """
        if self.cohort.problem.inflation is None:
            return 0.0
        strata = np.append(self.cohort.predictors.strata, np.full(len(self.cohort.rows) + 1, -1))
        alike = strata[self.cohort.geometry.nearest[self.rows, : SHELLS[1]]] == self.predictors.strata[:, None]
        centring = SHELLS[1] ** 0.5 * (alike.mean(1) / self.nuisance.sizes[self.nuisance.strata]).mean()
        # The cell is one of about four that its neighbours receive from, which gives the root of a quarter.
        return float(centring + (self.receiver.share / 2 if self.receiver else 0))

    @property
    def learned_inflation(self) -> float:
        """The factor by which `self_correlation` can inflate the null variance of a learned direction's score."""
        return 1 + self.n_cells * self.self_correlation**2

    @cached
    def subtype_axes(self) -> np.ndarray:
        """An orthonormal basis of the separate subtypes within this type."""
        return orthonormal(self.nuisance.projected(self._members(self.cohort.problem.identities.subtype)))

    @cached
    def identity_axes(self) -> np.ndarray:
        """The same for identity groups and the intrinsic embedding."""
        groups = self._members(self.cohort.problem.identities.group)
        return orthonormal(self.nuisance.projected(np.hstack([groups, self.predictors.intrinsic])))

    def _members(self, codes: np.ndarray) -> np.ndarray:
        return indicator(cross(codes[self.cohort.rows[self.rows]])).toarray()

    def residuals(self, values: np.ndarray, senders: Senders | None) -> tuple[Residuals, Spilled | None]:
        observed = observed_mask(values)
        left = self.nuisance.residualise(values, self.learner, observed)
        if self.receiver is None or senders is None:
            return Residuals(left, observed, None, None), None
        spilled = self.receiver.spilled(left, observed, senders)
        left -= spilled.change
        return Residuals(left, observed, spilled.change, spilled.ambient_step), spilled

    def census(
        self, values: np.ndarray, residuals: Residuals, by_identity: np.ndarray, testable: bool
    ) -> dict[str, np.ndarray]:
        """Count each feature's measured and detected cells, and say why it cannot be tested."""
        observed = residuals.observed
        n_cells = np.full(values.shape[1], self.n_cells) if observed is None else np.count_nonzero(observed, 0)
        n_detected = (values > np.fmin.reduce(values)).sum(0, np.int32)
        values = values if observed is None else np.nan_to_num(values)
        squares, total, axes = residuals.squares, column_dots(values, values), self.identity_axes
        if residuals.spilled is not None:
            as_measured = residuals.values + residuals.spilled
            squares, by_identity = column_dots(as_measured, as_measured), product(axes.T, as_measured)
        too_few = n_cells < MIN_CELLS
        # Below the bound, a sum of squares is float32's rounding error.
        reasons = [too_few | (not testable), n_detected == 0, squares <= 1e-9 * total, n_detected < MIN_VALUES]
        explained = np.square(by_identity).sum(0) - axes.shape[1] * squares / max(self.nuisance.degrees, 1)
        return {
            "note": np.select(reasons, [TOO_FEW_CELLS, CONSTANT, FIXED, TOO_FEW_VALUES], 0).astype(np.int8),
            "n_cells": n_cells,
            "n_detected": n_detected,
            "beyond_identity": squares - explained.clip(0),
        }
