"""Effects of archetypal surroundings on a set of cells, with intervals, from unshrunk slopes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass
class ArchetypeEffects:
    #: Least-squares slopes, classes × directions × features.
    slopes: np.ndarray
    #: A class's slopes for a feature have covariance ``variance[class, feature] * covariance[class]``.
    variance: np.ndarray
    covariance: np.ndarray
    classes: np.ndarray
    #: The mean treatment of each class, and of each archetype's typical cells.
    usual: np.ndarray
    typical: np.ndarray

    def estimate(self, rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give the mean effect on `rows` of each archetype, and its standard error: features × archetypes."""
        shares = np.bincount(self.classes[rows], minlength=len(self.usual)) / max(len(rows), 1)
        effect, variance = np.zeros((2, len(columns), len(self.typical)))
        for code in np.flatnonzero(shares):
            steps = shares[code] * (self.typical - self.usual[code])
            effect += self.slopes[code][:, columns].T @ steps.T
            variance += np.outer(self.variance[code, columns], (steps @ self.covariance[code] * steps).sum(1))
        return effect, np.sqrt(variance)
