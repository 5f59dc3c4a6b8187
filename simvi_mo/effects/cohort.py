"""The cells of one estimation, sorted by type so that each type is a run of rows."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from simvi_mo._utils.arrays import cross, levels
from simvi_mo.effects.geometry import Geometry
from simvi_mo.effects.outcome import Outcome
from simvi_mo.effects.predictors import Predictors, assign_folds, merge_into_classes
from simvi_mo.effects.problem import MIN_CELLS, Problem
from simvi_mo.effects.spill_over import Senders, SpillOver

RARE_TYPES = "(rare types)"


@dataclass(frozen=True, eq=False)
class Cohort:
    """The cells that are tested come first. After them come any that were left out, which still spill over."""

    problem: Problem
    #: Each cell's row in the problem.
    rows: np.ndarray
    outcome: Outcome
    geometry: Geometry
    spill_over: SpillOver | None
    #: These two cover the tested cells alone.
    cell_type: pd.Categorical
    predictors: Predictors

    @classmethod
    def of(cls, problem: Problem, tested: np.ndarray, seed: int) -> Cohort:
        """Types too small for a test of their own are pooled, though cells are still compared within them."""
        given, kind = problem.identities.cell_type[tested], problem.identities.kind
        common = np.bincount(given.codes, minlength=len(given.categories)) >= MIN_CELLS
        names = [*given.categories[common], *[RARE_TYPES] * (not common[given.codes].all())]
        codes = np.where(common, common.cumsum() - 1, common.sum())[given.codes]
        strata = cross(problem.known_strata[tested], kind[tested], problem.geometry.piece[tested])
        predictors = replace(
            problem.predictors[tested],
            strata=strata,
            classes=cross(codes, merge_into_classes(codes, problem.labels[tested])),
            fold=problem.predictors.fold[tested] if problem.adjusts_intrinsic else assign_folds(strata, seed),
        )
        order = np.lexsort((predictors.tile, predictors.classes))
        rows = np.append(tested[order], np.setdiff1d(problem.usable_rows(), tested))
        outcome, geometry, predictors = problem.outcome.placed(rows), problem.geometry[rows], predictors[order]
        spill_over = SpillOver.fit(outcome, geometry, kind[rows], predictors, seed)
        cell_type = pd.Categorical.from_codes(codes[order], pd.Index(names, dtype=object))
        return cls(problem, rows, outcome, geometry, spill_over, cell_type, predictors)

    @property
    def tested(self) -> np.ndarray:
        return self.rows[: len(self.cell_type)]

    def senders(self, values: np.ndarray) -> Senders | None:
        return self.spill_over.senders(values) if self.spill_over else None

    def runs(self) -> list[slice]:
        """Give the rows of each type."""
        return [rows for _, rows in levels(self.cell_type.codes)]
