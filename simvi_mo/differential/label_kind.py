"""Tell labels that follow cells' surroundings, such as states and niches, from labels that follow their identity."""

import numpy as np

from simvi_mo._utils.arrays import indicator
from simvi_mo.differential.contrast import orthonormal

#: Labels follow the surroundings if those explain this much, relative to what identity explains. Clusters of effects
#: reach 0.5 or more, and the cell types of layered or patchy tissues about 0.2.
MIN_RATIO = 0.35
MIN_SHARE = 0.04


def explained_shares(
    labels: np.ndarray, identity: np.ndarray, groups: np.ndarray, surroundings: np.ndarray, tile: np.ndarray
) -> tuple[float, float]:
    """Give the share of the labels' variance that `identity` explains, and the share that `surroundings` then explain.

    The labels of the other cells in a `tile` count as surroundings too, as effects also follow smooth fields. Each gets
    a slope in each of `groups`. What as many random columns would explain is taken off.
    """
    targets = indicator(labels).toarray().astype(np.float64)
    total = targets.var(0).sum() * len(labels)
    basis = orthonormal(np.column_stack([indicator(groups).toarray(), identity]))
    targets -= basis @ (basis.T @ targets)
    others = ((indicator(tile).T @ targets)[tile] - targets) / np.maximum(np.bincount(tile)[tile, None] - 1, 1)
    surroundings = np.hstack([surroundings, others])
    surroundings = surroundings - basis @ (basis.T @ surroundings)
    explained = 0.0
    for group in np.unique(groups):
        own, slopes = targets[groups == group], orthonormal(surroundings[groups == group])
        if (freedom := len(own) - slopes.shape[1]) > 0:
            fitted = ((slopes.T @ own) ** 2).sum()
            explained += fitted - ((own**2).sum() - fitted) * slopes.shape[1] / freedom
    return float(1 - (targets**2).sum() / total), float(explained / total)


def follow_surroundings(by_identity: float, by_surroundings: float, n_cells: int, *, presumed: bool) -> bool:
    """Judge the `explained_shares`. Labels that are `presumed` to be states are so unless they clearly are identity."""
    if presumed:
        return by_identity < 0.8
    chance = 15 / n_cells  # about two standard errors
    return by_surroundings > max(MIN_RATIO * by_identity, MIN_SHARE + chance)
