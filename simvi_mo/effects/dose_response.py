"""One feature's adjusted mean at each level of a driver, without assuming a shape."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy import special

from simvi_mo._utils.arrays import cross, gram, indicator, level_means, pseudo_inverse
from simvi_mo.effects.cell_type import CellType
from simvi_mo.effects.cohort import Cohort
from simvi_mo.effects.problem import MIN_CELLS


def binned_response(
    cohort: Cohort, loaded: np.ndarray, column: int, cell_type: str, driver: str, exposure: np.ndarray, n_bins: int
) -> pd.DataFrame:
    """Give by bin: its mean ``exposure``, the ``effect`` with its 95% ``margin``, and that ``with_spill_over``.

    The feature is one `column` of the cohort's `loaded` outcome.
    """
    problem, outcome = cohort.problem, cohort.outcome.narrowed(np.array([column]))
    own = CellType(cohort, cohort.runs()[cohort.cell_type.categories.get_loc(cell_type)])
    values, rows = ((loaded[:, [column]] - outcome.centre) / outcome.scale).astype("f"), own.rows
    left, _ = own.residuals(values[rows], cohort.senders(values))
    outcomes = np.hstack([left.values, left.values + (0 if left.spilled is None else left.spilled)])
    measured, factor = np.isfinite(values[rows, 0]), np.zeros((own.n_cells, 0), np.float32)
    if problem.exposures:
        factor = problem.exposures.own_columns(problem.driver_names.index(driver), cohort.rows[rows])
        # A cell without the receptor says nothing of the ligand.
        measured &= (factor > 0).all(1)
    exposure, bins = exposure[cohort.rows[rows]], np.full(own.n_cells, -1)
    bins[measured] = _bins(exposure[measured], n_bins)

    members = indicator(bins).toarray()
    shares = members.sum(0) / members.sum()
    # Adjusted like the outcome, so that strata whose exposures differ do not flatten the curve.
    design = np.hstack([members, factor])
    design = own.nuisance.projected((design - design[measured].mean(0)) * measured[:, None]) * measured[:, None]
    outcomes = (outcomes - outcomes[measured].mean(0)) * measured[:, None]
    inverse = pseudo_inverse(gram(design, design), 1e-5)
    means = inverse @ gram(design, outcomes)
    centred = np.eye(len(shares), design.shape[1]) - np.append(shares, np.zeros(factor.shape[1]))
    blocks = indicator(own.predictors.blocks())
    influence = (blocks.T @ (design * (outcomes[:, :1] - design @ means[:, :1]))) @ (centred @ inverse).T
    margin = special.stdtrit(max(blocks.shape[1] - 1, 1), 0.975) * np.linalg.norm(influence, axis=0)
    found = np.column_stack([centred @ means, margin]) * outcome.scale
    table = pd.DataFrame(found, columns=["effect", "with_spill_over", "margin"])
    return table.assign(exposure=level_means(exposure[:, None], bins)[:, 0])


def _bins(exposure: np.ndarray, n_bins: int) -> np.ndarray:
    """Cut at quantiles. A value that would fill a bin alone, as 0 often does, gets its own."""
    values, counts = np.unique(exposure, return_counts=True)
    commonest = values[counts.argmax()] if counts.max() * n_bins > len(exposure) else np.inf
    rest = exposure[exposure != commonest]
    steps = np.linspace(0, 1, int(np.clip(len(rest) // MIN_CELLS, 1, n_bins)) + 1)[1:-1]
    edges = np.quantile(rest, steps, method="lower") if len(rest) else rest
    return cross(np.sign(exposure - commonest), np.searchsorted(edges, exposure))
