"""Predict what cells would do among other neighbours, from their drivers' effects."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from simvi_mo.data.graph import SHELLS
from simvi_mo.effects.bases import type_shares
from simvi_mo.effects.drivers import Drivers, shrunk
from simvi_mo.effects.exposures import MIN_MEETING, SHARE_FORMS, share_dose

#: Surroundings are alike if each replaced or replacing type's share is this close: one of 18 neighbours, and not two.
ALIKE_SHARE = 0.1


def predicted_changes(
    drivers: Drivers, code: int, neighbour_types: np.ndarray, becomes: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """Give all cells of one type × features, if each neighbour of type t had the type ``becomes[t]``."""
    n_types, replaced = len(becomes), np.append(becomes, -1)[neighbour_types]
    sources = np.flatnonzero(becomes != np.arange(n_types))
    involved = np.union1d(sources, becomes[sources])
    before, after = (
        {reach: type_shares(types[:, :reach], n_types)[:, involved] for reach in SHELLS}
        for types in (neighbour_types, replaced)
    )
    own = np.flatnonzero(drivers.cell_type == code)
    changes = np.zeros((len(neighbour_types), len(columns)), np.float32)
    for pair in own[np.isin(drivers.driver[own], involved)]:
        at = np.searchsorted(involved, drivers.driver[pair])
        sizes = shrunk(drivers.effect[pair, columns], drivers.log_pval[pair, columns])
        for form, (reach, power) in enumerate(SHARE_FORMS):
            new, old = (
                share_dose(shares[reach][:, at], drivers.low[pair, form], drivers.high[pair, form], power)
                for shares in (after, before)
            )
            used = np.flatnonzero((drivers.form[pair, columns] == form) & (sizes != 0))
            changes[:, used] += np.outer(new - old, sizes[used])
    estimated = np.isin(involved, drivers.driver[own[drivers.multiplicity[own].any(1)]])
    changes[~_supported(before[SHELLS[1]], after[SHELLS[1]], estimated)] = np.nan
    changes[:, np.isnan(drivers.log_pval[np.ix_(own, columns)]).all(0)] = np.nan
    return changes


def _supported(before: np.ndarray, after: np.ndarray, estimated: np.ndarray) -> np.ndarray:
    """Mark the cells whose new shares are their old ones, or are like those of several cells of the type."""
    changed = np.abs(after - before) > 1e-6
    if not changed.any():
        return np.ones(len(before), bool)
    # Shares repeat many times, which would slow the tree.
    seen = pd.DataFrame(before).groupby(list(range(before.shape[1]))).head(MIN_MEETING).to_numpy()
    alike = KDTree(seen).query(after, [MIN_MEETING], p=np.inf)[0][:, 0] <= ALIKE_SHARE
    return ~changed.any(1) | (alike & ~changed[:, ~estimated].any(1))
