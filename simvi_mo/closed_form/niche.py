"""The axes on which places differ: those of the cells' profiles and identities that neighbours share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from simvi_mo._utils.arrays import by_chunks, chunks, demean, fix_signs, gram, subsample, whitener
from simvi_mo._utils.clustering import k_means
from simvi_mo._utils.products import product
from simvi_mo._utils.threads import in_threads
from simvi_mo.closed_form.components import ComponentScores, signal_weights
from simvi_mo.closed_form.pooling import MIN_SCALE, scale_for
from simvi_mo.data.graph import SHELLS, Neighbours

_FITTED_CELLS, _MAX_STATES, _N_AXES = 20_000, 80, 12
#: The spread of the intrinsic embedding and of the states, relative to a spot's profile. The profile carries the
#: gradients between spots, which identity lacks; the other two tell apart mixes of cell types with a similar mean.
_INTRINSIC_WEIGHT, _STATE_WEIGHT = 0.7, 0.5
#: 0 would rank axes by shared variance, which favours abundant types, and 1 by correlation, which favours any faint
#: smooth trend.
_WHITENING = 1 / 3


@dataclass(frozen=True, eq=False)
class CellDescriptions:
    """What niches are made of."""

    components: ComponentScores
    #: Each identity group's profile, which stands in for a missing modality, and each cell's group.
    typical: np.ndarray
    group: np.ndarray
    intrinsic: np.ndarray

    def profiles(self, rows: slice | np.ndarray) -> np.ndarray:
        completed = self.components[rows].completed(self.typical[self.group[rows]])
        return completed * signal_weights(self.components.variance).astype(np.float32)


@dataclass
class NicheSpace:
    """A map from each cell to the niche axes, and the scale at which to pool them."""

    #: Whitens the intrinsic embedding within groups, so that the axes of rare types count too.
    metric: np.ndarray
    #: Centres of fine cell states, in the whitened embedding.
    states: np.ndarray
    sharpness: float
    #: Applied to a cell's profile, its intrinsic embedding and its nearness to the states, side by side.
    centre: np.ndarray
    axes: np.ndarray
    #: In cells.
    scale: float

    @classmethod
    def fit(cls, cells: CellDescriptions, neighbours: Neighbours, xy: np.ndarray | None, seed: int) -> NicheSpace:
        placed = np.flatnonzero(neighbours.nearest[:, 0] >= 0)
        rows = subsample(placed, _FITTED_CELLS, seed)
        within = demean(cells.intrinsic[rows], cells.group[rows])
        metric = whitener(gram(within, within) / len(rows) + 1e-3 * np.eye(within.shape[1]), 0).astype(np.float32)
        intrinsic = cells.intrinsic[rows] @ metric
        states, state = k_means(intrinsic, min(_MAX_STATES, len(rows) // 10 + 1), seed, n_starts=None)
        misfit = float(np.square(intrinsic - states[state]).sum(1).mean())
        space = cls(metric, states, 5 / max(misfit, 1e-6), np.zeros(0), np.zeros(0), 0.0)
        own = space._describe(cells, rows)
        space.centre = own.mean(0)
        own -= space.centre
        covariance = gram(own, own) / len(rows)
        near, far = _with_rings(own, rows, lambda part: space._describe(cells, part) - space.centre, neighbours)

        # The scale goes by the profile alone, whose noise no network has removed.
        n_profile = len(cells.components.variance)
        correlations = _autocorrelations(*(each[:n_profile, :n_profile] for each in (covariance, near, far)))
        space.scale = scale_for(*correlations, neighbours.on_lattice(xy))

        # Where neighbours differ widely, they are single cells, and their profiles' trends are responses, not regions.
        spreads = [np.sqrt(MIN_SCALE / space.scale), _INTRINSIC_WEIGHT, _STATE_WEIGHT]
        block = np.repeat([0, 1, 2], [n_profile, intrinsic.shape[1], len(states)])
        weight = (spreads / np.sqrt(np.bincount(block, covariance.diagonal()) + 1e-12))[block]
        products = np.outer(weight, weight)
        space.axes = (weight[:, None] * _shared_axes(covariance * products, near * products)).astype(np.float32)
        return space

    def own_axes(self, cells: CellDescriptions) -> np.ndarray:
        """Give cells × axes, before any pooling."""
        return by_chunks(lambda rows: product(self._describe(cells, rows) - self.centre, self.axes), len(cells.group))

    def _describe(self, cells: CellDescriptions, rows: slice | np.ndarray) -> np.ndarray:
        intrinsic = cells.intrinsic[rows] @ self.metric
        nearness = softmax(self.sharpness * (2 * intrinsic @ self.states.T - np.square(self.states).sum(1)), axis=1)
        return np.hstack([cells.profiles(rows), intrinsic, nearness], dtype=np.float32)


def _with_rings(
    own: np.ndarray, rows: np.ndarray, describe: Callable[[np.ndarray], np.ndarray], neighbours: Neighbours
) -> list[np.ndarray]:
    """Give the covariances of the cells `rows` with the means of their first and second rings."""
    means = [neighbours.mean_operator(rows, *ring).T.tocsr() for ring in ((0, SHELLS[0]), SHELLS[:2])]
    senders = np.flatnonzero(sum(np.diff(mean.indptr) for mean in means))

    def products(part: slice) -> np.ndarray:
        described = describe(senders[part])
        return np.array([product(product(mean[senders[part]], own).T, described) for mean in means], np.float64)

    total = sum(in_threads(products, chunks(len(senders), 4096)), np.zeros((2, own.shape[1], own.shape[1])))
    return [(each + each.T) / (2 * len(rows)) for each in total]


def _autocorrelations(covariance: np.ndarray, near: np.ndarray, far: np.ndarray) -> tuple[float, float]:
    """Give the correlation with each of the two rings, over the axes that the nearer one shares most."""
    leading = np.linalg.eigh(near)[1][:, -_N_AXES:]
    total, with_near, with_far = (np.trace(leading.T @ each @ leading) for each in (covariance, near, far))
    return with_near / (total + 1e-12), with_far / (total + 1e-12)


def _shared_axes(covariance: np.ndarray, shared: np.ndarray) -> np.ndarray:
    """Give the leading axes of `shared` after partial whitening, each weighed by the root of its autocorrelation."""
    variance, principal = np.linalg.eigh(covariance)
    # The added tenth keeps axes of next to no variance from being blown up.
    white = principal * (variance + 0.1 * variance.mean() + 1e-12) ** (-_WHITENING / 2)
    agreement, rotation = np.linalg.eigh(white.T @ shared @ white)
    axes = fix_signs(white @ rotation[:, ::-1][:, :_N_AXES])
    spread = (covariance @ axes * axes).sum(0) + 1e-12
    correlation = (agreement[::-1][:_N_AXES] / spread).clip(1e-3)
    return axes * np.sqrt(correlation / (spread @ correlation**2))  # which leaves a spread near 1 after pooling
