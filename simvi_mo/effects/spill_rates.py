"""Estimate how much signal passes between cells, from the features that a receiver's type lacks."""

from __future__ import annotations

import numpy as np
from scipy import optimize

from simvi_mo._utils.arrays import gram, level_means, levels
from simvi_mo._utils.products import product
from simvi_mo.data.graph import SHELLS
from simvi_mo.effects.bases import sums_by_type
from simvi_mo.effects.blocks import map_blocks
from simvi_mo.effects.geometry import N_TOUCHING, Geometry
from simvi_mo.effects.nuisance import MIN_DEGREES, Nuisance
from simvi_mo.effects.outcome import Outcome
from simvi_mo.effects.predictors import Predictors

#: The widths of Gaussian kernels over touching cells, in pitches: from cells that overlap to the whole first ring.
CONTACT_WIDTHS = (0.4, 0.65, 1.0)
#: Marks the routes that run between touching cells. The others are ambient: means over 18 and 60 neighbours.
BY_CONTACT = np.tile(np.arange(len(CONTACT_WIDTHS) + len(SHELLS[1:])) < len(CONTACT_WIDTHS), 2)
#: The standard deviation of a feature's own rate, relative to the common one: molecules differ in where they lie.
RATE_SPREAD = 0.3
#: The rates must stand this many standard errors above zero, or nothing is removed.
MIN_Z = 3
#: A receiver lacks a feature if a sender holds this many times as much above the background: the poorest kind's mean.
LACKING = 4
#: A share of the mean variance, which keeps a feature that a kind never shows from getting all the weight.
VARIANCE_FLOOR = 0.2
#: A few rates need no more features than these.
_FITTED_FEATURES = 2000


class Routes:
    """The candidate kernels. Each gives the share of a cell's signal that each of its 60 neighbours sends."""

    def __init__(self, geometry: Geometry, kind: np.ndarray, size: np.ndarray | None) -> None:
        self.geometry, self.kind = geometry, kind
        self.size = np.ones(len(kind), np.float32) if size is None else np.maximum(size, 0).astype(np.float32)
        self.usual_size = level_means(self.size[:, None], kind)[kind, 0]

    def weights(self, cells: np.ndarray) -> np.ndarray:
        """Give routes × cells × neighbours."""
        nearest = self.geometry.nearest[cells]
        kernels = np.zeros((len(BY_CONTACT) // 2, *nearest.shape), np.float32)
        for kernel, width in zip(kernels, CONTACT_WIDTHS, strict=False):
            kernel[:, :N_TOUCHING] = np.exp(-np.square(self.geometry.distance[cells] / width) / 2)
        for kernel, n_neighbours in zip(kernels[len(CONTACT_WIDTHS) :], SHELLS[1:], strict=True):
            kernel[:, :n_neighbours] = 1 / n_neighbours
        kernels *= self.size[nearest] * (nearest >= 0)
        # A cell may receive a fixed amount, or one that grows with its size. The tenth keeps tiny cells finite.
        sizes = (self.size[cells] + 0.1 * self.usual_size[cells], self.usual_size[cells])
        return np.concatenate([kernels / np.maximum(size, 1e-12)[:, None] for size in sizes])


def estimate_rates(outcome: Outcome, routes: Routes, rows: np.ndarray, predictors: Predictors) -> np.ndarray:
    """Give each route's rate from the receivers in `rows`, or zeros where there is no sign of spill-over.

    Only the neighbours' kinds are read, not their values, so a response that neighbours share is not taken for it.
    """
    (normal, noise), right = _estimating_equations(outcome.whole or outcome, routes, rows, predictors)
    weight = np.ones(right.shape[1])
    for _ in range(3):
        rates = _non_negative(normal @ weight, right @ weight)
        expected, variance = (np.einsum("k,klg,l->g", rates, each, rates) for each in (normal, noise))
        # Features' rates differ, so none counts for more than one draw of them, however abundant it is.
        weight = 1 / (1 + RATE_SPREAD**2 * variance.clip(0))
    between_features, within = np.square(weight * (rates @ right - expected)).sum(), weight**2 @ variance
    return rates * (weight @ expected > MIN_Z * np.sqrt(max(between_features, within)))


def _estimating_equations(
    outcome: Outcome, routes: Routes, rows: np.ndarray, predictors: Predictors
) -> tuple[np.ndarray, np.ndarray]:
    """Give the left side and the noise of the right, each routes × routes × features, and the right side.

    Each half of a kind's cells gives the instruments for the other, since sparse means are noisy enough to bias a rate.
    """
    n_routes, n_kinds, kind = len(BY_CONTACT), routes.kind.max() + 1, routes.kind[rows]
    half = np.empty(len(kind), int)
    half[np.argsort(kind, kind="stable")] = np.arange(len(kind)) % 2
    part, senders, receivers = half * n_kinds + kind, np.append(routes.kind, -1)[routes.geometry.nearest[rows]], []
    for code, own in levels(part):
        nuisance = Nuisance(predictors[own].as_one_class(), False)
        if nuisance.degrees >= MIN_DEGREES:
            by_route = [sums_by_type(senders[own], each, n_kinds) for each in routes.weights(rows[own])]
            exposure = nuisance.projected(np.hstack(by_route))
            receivers.append((*divmod(code, n_kinds), own, exposure, gram(exposure, exposure).reshape(-1, n_kinds)))
    in_both_halves = np.bincount(part, minlength=2 * n_kinds).reshape(2, -1, 1).all(0)
    features = np.unique(np.linspace(0, len(outcome.features) - 1, _FITTED_FEATURES).astype(int))
    sample = outcome.narrowed(features).placed(rows)

    def equations(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        assert sample.additive is not None
        held = np.nan_to_num(sample.additive.levels(values), copy=False)
        means, squares = (level_means(each, part, 2 * n_kinds).reshape(2, n_kinds, -1) for each in (held, held**2))
        variances = (squares - means**2).clip(0).astype(np.float64)
        variances += VARIANCE_FLOOR * variances.mean(1, keepdims=True)
        precisions = 1 / np.where(variances > 0, variances, np.inf)
        signal = means - means.min(1, keepdims=True, where=in_both_halves, initial=means.max())
        normal, right = np.zeros((2, n_routes, n_routes, held.shape[1])), np.zeros((n_routes, held.shape[1]))
        for own_half, code, own, exposure, products in receivers:
            other, steps = 1 - own_half, (means - means[:, code, None]) * in_both_halves
            lacking = steps[other] > (LACKING - 1) * signal[other, code]
            instrument = steps[other] * lacking * precisions[other, code]
            right += (product(exposure.T, held[own]).reshape(n_routes, n_kinds, -1) * instrument).sum(1)
            expected = (products @ steps[[own_half, other]]).reshape(2, n_routes, n_kinds, n_routes, -1)
            normal += np.einsum("hkulg,ug->hklg", expected, instrument)
        return normal, right

    normal, right = zip(*(part for _, part in map_blocks(equations, sample, "spill-over")), strict=True)
    return np.concatenate(normal, -1), np.concatenate(right, -1)


def _non_negative(normal: np.ndarray, right: np.ndarray) -> np.ndarray:
    spread = np.sqrt(np.where(normal.diagonal() > 0, normal.diagonal(), np.inf))
    variance, axes = np.linalg.eigh((normal + normal.T) / 2 / np.outer(spread, spread))
    # The floor shares a rate out among routes that these data cannot tell apart.
    root = np.sqrt(variance.clip(0) + 1e-3)
    return optimize.nnls(root[:, None] * axes.T, axes.T @ (right / spread) / root)[0] / spread
