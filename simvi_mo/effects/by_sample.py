"""The size of each feature's effect in each sample."""

from dataclasses import replace

import numpy as np

from simvi_mo._utils.arrays import pseudo_inverse
from simvi_mo.effects.problem import Problem
from simvi_mo.effects.regression import MIN_CELLS, Regression


def effect_sizes(problem: Problem, sample_of: np.ndarray) -> np.ndarray:
    """Give samples × features: the signed standard deviation of the effect along the feature's common direction.

    That direction is found without regard to conditions, which keeps samples exchangeable. A slope would not do as the
    size: the treatment is read from neighbours, so it too varies more in a sample with stronger effects.
    """
    rows = problem.usable_rows(sample_of >= 0)
    cells, outcome = problem.predictors[rows], problem.outcome.placed(rows)
    regression = Regression(
        outcome, replace(cells, classes=sample_of[rows]), np.zeros((len(rows), 0), np.float32), problem.method
    )
    sizes = np.full((sample_of.max() + 1, len(outcome.features)), np.nan)
    for panel in regression:
        design, scores = panel.design, panel.moments.by_class
        counts = np.where(design.class_sizes >= MIN_CELLS, design.class_sizes, np.inf)[:, None, None]
        covariances, products = design.class_grams / counts, scores / counts
        # Each sample is scored on the others' direction, so that its own noise does not add to its size.
        for code in np.flatnonzero(np.isfinite(counts)):
            direction = pseudo_inverse(covariances.sum(0) - covariances[code], 1e-5) @ (
                products.sum(0) - products[code]
            )
            spread = np.sqrt((covariances[code] @ direction * direction).sum(0))
            sizes[code, panel.columns] = (products[code] * direction).sum(0) / np.where(spread > 0, spread, np.nan)
    return sizes * outcome.scale
