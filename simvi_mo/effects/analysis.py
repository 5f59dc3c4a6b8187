"""Test and estimate one block of features in every cell type."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from simvi_mo._utils.arrays import column_dots, demean, gram, subsample, whitener
from simvi_mo._utils.multiple_testing import cauchy_combination
from simvi_mo.effects.basis import Basis
from simvi_mo.effects.blocks import n_cores
from simvi_mo.effects.calls import Q_THRESHOLD, SUBTYPE_SHARE
from simvi_mo.effects.cell_type import CellType, Residuals
from simvi_mo.effects.cohort import Cohort
from simvi_mo.effects.evidence import Evidence, gather_evidence, join_sources, learned_in_all_types
from simvi_mo.effects.patterns import EVEN_ODDS, fit_patterns
from simvi_mo.effects.predictors import Predictors
from simvi_mo.effects.slopes import TreatmentDesign
from simvi_mo.errors import InputError

#: Axes of the intrinsic embedding along which slopes may change; later ones are mostly noise.
_N_MODERATORS = 4
#: The treatment's fit counts half when it holds this share of all the evidence, on the scale of log p.
LEARNED_SHARE = 0.7


@dataclass(frozen=True, eq=False)
class Findings:
    """Arrays with features on the last axis."""

    by_feature: dict[str, np.ndarray]
    by_type: dict[str, np.ndarray]
    #: By type and source: the features that follow it, and their coefficients.
    patterns: dict[tuple[int, int], tuple[np.ndarray, np.ndarray]]
    #: For a feature with gaps, a bit per cell that is set where it has a value.
    gaps: dict[int, np.ndarray]


class BlockAnalysis:
    """Call it on a block. It holds no state that a call changes, so blocks can run in threads."""

    def __init__(self, cohort: Cohort, learner: Any, seed: int) -> None:
        self.cohort, predictors = cohort, cohort.predictors
        self.cell_types = [CellType(cohort, rows, learner) for rows in cohort.runs()]
        with ThreadPoolExecutor(n_cores()) as pool:
            sources = list(pool.map(lambda own: own.sources, self.cell_types))
        if not any(sources):
            raise InputError(
                f"Effects cannot be estimated from {len(predictors):,} cells: too few, or their surroundings do "
                "not vary once identity and covariates are held fixed. Use more cells, or fewer covariates."
            )
        treatment = np.vstack([own.nuisance.residualise(own.predictors.treatment, learner) for own in self.cell_types])
        basis = Basis(treatment, _moderators(predictors, seed), predictors.classes)
        self.design = TreatmentDesign(basis, predictors.treatment.var(0), predictors.blocks())
        inflation = np.array([1 + own.n_cells * own.self_correlation**2 for own in self.cell_types])
        self._inflation = inflation[cohort.cell_type.codes[np.unique(predictors.classes, return_index=True)[1]]]

    def __call__(self, values: np.ndarray) -> Findings:
        senders = self.cohort.senders(values)
        n_features, residuals, evidence, found = values.shape[1], [], [], []
        for own in self.cell_types:
            left, spilled = own.residuals(values[own.rows], senders)
            residuals.append(left)
            evidence.append(gather_evidence(own, left) if own.sources else None)
            found.append(own.census(values[own.rows], left))
            found[-1] |= _pvalues(own, evidence[-1], found[-1]["note"] == 0)
            found[-1]["spill_share"] = spilled.share if spilled else np.zeros(n_features)
            found[-1]["spill_source"] = spilled.source if spilled else np.full(n_features, -1)
        by_type = {name: np.stack([each[name] for each in found]) for name in found[0]}
        tested = by_type["note"] == 0
        pooled = learned_in_all_types(
            [(own, each, mask) for own, each, mask in zip(self.cell_types, evidence, tested, strict=True) if each],
            n_features,
        )

        values = values[: len(self.cohort.predictors)]
        has_gaps = any(each.observed is not None for each in residuals)
        observed = np.isfinite(values).astype(np.float32) if has_gaps else None
        weight = _weight_of_treatment(by_type["pval"], by_type.pop("learned"), pooled)
        by_feature, effects = self._on_treatment(np.vstack([each.values for each in residuals]), observed, weight)
        patterns: dict[tuple[int, int], tuple[np.ndarray, np.ndarray]] = {}
        shares = []
        for code, (own, left, each) in enumerate(zip(self.cell_types, residuals, evidence, strict=True)):
            if each is not None:
                fitted = fit_patterns(own, left, each, tested[code], effects[own.rows])
                patterns |= {(code, source): pattern for source, pattern in fitted.items()}
            shares.append(_shares(own, left, effects[own.rows], by_type["pval"][code]))
        by_type |= {name: np.stack([each[name] for each in shares]) for name in shares[0]}

        by_feature |= {"pooled": pooled, "total": _total_squares(values, observed)}
        gapped = np.flatnonzero(by_type["n_cells"].sum(0) < len(values)).tolist()
        return Findings(by_feature, by_type, patterns, {at: np.packbits(np.isfinite(values[:, at])) for at in gapped})

    def _on_treatment(
        self, residuals: np.ndarray, observed: np.ndarray | None, weight: np.ndarray
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Give the slopes for intervals and the shrunk coefficients, and the cells' effects from the latter."""
        design, problem = self.design, self.cohort.problem
        fit = design.least_squares(residuals, observed)
        errors = residuals - design.explained(fit.slopes)
        variance = fit.variance * design.dependence(errors if observed is None else errors * observed)
        coefficients, effects = design.shrunk(residuals, observed, fit, self._inflation, problem.n_leading)
        effects *= weight if observed is None else weight * observed
        found = {
            "slopes": design.rotation @ fit.slopes,
            "variance": variance / problem.direction_scale.min() ** 2,
            "coefficients": coefficients * weight,
        }
        return {name: each.astype(np.float32) for name, each in found.items()}, effects


