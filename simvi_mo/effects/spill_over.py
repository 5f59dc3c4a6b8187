"""Remove what a cell holds of its neighbours' signal: through a misplaced border, or as ambient molecules."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from simvi_mo._utils.additive import AdditiveScale
from simvi_mo._utils.arrays import chunks, column_dots, indicator, level_means, subsample
from simvi_mo._utils.products import product
from simvi_mo._utils.threads import all_in_threads
from simvi_mo.data.graph import SHELLS
from simvi_mo.effects.geometry import N_TOUCHING, Geometry, by_neighbour
from simvi_mo.effects.nuisance import Nuisance
from simvi_mo.effects.outcome import Outcome
from simvi_mo.effects.predictors import Predictors
from simvi_mo.effects.spill_rates import BY_CONTACT, RATE_SPREAD, Routes, estimate_rates

#: A cell that held more than this share from others would not have been given its type.
MAX_SHARE = 0.8
#: A feature's own rate is at most this multiple of the common one; beyond it, a pattern is a response.
MAX_RELATIVE_RATE = 3
#: Two touching cells each give to the other, and about half of a cell's variance is in what it gives.
CONTACT_SLOPE = 1
#: A few rates need no more cells than these. Each feature is another draw of them, so a wide panel needs half as many.
_FITTED_CELLS, _WIDE_PANEL = 20_000, 500


@dataclass(frozen=True, eq=False)
class SpillOver:
    """Of cell i's signal, the share ``inflow[i, j]`` came from cell j."""

    scale: AdditiveScale
    kind: np.ndarray
    #: From cells of other kinds, and from touching cells of the same kind.
    inflow: sparse.csr_matrix
    within_kind: sparse.csr_matrix
    #: The share of a typical cell's signal that is ambient.
    ambient: float

    @classmethod
    def fit(
        cls, outcome: Outcome, geometry: Geometry, kind: np.ndarray, predictors: Predictors, seed: int
    ) -> SpillOver | None:
        """Give None where there is no sign of it. All cells send, and the first, which have `predictors`, receive."""
        if outcome.additive is None or geometry.lattice or not kind.any():
            return None
        routes, rows = Routes(geometry, kind, outcome.additive.size), np.arange(len(predictors))
        width = np.clip(len((outcome.whole or outcome).features) / _WIDE_PANEL, 1, 2)
        fitted = subsample(rows, int(_FITTED_CELLS / width), seed)
        if not (rates := estimate_rates(outcome, routes, fitted, predictors[fitted]).astype(np.float32)).any():
            return None

        def inflows(part: slice) -> tuple[sparse.csr_matrix, sparse.csr_matrix, float]:
            nearest, by_route = geometry.nearest[part], routes.weights(rows[part])
            weights, by_contact = np.tensordot(np.stack([rates, rates * BY_CONTACT]), by_route, 1)
            excess = np.maximum(weights.sum(1, keepdims=True) / MAX_SHARE, 1)
            foreign = kind[nearest] != kind[part, None]
            return (
                by_neighbour(nearest, weights * foreign / excess, len(kind)),
                by_neighbour(nearest, by_contact * ~foreign / excess, len(kind)),
                float(((weights - by_contact) / excess).sum()) / len(rows),
            )

        other, same, ambient = zip(*all_in_threads(inflows, chunks(len(rows), 4096)), strict=True)
        return cls(outcome.additive, kind, sparse.vstack(other, "csr"), sparse.vstack(same, "csr"), sum(ambient))

    def senders(self, values: np.ndarray) -> Senders:
        held = self.scale.levels(values)
        if (gaps := np.isnan(held)).any():
            # A gap is taken to hold what is usual for its kind.
            held[gaps] = 0
            usual = level_means(held, self.kind) / level_means((~gaps).astype(np.float32), self.kind).clip(1e-9)
            held[gaps] = usual[self.kind][gaps]
        return Senders(held, level_means(held, self.kind))


@dataclass(frozen=True, eq=False)
class Senders:
    """One block of features on the additive scale: every cell's levels, and each kind's mean."""

    levels: np.ndarray
    means: np.ndarray


@dataclass(frozen=True, eq=False)
class Spilled:
    """What one type's cells received, with features on the last axis."""

    #: The residual change in the outcome.
    change: np.ndarray
    #: The levels that came in.
    received: np.ndarray
    #: By feature: the share of the type's signal that came in, and the kind that sent most.
    share: np.ndarray
    source: np.ndarray
    #: By feature: the change in the outcome if ambient signal from richer kinds rose by its average amount.
    ambient_step: np.ndarray


