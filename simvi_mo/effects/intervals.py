"""Effects of archetypal surroundings on a set of cells, with intervals, from unshrunk slopes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from simvi_mo.effects.positivity import PURE_WEIGHT

#: An archetype's surroundings are those of this share of cells with the most weight on it.
TYPICAL_SHARE = 0.05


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
        sizes = np.bincount(self.classes[rows], minlength=len(self.usual))
        effect, variance = np.zeros((2, len(columns), len(self.typical)))
        counted = np.zeros((len(columns), 1))
        for code in np.flatnonzero(sizes):
            steps, known = sizes[code] * (self.typical - self.usual[code]), np.isfinite(self.variance[code, columns])
            effect[known] += self.slopes[code][:, columns[known]].T @ steps.T
            variance[known] += np.outer(
                self.variance[code, columns[known]], (steps @ self.covariance[code] * steps).sum(1)
            )
            counted[known] += sizes[code]
        # A class too small for slopes is left out, as long as most of the cells remain.
        counted[2 * counted <= len(rows)] = np.nan
        return effect / counted, np.sqrt(variance.clip(0)) / counted


def within_archetypes(weights: np.ndarray) -> np.ndarray:
    """Mark, from cells × archetypes of weights, the cells that are pure for each or among its typical ones."""
    return weights >= np.minimum(np.nanquantile(weights, 1 - TYPICAL_SHARE, axis=0), PURE_WEIGHT)
