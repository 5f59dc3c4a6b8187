"""Gather from a fitted MuData what the effect engine needs."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import pdist

from simvi_mo._utils.arrays import by_size, cross, demean, gram, level_means, whitener
from simvi_mo._utils.progress import logger
from simvi_mo.data import access
from simvi_mo.data.covariates import Labels, Numbers, read_covariates
from simvi_mo.data.graph import Neighbours, from_graph
from simvi_mo.data.slots import StoredFit, read_graph
from simvi_mo.effects.predictors import Predictors, assign_folds, merge_into_classes, standardise
from simvi_mo.effects.problem import Identities, Problem
from simvi_mo.effects.tissue import Tissue
from simvi_mo.errors import InputError
from simvi_mo.tl.outcomes import Chosen

#: With fewer cells to a label on average, too little is left to compare within labels.
_MIN_CELLS_PER_LABEL = 5
#: In standard deviations. The ends of a continuum cut in three lie 5 (normal) to 7 (uniform) apart.
MAX_TYPE_WIDTH = 6


def effect_covariates(data: access.Data, names: Any) -> dict[str, Labels | Numbers]:
    return read_covariates(data, names, max_levels=data.n_obs / _MIN_CELLS_PER_LABEL)


def effect_problem(
    data: access.Data,
    fitted: StoredFit,
    chosen: Chosen,
    covariates: Collection[Labels | Numbers],
    by: str | None,
    fit_key: str | None,
    seed: int,
) -> Problem:
    types, tissue = fitted.label if by is None else _named_types(data, by), _tissue(data, fitted, fit_key)
    labels = [fitted.label.codes, *(each.codes for each in covariates if isinstance(each, Labels)), types.codes]
    numbers = [each.values for each in covariates if isinstance(each, Numbers)]
    if chosen.outcome.additive is not None:
        numbers.append(_removed_neighbours(fitted, tissue))
    known = cross(fitted.library.codes, fitted.batch.codes, *labels)
    strata, depths = cross(known, fitted.group), np.hstack(list(fitted.covariates.values()))
    technical = depths if chosen.covariates is None else chosen.covariates
    predictors = Predictors(
        intrinsic=fitted.intrinsic,
        treatment=fitted.held_out_treatment,
        covariates=standardise(np.hstack([depths, *numbers])),
        technical=standardise(np.where(chosen.outcome.measured[:, None], technical, np.nan), mark_gaps=False),
        strata=strata,
        classes=merge_into_classes(fitted.group, *labels),
        tile=fitted.tile,
        fold=assign_folds(strata, seed),
    )
    return Problem(
        cells=data.obs_names.copy(),
        outcome=chosen.outcome,
        predictors=predictors,
        identities=_identities(fitted, types),
        tissue=tissue,
        known_strata=known,
        labels=cross(*labels),
        placed=fitted.has_neighbours,
        spatial=fitted.treatment,
        cluster=fitted.group,
        inflation=fitted.record.inflation,
    )


def _named_types(data: access.Data, by: str) -> pd.Categorical:
    if not isinstance(by, str):
        raise InputError("by is the name of one obs column of cell types. Store the labels there first.")
    types = access.categories(data, by)
    if len(types.categories) > max(data.n_obs / _MIN_CELLS_PER_LABEL, 10):
        raise InputError(f"obs[{by!r}] has {len(types.categories):,} values. Give by= a column of cell types.")
    return types


def _identities(fitted: StoredFit, types: pd.Categorical) -> Identities:
    """Give cells without a type that of their joined identity groups."""
    subtype, unknown = fitted.record.families[fitted.group], types.codes < 0
    codes, names = types.codes.astype(int), list(types.categories)
    if unknown.any():
        joined = by_size(cross(_joined_groups(fitted)[unknown]))
        codes[unknown] = len(names) + joined
        names += [f"(unlabelled {at + 1})" if names else f"group {at + 1}" for at in range(joined.max() + 1)]
    kind, label = cross(codes, fitted.label.codes), fitted.label
    first = np.unique(kind, return_index=True)[1]
    kind_names = [names[codes[row]] if label.codes[row] < 0 or not unknown[row] else label[row] for row in first]
    cell_type = pd.Categorical.from_codes(codes, pd.Index(names, dtype=object))
    return Identities(cell_type, kind, np.array(kind_names, object), fitted.group, subtype)


def _joined_groups(fitted: StoredFit) -> np.ndarray:
    """Join groups that overlap, and then those that all lie within one type's width of each other."""
    present, group = np.unique(fitted.group, return_inverse=True)
    if len(present) == 1:
        return group
    within = demean(fitted.intrinsic, group)
    distances = pdist(level_means(fitted.intrinsic, group) @ whitener(gram(within, within) / len(within)))
    distances[pdist(fitted.record.families[present, None]) == 0] = 0
    return fcluster(linkage(distances, "complete"), MAX_TYPE_WIDTH, "distance")[group]


def _tissue(data: access.Data, fitted: StoredFit, fit_key: str | None) -> Tissue:
    keys, library = fitted.keys, fitted.library.codes
    xy = access.coordinates(data, keys.spatial_key) if access.has_obsm(data, keys.spatial_key) else None
    return Tissue.of(
        xy, library, from_graph(read_graph(data, fit_key), library) if keys.graph_key or xy is None else None
    )


def _removed_neighbours(fitted: StoredFit, tissue: Tissue) -> np.ndarray:
    """Give what is known of touching cells that a subset left out: their identity, which stands in for their spill."""
    now = Neighbours(sparse.csr_matrix((0, 0)), tissue.nearest).touching_mean(fitted.intrinsic)
    lost = (fitted.neighbour_intrinsic - now) * fitted.has_neighbours[:, None]
    share = (np.abs(lost).max(1) > 1e-3).mean()
    if share > 0.5:
        logger.warning(
            "Most cells have lost neighbours since the fit, so responses to those cannot be told from their spill-over "
            "and are left out. Estimate effects on the whole data, and select rows of by_type."
        )
    # Ties in distance change a few cells' neighbours even in the whole data.
    return lost if share > 0.1 else lost[:, :0]
