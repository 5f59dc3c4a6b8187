"""What each panel of features contributes to a result."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from simvi_mo._utils.arrays import pseudo_inverse
from simvi_mo.effects.design import Method
from simvi_mo.effects.inference import score_tests
from simvi_mo.effects.problem import Mode, Problem
from simvi_mo.effects.regression import Panel, Regression
from simvi_mo.effects.slopes import individual, joint, shrunk
from simvi_mo.effects.spill_over import looks_like_spill_over

_CONFIRMED_BELOW = 0.1


def inferences(panel: Panel, problem: Problem, all_class_sizes: np.ndarray) -> dict[str, np.ndarray]:
    design, moments = panel.design, panel.moments
    inflation = problem.inflation_by_direction
    tests = score_tests(design, moments, inflation, problem.n_leading)
    pvalues, adjusted = tests.pvalues, moments
    if not problem.method.adjust_intrinsic:
        # An effect must show both with and without the intrinsic embedding, which is valid if either view is.
        adjusted = design.beyond_intrinsic(moments, panel.fit)
        pvalues = np.maximum(pvalues, score_tests(design, adjusted, inflation, problem.n_leading).pvalues)

    solved = np.stack([pseudo_inverse(products, 1e-5) for products in design.class_grams]) @ moments.by_class
    degrees = (design.class_sizes - design.live.sum() - 1.0)[:, None]
    noise = np.maximum(moments.squares - (solved * moments.by_class).sum(1), 0) / np.where(degrees > 0, degrees, np.nan)
    thinning = (all_class_sizes / np.maximum(design.class_sizes, 1))[:, None]
    return {
        "slopes": design.rotation @ solved,
        "variance": noise * thinning * tests.dependence * inflation.max(),
        "pval": pvalues,
        "spill_over": looks_like_spill_over(design, adjusted, panel.fit.across_strata),
    }


def confirm(pvalues: np.ndarray, regression: Regression, problem: Problem) -> None:
    """Raise small p-values to those of another regression.

    Groups are found from the outcomes. Where they slice a continuum, a response shifts cells across the cut, and
    other features then seem to respond within each slice. They do not in the whole. And a learned direction leans on
    each cell's own noise, which is all that is left of it once a covariate explains its signal.
    """
    small = np.flatnonzero(pvalues < _CONFIRMED_BELOW)
    for panel in replace(regression, outcome=regression.outcome.narrowed(small)):
        tests = score_tests(panel.design, panel.moments, problem.inflation_by_direction, problem.n_leading)
        pvalues[small[panel.columns]] = np.maximum(pvalues[small[panel.columns]], tests.pvalues)


def estimates(panel: Panel, problem: Problem, mode: Mode, method: Method) -> dict[str, np.ndarray]:
    design, fit, moments = panel.design, panel.fit, panel.moments
    if mode == "individual":
        coefficients, explained = individual(design, moments)
    else:
        coefficients = joint(design, moments) if mode == "joint" else shrunk(design, moments, problem.n_leading)
        explained = design.basis.squares(design.basis_grams, coefficients)
    residual = moments.squares.sum(0, np.float64)
    unexplained = residual if method.adjust_intrinsic else residual - fit.by_intrinsic
    return {
        "coefficients": coefficients,
        "r2_intrinsic": (1 - unexplained / fit.total).clip(0, 1),
        "r2_spatial": (explained / residual).clip(0, 1),
    }
