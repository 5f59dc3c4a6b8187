"""A negative control for the user's own data."""

from __future__ import annotations

import warnings
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import pandas as pd
from anndata import AnnData
from mudata import MuData

from simvi_mo._utils.arrays import cross, shuffle_within
from simvi_mo._utils.lookup import as_list
from simvi_mo.data import access
from simvi_mo.data.slots import read_fit
from simvi_mo.data.spatialdata import takes_spatialdata
from simvi_mo.io.compat import without_pulling

if TYPE_CHECKING:
    from simvi_mo.effects import Effects

#: The refit has slots of its own, as the usual ones may be the user's.
_KEY = "shuffled_control"


@takes_spatialdata
def shuffled_control(
    data: access.Data,
    outcome: Any = None,
    *,
    within: str | None = None,
    fit_key: str | None = None,
    seed: int = 0,
    **options: Any,
) -> Effects:
    """Fit again with positions shuffled among cells of one kind and section, and estimate effects. Nothing is written.

    Every kind of cell stays where it was and no true effect is left, so about 5% of features or fewer should have
    ``pval < 0.05``, and none should be called.

    Parameters
    ----------
    data
        A fitted MuData or AnnData, whose settings are used again.
    outcome, fit_key, **options
        As in `spatial_effects`.
    within
        The obs column of the kinds, which is then also adjusted for. By default, the fit's labels and identity groups.
    seed
        Fixes the shuffle.

    Returns
    -------
    The `Effects` of the shuffled tissue.

    Examples
    --------
    >>> control = smo.tl.shuffled_control(mdata, "protein", by="cell_type")
    >>> false_positive_rate = (control.table["pval"] < 0.05).mean()
    """
    # Here, so that the other tools do not import torch.
    from simvi_mo.data.modalities import given_plugin
    from simvi_mo.fitting import fit
    from simvi_mo.plugin import lifecycle
    from simvi_mo.tl.effects import spatial_effects
    from simvi_mo.tl.exposures import exposure_table

    fitted = read_fit(data, fit_key)
    settings, keys = fitted.record.settings, fitted.keys
    kinds = [access.categories(data, within).codes] if within else [fitted.label.codes, fitted.group]
    source = shuffle_within(cross(fitted.library.codes, fitted.batch.codes, *kinds), seed)

    control = _sharing_matrices(data)
    if access.has_obsm(data, keys.spatial_key):
        control.obsm[keys.spatial_key] = access.coordinates(data, keys.spatial_key)[source]
    if keys.graph_key:
        control.obsp[keys.graph_key] = access.pairwise(data, keys.graph_key)[source][:, source]
    described = list(fitted.record.modalities.items())[: fitted.record.n_trained]
    modalities = {
        key: lifecycle.restore(description, key, given_plugin(data, options.get("modalities"), key))
        for key, description in described
        if key in access.populated(data)
    }
    config = replace(settings.config, one_tissue=True)
    fit(control, modalities, **asdict(keys), preset=settings.preset, config=config, key_added=_KEY, seed=settings.seed)

    if options.get("exposure") is not None:
        # An exposure belongs to the place, so it moves with it.
        options["exposure"] = exposure_table(data, options["exposure"], fit_key).iloc[source].set_axis(data.obs_names)
    # The refit's groups differ a little from these, so the kinds that kept their places are named.
    control.obs["shuffled within"] = pd.Categorical(cross(*kinds))
    given = options.pop("covariates", None)
    covariates = [*as_list([] if given is None else given), "shuffled within"]
    return spatial_effects(control, outcome, covariates=covariates, fit_key=_KEY, seed=seed, **options)


def _sharing_matrices(data: access.Data) -> access.Data:
    """Copy the annotations, but not the measurements."""
    with warnings.catch_warnings(action="ignore", category=UserWarning), without_pulling():  # about repeated names
        if isinstance(data, AnnData):
            layers = {name: layer for name, layer in data.layers.items() if name is not None}
            raw = None if data.raw is None else {"X": data.raw.X, "var": data.raw.var}
            return AnnData(data.X, data.obs.copy(), data.var.copy(), obsm=dict(data.obsm), layers=layers, raw=raw)
        copy = MuData({key: _sharing_matrices(adata) for key, adata in data.mod.items()})
        if not copy.obs_names.equals(data.obs_names):
            copy = copy[data.obs_names].copy()
    copy.obs = data.obs.copy()
    copy.obsm.update({key: values for key, values in data.obsm.items() if key not in data.mod})
    return copy
