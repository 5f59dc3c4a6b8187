"""Find surroundings that one kind of cell has to itself, where an effect cannot be told from identity."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from simvi_mo._utils.arrays import indicator, level_means

#: As in the paper's index: a cell is pure for an archetype above the first, and the second violates positivity.
PURE_WEIGHT, VIOLATING_INDEX = 0.5, 0.95
#: A cluster counts if this many of its cells, and this share, are pure: a share of a few cells says nothing.
_MIN_PURE_CELLS, _MIN_PURE_SHARE = 10, 0.25
#: From this confinement, like cells' surroundings are about half as far from a cell's own as those of any cell are.
CONFINED = 0.7


@dataclass
class Positivity:
    """Shares from 0 to 1, by archetype and by cell, and the cells that are flagged."""

    index: np.ndarray
    continuous: np.ndarray
    flagged: np.ndarray

    @classmethod
    def by_confinement(cls, surroundings: np.ndarray, weights: np.ndarray, cluster: np.ndarray) -> Positivity:
        """Ask of each cell how much nearer to its surroundings those of its cluster are than those of all cells.

        Cells cross the threshold one by one, so the share that is flagged hardly depends on the clusters' borders.
        """
        placed = np.isfinite(weights[:, 0])
        centred, cluster = surroundings[placed] - surroundings[placed].mean(0), cluster[placed]
        to_centre = np.square(centred - level_means(centred, cluster)[cluster]).sum(1, keepdims=True)
        to_like = (to_centre + level_means(to_centre, cluster)[cluster])[:, 0]
        to_any = np.square(centred).sum(1) + centred.var(0).sum()
        confinement = np.full(len(placed), np.nan, np.float32)
        confinement[placed] = ((to_any - to_like) / (to_any + 1e-12)).clip(0)
        flagged, pure = confinement > CONFINED, weights > PURE_WEIGHT
        return cls(pure[flagged].sum(0) / np.maximum(pure.sum(0), _MIN_PURE_CELLS), confinement, flagged)

    @classmethod
    def by_archetypes(cls, weights: np.ndarray, cluster: np.ndarray) -> Positivity:
        """The paper's: an archetype violates positivity if nearly all of one cluster's pure cells are pure for it."""
        pure = weights > PURE_WEIGHT
        counts = indicator(cluster).T @ pure.astype(np.float32)
        totals = counts.sum(1)
        telling = totals >= np.maximum(_MIN_PURE_CELLS, _MIN_PURE_SHARE * np.bincount(cluster))
        index = (counts[telling] / totals[telling, None]).max(0, initial=0)
        violating = index >= VIOLATING_INDEX
        return cls(index, weights[:, violating].sum(1).clip(0, 1), pure[:, violating].sum(1) > 0)

    @property
    def violating(self) -> np.ndarray:
        return self.index >= VIOLATING_INDEX
