"""Find surroundings that one kind of cell has to itself, where an effect cannot be told from identity."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from simvi_mo._utils.arrays import indicator

PURE_WEIGHT, VIOLATING_INDEX = 0.5, 0.95
#: A cluster counts if this many of its cells, and this share, are pure: a share of a few cells says nothing.
_MIN_PURE_CELLS, _MIN_PURE_SHARE = 10, 0.25


@dataclass
class Positivity:
    #: By archetype: the largest share, over clusters, of a cluster's pure cells that are pure for it.
    index: np.ndarray
    #: By cell: its summed weight on violating archetypes, and whether it is pure for one.
    continuous: np.ndarray
    flagged: np.ndarray

    @classmethod
    def measure(cls, weights: np.ndarray, cluster: np.ndarray) -> Positivity:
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
