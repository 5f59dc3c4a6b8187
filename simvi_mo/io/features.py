"""Sort the columns of one matrix into modalities and controls."""

import warnings

import numpy as np
from anndata import AnnData
from mudata import MuData

from simvi_mo._utils.matrices import as_csr
from simvi_mo.data.access import Data
from simvi_mo.data.features import is_control, known_modalities
from simvi_mo.errors import InputError
from simvi_mo.io.compat import without_pulling

CONTROLS = "control_features"


def split_modalities(adata: AnnData) -> Data:
    """Separate the genes, peaks and antibodies of one matrix, by ``var["feature_types"]`` or the peaks' names.

    Parameters
    ----------
    adata
        An AnnData in memory, such as scanpy reads from a 10x matrix with ``gex_only=False``.

    Returns
    -------
    `adata` itself if it holds no peaks or antibodies. Otherwise a MuData with the keys ``rna``, ``atac`` and
    ``protein``.

    Examples
    --------
    >>> import anndata
    >>> joined = anndata.concat([mdata["rna"], mdata["atac"]], axis="var")
    >>> list(smo.io.split_modalities(joined).mod)
    ['rna', 'atac']
    """
    modality = known_modalities(adata.var).replace("", "rna").to_numpy(copy=True)
    # Controls without a modality of their own do not make one.
    present = [name for name in ("rna", "atac", "protein") if name in modality[~is_control(adata.var)]]
    if present in (["rna"], []):
        return adata
    if adata.isbacked or hasattr(adata.X, "group") or hasattr(adata.X, "attrs"):
        if len(present) > 1:
            raise InputError(
                "Several feature types share one matrix, which cannot be split on disk. "
                "Read it without backed (--backed); the result can then be saved as .h5mu."
            )
        modality[:] = present[0]
    # A gene and its protein share a name, of which mudata warns.
    with warnings.catch_warnings(action="ignore", category=UserWarning), without_pulling():
        parts = {name: adata if (modality == name).all() else adata[:, modality == name].copy() for name in present}
        for part in parts.values():
            part.var_names_make_unique()
        mdata = MuData(parts)
    mdata.obs = adata.obs.copy()
    if "spatial" in adata.obsm:
        mdata.obsm["spatial"] = adata.obsm["spatial"].copy()
    return mdata


def without_controls(adata: AnnData, *, keep_values: bool) -> tuple[AnnData, int]:
    """Give the other features, and the number of controls. Their values can be kept in ``obsm``."""
    control = is_control(adata.var)
    if not control.any():
        return adata, 0
    rest = adata[:, ~control].copy()
    if keep_values:
        rest.uns[CONTROLS] = np.array(adata.var_names[control], object)
        for layer, matrix in {**adata.layers, None: adata.X}.items():
            if matrix is not None:
                rest.obsm[CONTROLS if layer is None else f"{CONTROLS}_{layer}"] = as_csr(
                    matrix[:, control], matrix.dtype
                )
    return rest, int(control.sum())
