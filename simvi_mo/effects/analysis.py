"""Test and estimate one block of features in every cell type."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from simvi_mo._utils.arrays import column_dots, demean, gram, subsample, whitener
from simvi_mo._utils.products import product
from simvi_mo._utils.threads import all_in_threads
from simvi_mo.effects.basis import Basis
from simvi_mo.effects.calls import Q_THRESHOLD, SUBTYPE_SHARE
from simvi_mo.effects.cell_type import CellType, Residuals
from simvi_mo.effects.cohort import Cohort
from simvi_mo.effects.driver_regression import DriverRegression
from simvi_mo.effects.drivers import fit_drivers
from simvi_mo.effects.evidence import Evidence
from simvi_mo.effects.predictors import Predictors
from simvi_mo.effects.slopes import TreatmentDesign
from simvi_mo.effects.spill_over import Senders
from simvi_mo.errors import InputError

#: Axes of the intrinsic embedding along which slopes may change; later ones are mostly noise.
_N_MODERATORS = 4

#: By type and number of a basis: the features that follow it, and their coefficients.
Followers: TypeAlias = dict[tuple[int, int], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True, eq=False)
class Findings:
    """Arrays with features on the last axis."""

    by_feature: dict[str, np.ndarray]
    by_type: dict[str, np.ndarray]
    #: By pair of a type and a driver.
    by_pair: dict[str, np.ndarray]
    patterns: Followers
    #: For a feature with gaps, a bit per cell that is set where it has a value.
    gaps: dict[int, np.ndarray]


@dataclass(eq=False)
class TypeBlock:
    """One block of features in one cell type, as the steps of an analysis fill it in."""

    code: int
    cell_type: CellType
    residuals: Residuals
    #: Its row of each array of `Findings.by_type`, and its rows of `Findings.by_pair`.
    found: dict[str, np.ndarray]
    drivers: dict[str, np.ndarray]
    #: The residuals on the type's `identity_axes`.
    by_identity: np.ndarray
    evidence: Evidence | None = None

    @property
    def tested(self) -> np.ndarray:
        return self.found["note"] == 0


class BlockAnalysis(ABC):
    """Call it on a block. It holds no state that a call changes, so blocks can run in threads."""

    def __init__(self, cohort: Cohort, learner: Any, seed: int) -> None:
        self.cohort, predictors = cohort, cohort.predictors
        runs = cohort.runs()

        def set_up(code: int) -> tuple[CellType, bool, DriverRegression | None, np.ndarray]:
            own = CellType(cohort, runs[code], learner)
            treatment = own.nuisance.residualise(own.predictors.treatment, learner)
            return own, self.can_test(own), DriverRegression.of(own), treatment

        # The largest first, so that no thread is left alone with one at the end.
        order = np.argsort([rows.start - rows.stop for rows in runs], kind="stable")
        found = all_in_threads(set_up, order)
        self.cell_types, self._testable, self.regressions, treatments = zip(
            *(found[at] for at in np.argsort(order)), strict=True
        )
        if not any(self._testable):
            raise InputError(
                f"Effects cannot be estimated from {len(predictors):,} cells: too few, or their surroundings do "
                "not vary once identity and covariates are held fixed. Use more cells, or fewer covariates."
            )
        basis = Basis(np.vstack(treatments), _moderators(predictors, seed), predictors.classes)
        self.design = TreatmentDesign(basis, predictors.treatment.var(0), predictors.blocks())
        inflation = np.array([own.learned_inflation for own in self.cell_types])
        self._inflation = inflation[cohort.cell_type.codes[np.unique(predictors.classes, return_index=True)[1]]]

    @abstractmethod
    def can_test(self, cell_type: CellType) -> bool: ...

    @abstractmethod
    def test(self, blocks: list[TypeBlock]) -> tuple[np.ndarray, np.ndarray]:
        """Add ``pval`` and ``uncorrected`` to each. Give by feature the p-value of one slope on the treatment for
        all types, NaN if there is no such test, and the weight of the treatment's fit."""

    @abstractmethod
    def retest(self, block: TypeBlock, residuals: Residuals) -> np.ndarray:
        """Give the p-values of other residuals."""

    @abstractmethod
    def add_patterns(self, block: TypeBlock, effects: np.ndarray) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """Add to the type's `effects` what the treatment's fit left. Give features and coefficients by basis."""

    @abstractmethod
    def basis(self, code: int, number: int) -> tuple[int | None, np.ndarray | None]:
        """Give the `Pattern`'s spacing and basis."""

    def __call__(self, values: np.ndarray) -> Findings:
        senders = self.cohort.senders(values)
        blocks = [self._prepared(code, values, senders) for code in range(len(self.cell_types))]
        pooled, weight = self.test(blocks)

        values = values[: len(self.cohort.predictors)]
        has_gaps = any(block.residuals.observed is not None for block in blocks)
        observed = np.isfinite(values).astype(np.float32) if has_gaps else None
        gapped = np.flatnonzero(sum(block.found["n_cells"] for block in blocks) < len(values)).tolist()
        gaps = {at: np.packbits(np.isfinite(values[:, at])) for at in gapped}
        moments = _moments(values, observed)
        # A fresh array of this size costs more than several passes over it.
        residuals = np.concatenate([block.residuals.values for block in blocks], out=values)
        by_feature, effects = self._on_treatment(residuals, observed, weight)
        patterns: Followers = {}
        for block in blocks:
            own = effects[block.cell_type.rows]
            patterns |= {(block.code, number): each for number, each in self.add_patterns(block, own).items()}
            block.found |= _shares(block, own, self.retest)

        by_feature |= {"pooled": pooled} | moments
        by_type = {name: np.stack([block.found[name] for block in blocks]) for name in blocks[0].found}
        by_pair = {name: np.vstack([block.drivers[name] for block in blocks]) for name in blocks[0].drivers}
        return Findings(by_feature, by_type, by_pair, patterns, gaps)

    def _prepared(self, code: int, values: np.ndarray, senders: Senders | None) -> TypeBlock:
        """Remove the nuisance and spill-over, and estimate the drivers of the features that can be tested."""
        own, regression, n_features = self.cell_types[code], self.regressions[code], values.shape[1]
        left, spilled = own.residuals(values[own.rows], senders)
        by_identity = product(own.identity_axes.T, left.values)
        found = own.census(values[own.rows], left, by_identity, self._testable[code])
        found["spill_share"] = spilled.share if spilled else np.zeros(n_features)
        found["spill_source"] = spilled.source if spilled else np.full(n_features, -1)
        return TypeBlock(code, own, left, found, fit_drivers(regression, left, found["note"] == 0), by_identity)

    def _on_treatment(
        self, residuals: np.ndarray, observed: np.ndarray | None, weight: np.ndarray
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Give the slopes for intervals and the shrunk coefficients, and the effects, in place of the `residuals`."""
        design, problem = self.design, self.cohort.problem
        fit = design.least_squares(residuals, observed)
        variance = fit.variance * design.dependence(residuals, observed, fit.slopes)
        shrunk = design.shrunk(residuals, observed, fit, self._inflation, problem.n_leading)
        effects = design.effects(shrunk, weight, out=residuals)
        if observed is not None:
            effects *= observed
        found = {
            "slopes": design.rotation @ fit.slopes,
            "variance": variance / problem.direction_scale.min() ** 2,
            "coefficients": design.coefficients(shrunk) * weight,
        }
        return {name: each.astype(np.float32) for name, each in found.items()}, effects


def _shares(
    block: TypeBlock, effects: np.ndarray, retest: Callable[[TypeBlock, Residuals], np.ndarray]
) -> dict[str, np.ndarray]:
    """Give sums of squares, the part of each effect that identity could explain, and the test within subtypes."""
    cell_type, left, pvalues = block.cell_type, block.residuals, block.found["pval"]
    explained, within_subtypes = column_dots(effects, left.values), np.zeros(len(pvalues))
    explained[explained <= 0], effect_squares = np.nan, column_dots(effects, effects)
    of_effects, of_residuals = product(cell_type.identity_axes.T, effects), block.by_identity
    # An embedding absorbs some of any feature that it was computed from. Only what it takes beyond that counts.
    noise = (left.squares - 2 * np.nan_to_num(explained) + effect_squares).clip(1e-6 * left.squares)
    of_noise = np.square(of_residuals - of_effects).sum(0) / (noise + 1e-30)
    by_identity = (column_dots(of_effects, of_residuals) / explained - of_noise) / (1 - of_noise).clip(1e-6)
    axes = cell_type.subtype_axes
    by_subtypes = column_dots(product(axes.T, effects), product(axes.T, left.values)) / explained
    if len(doubted := np.flatnonzero((by_subtypes > SUBTYPE_SHARE) & (pvalues < Q_THRESHOLD))):
        rest = left.of(doubted, axes @ (axes.T @ left.values[:, doubted]))
        within_subtypes[doubted] = retest(block, rest)
    return {
        "effect_squares": effect_squares,
        "residual_squares": left.squares,
        "identity_share": by_identity.clip(0, 1).astype(np.float64),
        "within_subtypes": within_subtypes,
    }


def _moments(values: np.ndarray, observed: np.ndarray | None) -> dict[str, np.ndarray]:
    """Give each feature's mean, and its sum of squares about that. The `values` are overwritten."""
    if observed is None:
        centred = np.subtract(values, mean := values.mean(0, np.float64).astype(np.float32), out=values)
    else:
        centred = np.nan_to_num(values - (mean := np.nansum(values, 0) / observed.sum(0).clip(1)))
    return {"mean": mean, "total": column_dots(centred, centred)}


def _moderators(predictors: Predictors, seed: int) -> np.ndarray:
    """Give the main axes of the intrinsic embedding within classes."""
    within = demean(predictors.intrinsic, predictors.classes)
    some = within[subsample(np.arange(len(within)), 50_000, seed)]
    return (within @ whitener(gram(some, some) / len(some))[:, :_N_MODERATORS].astype(np.float32)).clip(-3, 3)