def _pvalues(cell_type: CellType, evidence: Evidence | None, tested: np.ndarray) -> dict[str, np.ndarray]:
    found = dict.fromkeys(["pval", "uncorrected", "learned"], np.full(len(tested), np.nan))
    if evidence is not None:
        found["pval"] = join_sources(cell_type, evidence.by_source)
        found["uncorrected"] = join_sources(cell_type, evidence.uncorrected_by_source)
        if cell_type.sources[0].family == "learned":
            found["learned"] = evidence.by_source[0]
    return {name: np.where(tested, each, np.nan) for name, each in found.items()}


def _weight_of_treatment(pvalues: np.ndarray, learned: np.ndarray, pooled: np.ndarray) -> np.ndarray:
    """Its fit pools all types, so it is used only where it explains about as much as any source."""
    equal = np.ones(len(pvalues))
    own = cauchy_combination(np.stack([cauchy_combination(learned, equal), pooled]), np.ones(2))
    rival = np.minimum(cauchy_combination(pvalues, equal) ** LEARNED_SHARE, 5 * EVEN_ODDS)
    return np.nan_to_num(rival / (rival + own)).astype(np.float32)


def _shares(cell_type: CellType, left: Residuals, effects: np.ndarray, pvalues: np.ndarray) -> dict[str, np.ndarray]:
    """Give sums of squares, the part of each effect that identity could explain, and the test within subtypes."""
    explained, within_subtypes = column_dots(effects, left.values), np.zeros(len(pvalues))
    explained[explained <= 0] = np.nan
    of_effects, of_residuals = cell_type.identity_axes.T @ effects, cell_type.identity_axes.T @ left.values
    # An embedding absorbs some of any feature that it was computed from. Only what it takes beyond that counts.
    noise = left.values - effects
    of_noise = np.square(of_residuals - of_effects).sum(0) / (column_dots(noise, noise) + 1e-30)
    by_identity = (column_dots(of_effects, of_residuals) / explained - of_noise) / (1 - of_noise).clip(1e-6)
    by_subtypes = column_dots(cell_type.subtype_axes.T @ effects, cell_type.subtype_axes.T @ left.values) / explained
    if len(doubted := np.flatnonzero((by_subtypes > SUBTYPE_SHARE) & (pvalues < Q_THRESHOLD))):
        axes = cell_type.subtype_axes
        rest = left.of(doubted, axes @ (axes.T @ left.values[:, doubted]))
        within_subtypes[doubted] = join_sources(cell_type, gather_evidence(cell_type, rest).by_source)
    return {
        "effect_squares": column_dots(effects, effects),
        "residual_squares": column_dots(left.values, left.values),
        "identity_share": by_identity.clip(0, 1).astype(np.float64),
        "within_subtypes": within_subtypes,
    }


def _total_squares(values: np.ndarray, observed: np.ndarray | None) -> np.ndarray:
    if observed is None:
        centred = values - values.mean(0, np.float64).astype(np.float32)
    else:
        centred = np.nan_to_num(values - np.nansum(values, 0) / observed.sum(0).clip(1))
    return column_dots(centred, centred)


def _moderators(predictors: Predictors, seed: int) -> np.ndarray:
    """Give the main axes of the intrinsic embedding within classes."""
    within = demean(predictors.intrinsic, predictors.classes)
    some = within[subsample(np.arange(len(within)), 50_000, seed)]
    return (within @ whitener(gram(some, some) / len(some))[:, :_N_MODERATORS].astype(np.float32)).clip(-3, 3)
