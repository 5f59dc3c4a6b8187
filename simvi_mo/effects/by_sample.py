"""The size of each feature's effect in each sample."""

from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from simvi_mo._utils.arrays import column_dots, cross, pseudo_inverse
from simvi_mo.effects.basis import Basis
from simvi_mo.effects.blocks import map_blocks
from simvi_mo.effects.nuisance import Nuisance, observed_mask
from simvi_mo.effects.problem import MIN_CELLS, Problem
from simvi_mo.effects.slopes import TreatmentDesign


@threadpool_limits.wrap(limits=1, user_api="blas")
def effect_sizes(problem: Problem, sample_of: np.ndarray) -> np.ndarray:
    """Give samples × features: the signed standard deviation of the effect along the feature's common direction.

    That direction is found without regard to conditions, which keeps samples exchangeable. A slope would not do as the
    size: the treatment is read from neighbours, so it too varies more in a sample with stronger effects.
    """
    rows = problem.usable_rows(sample_of >= 0)
    cells, outcome = replace(problem.predictors[rows], classes=cross(sample_of[rows])), problem.outcome.placed(rows)
    nuisance, counts = Nuisance(cells, problem.adjusts_intrinsic), np.bincount(cells.classes)
    basis = Basis(nuisance.residualise(cells.treatment), cells.intrinsic[:, :0], cells.classes)
    design = TreatmentDesign(basis, cells.treatment.var(0), cells.blocks())
    covariances = design.grams / np.where(counts >= MIN_CELLS, counts, np.inf)[:, None, None]

    def sizes_of(values: np.ndarray) -> np.ndarray:
        observed = observed_mask(values)
        fit = design.least_squares(nuisance.residualise(values, observed=observed), observed)
        products, sizes = covariances @ fit.slopes, np.empty(fit.variance.shape)
        # Each sample is scored on the others' direction, so that its own noise does not add to its size.
        for code, own in enumerate(covariances):
            direction = pseudo_inverse(covariances.sum(0) - own, 1e-5) @ (products.sum(0) - products[code])
            spread = np.sqrt(column_dots(own @ direction, direction).clip(0))
            sizes[code] = column_dots(products[code], direction) / np.where(spread > 0, spread, np.nan)
        return np.where(np.isnan(fit.variance), np.nan, sizes)

    sizes = np.full((sample_of.max() + 1, len(outcome.features)), np.nan)
    sizes[np.unique(sample_of[rows])] = np.hstack([part for _, part in map_blocks(sizes_of, outcome, "samples")])
    return sizes * outcome.scale
