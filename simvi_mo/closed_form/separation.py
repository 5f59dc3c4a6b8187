"""Settle which differences between cells are identity, and which are responses to the surroundings."""

from dataclasses import dataclass

import numpy as np

from simvi_mo._utils.arrays import subsample
from simvi_mo.closed_form.components import ComponentScores
from simvi_mo.closed_form.identity import Identity
from simvi_mo.closed_form.merging import groups_to_merge
from simvi_mo.closed_form.surroundings import STRONG_RESPONSE, Surroundings
from simvi_mo.data.layout import Layout

#: Enough for the groups' means and slopes, and a bound on the copies that merging makes.
_MERGING_CELLS = 100_000


@dataclass(frozen=True, eq=False)
class Separation:
    """The two linear models, and what they give for each cell."""

    identity: Identity
    surroundings: Surroundings
    group: np.ndarray
    treatment: np.ndarray


def separate(corrected: ComponentScores, identity: Identity, layout: Layout, seed: int) -> Separation:
    """Learn the directions of the surroundings, and merge the groups that a response split, until none is left."""
    rows = subsample(np.flatnonzero(corrected.observed.any(1)), _MERGING_CELLS, seed)
    while True:
        group, centroids = identity.groups(corrected), identity.centroids
        surroundings = Surroundings.fit(corrected, group, layout.strata(group), centroids, layout.neighbours, seed)
        treatment = surroundings.treatment(corrected, group, layout.neighbours)
        strong = treatment[np.ix_(rows, np.flatnonzero(surroundings.strength > STRONG_RESPONSE))]
        parent = groups_to_merge(corrected.scores[rows], strong, group[rows], identity.overlap_sets())
        if parent.max() + 1 == len(centroids):
            return Separation(identity, surroundings, group, treatment)
        identity = identity.merged(parent)
