"""What a differential test holds equal between its groups."""

import numpy as np

from simvi_mo._utils.arrays import cross, indicator, subsample
from simvi_mo._utils.progress import logger
from simvi_mo.data.access import Data, categories, match_cells, obs_column, obsm_values, pick_modality
from simvi_mo.data.annotation import read_annotation
from simvi_mo.data.slots import Slots
from simvi_mo.differential.label_kind import explained_shares, follow_surroundings
from simvi_mo.errors import InputError

MAX_LEVELS = 500
_CLUSTERED_SLOTS = ("X_lsi", "X_pca", "X_spectral", "X_intrinsic")


def covariate_columns(data: Data, key: str) -> np.ndarray:
    column = obs_column(data, key)
    if column.dtype.kind in "iuf":
        values = column.to_numpy(np.float64, na_value=np.nan)
        return (values - column[np.isfinite(values)].mean())[:, None]
    codes = categories(data, key).codes
    if codes.max() >= MAX_LEVELS:
        raise InputError(
            f"obs[{key!r}] has over {MAX_LEVELS} levels. If it holds numbers, convert it with astype(float)."
        )
    return np.where(codes[:, None] >= 0, indicator(codes).toarray(), np.nan)


def identity_terms(
    data: Data, groupby: str, eligible: np.ndarray, samples: np.ndarray, fit_key: str | None, *, forced: bool
) -> dict[str, np.ndarray]:
    """Give what each cell is, unless that is what the labels describe.

    A spatial effect reads a cell's own counts only through its intrinsic state. Given that state, labels made from
    effects depend on the neighbours alone, so testing the cell's counts does not use them twice.
    """
    record = data.uns[groupby] if isinstance(data.uns.get(groupby), dict) else {}
    made_by_states = record.get("tool") == "states"
    fits = [*([record["params"].get("fit_key")] if made_by_states else []), *_fit_keys(data)]
    if not (forced or fit_key or fits):
        return {}

    try:
        fitted = read_annotation(data, fit_key or next(iter(fits), None))
    except InputError as error:
        raise InputError(f"{error} To compare cells whatever their identity, pass adjust_identity=False.") from error
    groups = fitted.cells["group"].to_numpy()
    identity = np.column_stack([fitted.intrinsic, indicator(fitted.cells["batch"].cat.codes.to_numpy()).toarray()])
    if not forced:
        placed = eligible & np.isfinite(identity).all(1) & np.isfinite(fitted.treatment).all(1)
        placed = subsample(np.flatnonzero(placed), 50_000, seed=0)
        labels = categories(data, groupby).codes[placed]
        if groupby == fitted.params.get("labels_key") or len(np.unique(labels)) < 2:
            return {}
        # Neighbours also give away a cell's section, but a label of whole sections is a condition and not a niche.
        sections = cross(fitted.cells["library"].cat.codes.to_numpy(), samples)[placed]
        known = np.column_stack([identity[placed], indicator(sections).toarray()])
        shares = explained_shares(labels, known, groups[placed], fitted.treatment[placed])
        if not follow_surroundings(*shares, len(placed), presumed=made_by_states):
            return {}
    logger.info(f"obs[{groupby!r}] is compared between cells of the same intrinsic state.")
    return {"identity": np.column_stack([identity, indicator(groups).toarray()])}


def _fit_keys(data: Data) -> list[str | None]:
    """Give the `key_added` of each fit in the data, the default one first."""
    keys = sorted(key.removeprefix(Slots().treatment)[1:] for key in data.obsm if key.startswith(Slots().treatment))
    return [key or None for key in keys if Slots(key).record in data.uns]


def stored_embeddings(data: Data, modality: str | None, cells: np.ndarray) -> np.ndarray:
    """Give, side by side, the embeddings of `cells` that users commonly cluster."""
    adata = pick_modality(data, modality)
    found = [np.empty((len(cells), 0))]
    for holder in {id(each): each for each in (data, adata)}.values():
        rows = match_cells(data.obs_names, holder.obs_names, "the modality")[cells]
        found += [obsm_values(holder, key)[rows] for key in holder.obsm if key.startswith(_CLUSTERED_SLOTS)]
    return np.nan_to_num(np.hstack(found), posinf=0, neginf=0)
