"""The analysis of the user's exposures: does a feature depend on one of them, beyond any smooth field?"""

from __future__ import annotations

from typing import Any

import numpy as np

from simvi_mo.effects.analysis import BlockAnalysis, TypeBlock
from simvi_mo.effects.cell_type import UNEXPOSED, CellType, Residuals
from simvi_mo.effects.cohort import Cohort
from simvi_mo.effects.drivers import fit_drivers, shrunk
from simvi_mo.errors import InputError


class ExposureAnalysis(BlockAnalysis):
    def __init__(self, cohort: Cohort, learner: Any, seed: int) -> None:
        super().__init__(cohort, learner, seed)
        if not any(self.regressions):
            raise InputError(
                f"The exposure {cohort.problem.driver_names[0]!r} does not vary among cells of one type, library, "
                "piece of tissue and level of the covariates. For a property of whole samples, use tl.compare."
            )

    def can_test(self, cell_type: CellType) -> bool:
        return cell_type.large_enough

    def test(self, blocks: list[TypeBlock]) -> tuple[np.ndarray, np.ndarray]:
        for block in blocks:
            left, found = block.residuals, block.found
            found["pval"] = found["uncorrected"] = _any_exposure(block.drivers)
            found["note"][block.tested & np.isnan(found["pval"])] = UNEXPOSED
            if left.spilled is not None:
                as_measured = Residuals(left.values + left.spilled, left.observed, None, None)
                fits = fit_drivers(self.regressions[block.code], as_measured, block.tested)
                found["uncorrected"] = _any_exposure(fits)
        n_features = len(blocks[0].tested)
        return np.full(n_features, np.nan), np.zeros(n_features, np.float32)

    def retest(self, block: TypeBlock, residuals: Residuals) -> np.ndarray:
        every_feature = np.ones(residuals.values.shape[1], bool)
        return _any_exposure(fit_drivers(self.regressions[block.code], residuals, every_feature))

    def add_patterns(self, block: TypeBlock, effects: np.ndarray) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        if (regression := self.regressions[block.code]) is None:
            return {}
        sizes, patterns = shrunk(block.drivers["effect"], block.drivers["log_pval"]), {}
        drivers, features = np.nonzero(sizes)
        terms = drivers * regression.low.shape[1] + block.drivers["form"][drivers, features]
        for term in np.unique(terms).tolist():
            own = terms == term
            coefficients = sizes[drivers[own], features[own]][None] * regression.length[term]
            effects[:, features[own]] += regression.columns[:, [term]] @ coefficients
            patterns[term] = features[own], coefficients
        if block.residuals.observed is not None:
            effects *= block.residuals.observed
        return patterns

    def basis(self, code: int, number: int) -> tuple[int | None, np.ndarray | None]:
        regression = self.regressions[code]
        return None, regression.columns[:, [number]] if regression else None


def _any_exposure(drivers: dict[str, np.ndarray]) -> np.ndarray:
    """Give the Bonferroni minimum over exposures."""
    pvalues = np.exp(drivers["log_pval"], dtype=np.float64)
    return (np.fmin.reduce(pvalues, initial=np.nan) * np.isfinite(pvalues).sum(0)).clip(0, 1)
