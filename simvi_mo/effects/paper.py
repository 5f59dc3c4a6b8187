"""The paper's regressions on archetype weights and their products with the intrinsic embedding."""

from __future__ import annotations

from typing import Any

import numpy as np

from simvi_mo._utils.arrays import chunks, column_dots, gram, pseudo_inverse
from simvi_mo.effects.basis import Basis
from simvi_mo.effects.blocks import map_blocks
from simvi_mo.effects.nuisance import MIN_DEGREES, Nuisance
from simvi_mo.effects.outcome import Outcome
from simvi_mo.effects.predictors import Predictors
from simvi_mo.effects.problem import MIN_CELLS, Mode


class _Regression:
    """Equations 15 to 17, for the features that are measured in the same cells."""

    def __init__(self, predictors: Predictors, weights: np.ndarray, mode: Mode, learner: Any) -> None:
        self.nuisance, self.learner = Nuisance(predictors, True, min_support=1e-6), learner
        self.basis = Basis(
            self.nuisance.residualise(weights, learner), predictors.intrinsic, np.zeros(len(weights), int)
        )
        products = sum(gram(*[self.basis.rows(rows)] * 2) for rows in chunks(len(weights)))
        assert isinstance(products, np.ndarray)
        # All archetypes together, or each on its own.
        n_fits = 1 if mode == "joint" else weights.shape[1]
        spans = [slice(first, None, n_fits) for first in range(n_fits)]
        self._solvers = [(span, pseudo_inverse(products[span, span], 1e-7)) for span in spans]

    def estimates(self, values: np.ndarray) -> dict[str, np.ndarray]:
        residuals, centred = self.nuisance.residualise(values, self.learner), values - values.mean(0)
        products = np.zeros((self.basis.rows(slice(0)).shape[1], values.shape[1]))
        for rows in chunks(len(values)):
            products += self.basis.rows(rows).T @ residuals[rows]
        coefficients = np.empty_like(products)
        for span, solver in self._solvers:
            coefficients[span] = solver @ products[span]
        explained = np.max([column_dots(coefficients[span], products[span]) for span, _ in self._solvers], 0)
        squares, total = column_dots(residuals, residuals), column_dots(centred, centred)
        # Below the bound, a sum of squares is float32's rounding error.
        squares[np.minimum(squares, total) <= 1e-9 * column_dots(values, values)] = np.nan
        coefficients[:, np.isnan(squares)] = np.nan
        return {
            "coefficients": coefficients.reshape(-1, self.basis.treatment.shape[1], len(squares)),
            "r2_intrinsic": (1 - squares / total).clip(0, 1),
            "r2_spatial": (explained / squares).clip(0, 1),
        }


def paper_estimates(
    outcome: Outcome, predictors: Predictors, weights: np.ndarray, mode: Mode, learner: Any
) -> tuple[Basis, dict[str, np.ndarray]]:
    """Give the basis, and each feature's coefficients and R². Features with the same gaps get a fit of their own."""
    complete = _Regression(predictors, weights, mode, learner)

    def estimates(values: np.ndarray) -> dict[str, np.ndarray]:
        shape = (1 + predictors.intrinsic.shape[1], weights.shape[1], values.shape[1])
        found = {"coefficients": np.full(shape, np.nan, np.float32)}
        found |= {name: np.full(shape[2], np.nan) for name in ("r2_intrinsic", "r2_spatial")}
        by_gaps: dict[bytes, list[int]] = {}
        for column, bits in enumerate(np.packbits(np.isfinite(values), 0).T):
            by_gaps.setdefault(bits.tobytes(), []).append(column)
        for columns in by_gaps.values():
            if len(rows := np.flatnonzero(np.isfinite(values[:, columns[0]]))) < MIN_CELLS:
                continue
            own = complete if len(rows) == len(values) else _Regression(predictors[rows], weights[rows], mode, learner)
            if own.nuisance.degrees >= MIN_DEGREES:
                for name, each in own.estimates(values[:, columns][rows]).items():
                    found[name][..., columns] = each
        return found

    parts = [part for _, part in map_blocks(estimates, outcome, "the paper's estimates")]
    return complete.basis, {name: np.concatenate([part[name] for part in parts], -1) for name in parts[0]}
