"""Archetypal analysis: extreme surroundings, of which every cell's are a mixture."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls

from simvi_mo._utils.arrays import chunks, subsample
from simvi_mo.errors import InputError

_FITTED_CELLS = 2000
_MIN_AUTO, _MAX_AUTO, _SPANNED_VARIANCE = 3, 12, 0.9
_MAX_ROUNDS, _TOLERANCE = 60, 2e-4


@dataclass
class Archetypes:
    """Principal convex hull analysis (PCHA) of centred points.

    Attributes
    ----------
    points
        Archetypes × dimensions, from the most to the least used.
    """

    points: np.ndarray

    @classmethod
    def fit(
        cls, values: np.ndarray, n_archetypes: int | None = None, *, delta: float = 0.1, seed: int = 0
    ) -> Archetypes:
        """Find archetypes of cells × dimensions.

        Parameters
        ----------
        n_archetypes
            By default, the vertices of a simplex that can span 90% of the variance, from 3 to 12.
        delta
            How far outside the cells' convex hull an archetype may lie, as a share of its distance from their mean.
        """
        sample = values[subsample(np.arange(len(values)), _FITTED_CELLS, seed)].astype(np.float64)
        centre = sample.mean(0)
        scale = np.sqrt(sample.var(0).sum()) or 1.0
        sample = (sample - centre) / scale
        if n_archetypes is None:
            variance = np.linalg.svd(sample, compute_uv=False) ** 2
            n_axes = 1 + int(np.sum(variance.cumsum() < _SPANNED_VARIANCE * variance.sum()))
            n_archetypes = int(np.clip(n_axes + 1, _MIN_AUTO, _MAX_AUTO))
        if not isinstance(n_archetypes, int | np.integer) or not 2 <= n_archetypes <= min(len(sample), 50):
            raise InputError(f"n_archetypes is {n_archetypes!r}. Choose from 2 to {min(len(sample), 50)}, or None.")

        points, weights = _far_apart(sample, n_archetypes), np.full((len(sample), n_archetypes), 1 / n_archetypes)
        hull, error = (1 + delta) * sample, np.inf
        for _ in range(_MAX_ROUNDS):
            weights = _mixtures(sample, points, weights, 8)
            overlap, pull = weights.T @ weights, weights.T @ sample
            for index in np.flatnonzero(overlap.diagonal() > 1e-9):
                wanted = points[index] + (pull[index] - overlap[index] @ points) / overlap[index, index]
                points[index] = _nearest_in_hull(hull, wanted)
            previous, error = error, np.square(sample - weights @ points).sum() / len(sample)
            if previous - error < _TOLERANCE:
                break
        return cls((points * scale + centre)[np.argsort(-weights.sum(0), kind="stable")].astype(np.float32))

    def weights(self, values: np.ndarray) -> np.ndarray:
        """Give cells × archetypes, each row non-negative and summing to 1. The cells may be new."""
        weights = np.full((len(values), len(self.points)), 1 / len(self.points), np.float32)
        for rows in chunks(len(values), 8192):
            weights[rows] = _mixtures(values[rows].astype(np.float32), self.points, weights[rows], 40)
        return weights


def _far_apart(sample: np.ndarray, count: int) -> np.ndarray:
    chosen = [int(np.square(sample).sum(1).argmax())]
    distance = np.full(len(sample), np.inf)
    while len(chosen) < count:
        distance = np.minimum(distance, np.square(sample - sample[chosen[-1]]).sum(1))
        chosen.append(int(distance.argmax()))
    return sample[chosen]


def _nearest_in_hull(corners: np.ndarray, point: np.ndarray) -> np.ndarray:
    # With the point as origin, the sum-to-one row only rescales the solution, so normalising makes it exact.
    system = np.vstack([(corners - point).T, np.ones(len(corners))])
    shares = nnls(system, np.append(np.zeros(len(point)), 1), maxiter=10 * len(corners))[0]
    return shares @ corners / shares.sum()


def _mixtures(values: np.ndarray, points: np.ndarray, start: np.ndarray, n_steps: int) -> np.ndarray:
    """Improve simplex weights by accelerated projected gradient descent."""
    centred = points - points.mean(0)
    curvature = centred @ centred.T
    step = 1 / max(float(np.linalg.eigvalsh(curvature)[-1]), 1e-12)
    pull, keep = (
        step * (values - points.mean(0)) @ centred.T,
        np.eye(len(points), dtype=points.dtype) - step * curvature,
    )
    weights = ahead = start
    for count in range(n_steps):
        previous, weights = weights, _onto_simplex(ahead @ keep + pull)
        ahead = weights + count / (count + 3) * (weights - previous)
    return weights


def _onto_simplex(values: np.ndarray) -> np.ndarray:
    descending = np.sort(values, axis=1).T[::-1]
    shift = ((descending.cumsum(0) - 1) / np.arange(1, len(descending) + 1, dtype=values.dtype)[:, None]).max(0)
    return np.maximum(values - shift[:, None], 0)