class Receiver:
    """The cells of one type, as they receive spill-over."""

    def __init__(self, model: SpillOver, rows: slice, geometry: Geometry, nuisance: Nuisance) -> None:
        self._model, self._nuisance, self._rows, self._inflow = model, nuisance, rows, model.inflow[rows]
        kind = model.kind[rows]
        self._kind = kind if np.ptp(kind) else kind[:1]
        from_kind = (self._inflow @ indicator(model.kind)).toarray()
        self._foreign_share, self._mean_from_kind = from_kind.sum(1, keepdims=True), from_kind.mean(0)
        self._exposure = nuisance.projected(from_kind)
        self._abundance = (np.bincount(model.kind) / len(model.kind)).astype(np.float32)

        touching = model.within_kind[rows][:, rows]
        self._own_share = float(touching.sum()) / len(kind)
        self._crowding = nuisance.projected(np.asarray(touching.sum(1), np.float32))
        # The next cells out share any smooth response with the touching ones, but no molecules.
        apart = by_neighbour(geometry.nearest[rows, N_TOUCHING : SHELLS[1]], np.ones(1), len(model.kind))[:, rows]
        self._touching_less_apart = touching - apart * np.float32(touching.sum() / max(apart.nnz, 1))
        self._information = float(np.square(touching.data).sum()) / 2
        #: The mean share of a cell's signal that is its neighbours'.
        self.share = float(self._foreign_share.mean()) + self._own_share

    def spilled(self, residuals: np.ndarray, observed: np.ndarray | None, senders: Senders) -> Spilled:
        """Predict the spill-over in `residuals`, with a rate for each feature that is shrunk to the common one."""
        link, own = self._model.scale.linked, senders.means[self._kind]
        received, usual = product(self._inflow, senders.levels), own.mean(0)
        mixed = received - self._foreign_share * own
        mixed += own - mixed.mean(0)
        # Levels scatter, so their mean logarithm is less than the logarithm of their mean, and moves less.
        damping = (link(senders.levels[self._rows]).mean(0) / np.where(usual > 0, link(usual), np.inf)).clip(0, 1)
        damping = np.where(usual > 0, damping, 1)
        change = self._nuisance.residualise(link(mixed), observed=observed) * damping
        left = residuals - change
        noise = column_dots(left, left) / (len(left) if observed is None else observed.sum(0).clip(1)) + 1e-30

        # Only richer kinds can send a gradient; poorer ones dilute every feature alike.
        richer, poorer = (senders.means - usual).clip(0), (senders.means - usual).clip(None, 0)
        instrument, dilution = product(self._exposure, richer), product(self._exposure, poorer)
        length = column_dots(instrument, instrument).astype(np.float64) + 1e-30
        prior_variance = RATE_SPREAD**2 * length / (length + column_dots(dilution, dilution))
        slope = column_dots(instrument, change).clip(0) / length
        departure = slope * column_dots(instrument, left) / (slope**2 * length + noise / prior_variance)
        rate = (1 + departure).clip(0, MAX_RELATIVE_RATE).astype(np.float32)
        change *= rate
        received *= rate

        if self._model.scale.link != "identity":
            # Mixing with like cells raises a mean logarithm, by less than twice its variance per unit of share.
            crowding = self._crowding[:, 0]
            change += self._crowding * (crowding @ (residuals - change) / (crowding @ crowding + 1e-20)).clip(
                0, 2 * noise
            )
        soup = np.sqrt(self._abundance @ np.square(richer))
        return Spilled(
            change if observed is None else change * observed,
            received,
            share=np.where(usual > 0, received.mean(0) / (np.abs(usual) + 1e-30), np.nan).clip(0, 1),
            source=(self._mean_from_kind[:, None] * senders.means).argmax(0),
            ambient_step=link(usual + self._model.ambient * soup) - link(usual),
        )

    def contact_inflation(self, standardised: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """Give the factor by which molecules that touching cells of this type share inflate a smooth sum's variance.

        A pair's correlation is a slope times the share that passes, with a prior of `CONTACT_SLOPE` ± 1.
        """
        products = column_dots(standardised, product(self._touching_less_apart, standardised)) / variance / 2
        slope = ((products + CONTACT_SLOPE) / (self._information + 1)).clip(0)
        return np.square(1 + slope * self._own_share / 2)

    def kept(self, spilled: Spilled, senders: Senders) -> np.ndarray:
        """Give cells × features of the expected share of each value that is the cell's own."""
        # The floor keeps a type's signal where no neighbour has any to send.
        own = senders.means[self._kind] * np.maximum(1 - np.nan_to_num(spilled.share), 0.01)
        own = own * (1 - self._foreign_share) / (1 - self._foreign_share.mean()) + 1e-30
        return own / (own + spilled.received)
