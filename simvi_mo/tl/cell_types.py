"""The cell types by which effects are tested: the user's labels or, for cells without one, joined identity groups."""

import numpy as np
import pandas as pd
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import pdist

from simvi_mo._utils.arrays import by_size, cross, demean, gram, level_means, whitener
from simvi_mo.data.slots import StoredFit
from simvi_mo.effects.problem import Identities

#: In standard deviations. The ends of a continuum cut in three lie 5 (normal) to 7 (uniform) apart, and a gradient
#: across tissue is nearer to uniform.
MAX_TYPE_WIDTH = 6.5


def identities_of(fitted: StoredFit, types: pd.Categorical) -> Identities:
    """Give cells without a type that of their joined identity groups."""
    codes, names, unknown = types.codes.astype(int), list(types.categories), types.codes < 0
    fixed = fitted.record.joined_groups
    joined = fixed[fitted.group] if fixed.size else _joined_groups(fitted)
    # A subtype is the next finer unit: joined groups within a label, and overlapping ones within joined groups.
    subtype = np.where(unknown, fitted.record.overlap_sets[fitted.group], joined)
    if unknown.any():
        present, own = np.unique(
            joined[unknown] if fixed.size else by_size(cross(joined[unknown])), return_inverse=True
        )
        codes[unknown] = len(names) + own
        names += [f"(unlabelled {at + 1})" if names else f"group {at + 1}" for at in present]
    kind = cross(codes, fitted.label.codes)
    kind_names = [names[code] for code in codes[np.unique(kind, return_index=True)[1]]]
    cell_type = pd.Categorical.from_codes(codes, pd.Index(names, dtype=object))
    return Identities(cell_type, kind, np.array(kind_names, object), fitted.group, subtype)


def numbered_groups(fitted: StoredFit) -> np.ndarray:
    """Give `FitRecord.joined_groups`, numbered as `identities_of` numbers the types of these cells."""
    joined, n_groups = cross(_joined_groups(fitted)), len(fitted.record.overlap_sets)
    ranks = np.argsort(np.argsort(-np.bincount(joined, fitted.label.codes < 0), kind="stable"))
    numbers = len(ranks) + np.arange(n_groups)  # a group without cells here is a type of its own
    numbers[fitted.group] = ranks[joined]
    return numbers


def _joined_groups(fitted: StoredFit) -> np.ndarray:
    """Join groups that overlap, and then those that all lie within one type's width of each other."""
    present, group = np.unique(fitted.group, return_inverse=True)
    if len(present) == 1:
        return group
    within = demean(fitted.intrinsic, group)
    distances = pdist(level_means(fitted.intrinsic, group) @ whitener(gram(within, within) / len(within)))
    distances[pdist(fitted.record.overlap_sets[present, None]) == 0] = 0
    return fcluster(linkage(distances, "complete"), MAX_TYPE_WIDTH, "distance")[group]
