"""Archetypal analysis: extreme surroundings, of which every cell's are a mixture."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls

from simvi_mo._utils.arrays import by_chunks, subsample
from simvi_mo.errors import InputError

_FITTED_CELLS = 2000
_MIN_AUTO, _MAX_AUTO, _SPANNED_VARIANCE = 3, 12, 0.9
_MAX_ROUNDS, _TOLERANCE = 60, 2e-4
#: Corners that join the search for a nearest point at a time: about twice as many as can span a face.
_CANDIDATES = 32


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
        hull, error, faces = (1 + delta) * sample, np.inf, [np.zeros(1, int)] * n_archetypes
        for _ in range(_MAX_ROUNDS):
            weights = _mixtures(sample, points, weights, 8)
            overlap, products = weights.T @ weights, weights.T @ sample
            for index in np.flatnonzero(overlap.diagonal() > 1e-9):
                wanted = points[index] + (products[index] - overlap[index] @ points) / overlap[index, index]
                points[index], faces[index] = _nearest_in_hull(hull, wanted, faces[index])
            previous, error = error, np.square(sample - weights @ points).sum() / len(sample)
            if previous - error < _TOLERANCE:
                break
        return cls((points * scale + centre)[np.argsort(-weights.sum(0), kind="stable")].astype(np.float32))

    def weights(self, values: np.ndarray) -> np.ndarray:
        """Give cells × archetypes, each row non-negative and summing to 1. The cells may be new."""

        def of_rows(rows: slice) -> np.ndarray:
            equal = np.full((len(values[rows]), len(self.points)), 1 / len(self.points), np.float32)
            return _mixtures(values[rows].astype(np.float32), self.points, equal, 40)

        return by_chunks(of_rows, len(values))


def _far_apart(sample: np.ndarray, count: int) -> np.ndarray:
    chosen = [int(np.square(sample).sum(1).argmax())]
    distance = np.full(len(sample), np.inf)
    while len(chosen) < count:
        distance = np.minimum(distance, np.square(sample - sample[chosen[-1]]).sum(1))
        chosen.append(int(distance.argmax()))
    return sample[chosen]


def _nearest_in_hull(corners: np.ndarray, point: np.ndarray, face: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Also give the corners that span it. The search starts from those of `face`, and adds any that would help."""
    for _ in range(_MAX_ROUNDS):
        # With the point as origin, the sum-to-one row only rescales the solution, so normalising makes it exact.
        system = np.vstack([(corners[face] - point).T, np.ones(len(face))])
        shares = nnls(system, np.append(np.zeros(len(point)), 1), maxiter=10 * len(corners))[0]
        nearest, spanning = shares @ corners[face] / shares.sum(), face[shares > 0]
        gain = corners @ (point - nearest) - nearest @ (point - nearest)
        if not len(helpful := np.flatnonzero(gain > 1e-9)):
            break
        face = np.append(spanning, helpful[np.argsort(-gain[helpful])[:_CANDIDATES]])
    return nearest, spanning


def _mixtures(values: np.ndarray, points: np.ndarray, start: np.ndarray, n_steps: int) -> np.ndarray:
    """Improve simplex weights by accelerated projected gradient descent."""
    centred = points - points.mean(0)
    curvature = centred @ centred.T
    step = 1 / max(float(np.linalg.eigvalsh(curvature)[-1]), 1e-12)
    offset = step * centred @ (values - points.mean(0)).T
    keep = np.eye(len(points), dtype=points.dtype) - step * curvature
    weights = ahead = np.ascontiguousarray(start.T)
    for count in range(n_steps):
        previous, weights = weights, _onto_simplex(keep @ ahead + offset)
        ahead = weights + count / (count + 3) * (weights - previous)
    return weights.T


def _onto_simplex(values: np.ndarray) -> np.ndarray:
    """Project each column. An odd-even sort of whole rows is many times faster than sorting short columns."""
    descending = values.copy()
    for sweep in range(len(values)):
        upper, lower = descending[sweep % 2 : -1 : 2], descending[sweep % 2 + 1 :: 2]
        larger = np.maximum(upper, lower)
        np.minimum(upper, lower, out=lower)
        upper[:] = larger
    sums = np.tri(len(values), dtype=values.dtype) @ descending
    shift = ((sums - 1) / np.arange(1, len(values) + 1, dtype=values.dtype)[:, None]).max(0)
    return np.maximum(values - shift, 0)
