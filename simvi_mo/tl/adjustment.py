"""What a differential test holds equal between its groups."""

from typing import Any

import numpy as np

from simvi_mo._utils.arrays import cross, indicator, subsample
from simvi_mo._utils.progress import logger
from simvi_mo.data.access import Data, categories, match_cells, obsm_values, pick_modality
from simvi_mo.data.covariates import Labels, Numbers, read_covariates
from simvi_mo.data.slots import fit_keys, has_treatment, read_fit
from simvi_mo.differential.label_kind import explained_shares, follow_surroundings
from simvi_mo.errors import InputError
from simvi_mo.tl.clusters import states_settings

#: Each label is a dense column of the design.
_MAX_LEVELS = 500
_CLUSTERED_SLOTS = ("X_lsi", "X_pca", "X_spectral", "X_intrinsic")


def differential_covariates(data: Data, names: Any) -> dict[str, Labels | Numbers]:
    return read_covariates(data, names, _MAX_LEVELS)


def fit_behind(data: Data, groupby: str) -> str | None:
    """Give the `key_added` of the fit from which `states` made these labels, if it did and the data still hold it."""
    fit_key = (states_settings(data, groupby) or {}).get("fit_key")
    return fit_key if fit_key in fit_keys(data) else None


def identity_terms(
    data: Data, groupby: str, eligible: np.ndarray, samples: np.ndarray, fit_key: str | None, *, forced: bool
) -> dict[str, np.ndarray]:
    """Give what each cell is, unless that is what the labels describe.

    Labels made from effects follow a cell's intrinsic state and its place. Given that state, they depend on the cell's
    own counts only through its small part in a fit to many cells.
    """
    states = states_settings(data, groupby)
    fits = [key for key in fit_keys(data) if has_treatment(data, key)] if states is None else [states.get("fit_key")]
    if not (forced or fit_key or fits):
        return {}

    try:
        fitted = read_fit(data, fit_key or next(iter(fits), None))
    except InputError as error:
        raise InputError(f"{error} To compare cells whatever their identity, pass adjust_identity=False.") from error
    groups = fitted.group
    identity = np.column_stack([fitted.intrinsic, indicator(fitted.batch.codes).toarray()])
    if not forced:
        placed = eligible & np.isfinite(identity).all(1) & np.isfinite(fitted.treatment).all(1)
        placed = subsample(np.flatnonzero(placed), 50_000, seed=0)
        labels = categories(data, groupby).codes[placed]
        if groupby == fitted.keys.labels_key or len(np.unique(labels)) < 2:
            return {}
        # Neighbours also give away a cell's section, but a label of whole sections is a condition and not a niche.
        sections = cross(fitted.library.codes, samples)[placed]
        known = np.column_stack([identity[placed], indicator(sections).toarray()])
        shares = explained_shares(labels, known, groups[placed], fitted.treatment[placed], fitted.tile[placed])
        if not follow_surroundings(*shares, len(placed), presumed=states is not None):
            return {}
    logger.info(f"obs[{groupby!r}] is compared between cells of the same intrinsic state.")
    return {"identity": np.column_stack([identity, indicator(groups).toarray()])}


def stored_embeddings(data: Data, modality: str | None, cells: np.ndarray) -> np.ndarray:
    """Give, side by side, the embeddings of `cells` that users commonly cluster."""
    adata = pick_modality(data, modality)
    found = [np.empty((len(cells), 0))]
    for holder in {id(each): each for each in (data, adata)}.values():
        rows = match_cells(data.obs_names, holder.obs_names, "the modality")[cells]
        found += [obsm_values(holder, key)[rows] for key in holder.obsm if key.startswith(_CLUSTERED_SLOTS)]
    return np.nan_to_num(np.hstack(found), posinf=0, neginf=0)
