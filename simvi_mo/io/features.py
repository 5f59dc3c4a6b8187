"""Sort the columns of one matrix into modalities and controls."""

import warnings

import pandas as pd
from anndata import AnnData
from mudata import MuData

from simvi_mo.data.access import Data
from simvi_mo.errors import InputError
from simvi_mo.regulatory.peaks import named_as_peaks

_MODALITY_OF_TYPE = {
    "Gene Expression": "rna",
    "Peaks": "atac",
    "Antibody Capture": "protein",
    "Protein Expression": "protein",
}
_CONTROL_NAMES = {
    "rna": r"(?i)(NegPrb|Negative\d|SystemControl|FalseCode|NegControl|Blank[-_]|(Unassigned|Deprecated)Codeword).*",
    "protein": r"(?i)((Ms|Rb)[ _-]IgG.*|.*isotype.*|.*IgG.*(control|ctrl).*)",
}


def modality_of_features(adata: AnnData) -> pd.Series:
    """Give each column's modality, or NaN for controls and for feature types that have no modality."""
    names = pd.Series(adata.var_names, dtype=object)
    if "feature_types" in adata.var:
        modality = pd.Series(adata.var["feature_types"].to_numpy(object)).map(_MODALITY_OF_TYPE)
    else:
        modality = pd.Series("atac" if named_as_peaks(adata.var_names) else "rna", names.index)
    for name, pattern in _CONTROL_NAMES.items():
        modality = modality.mask((modality == name) & names.str.fullmatch(pattern))
    return modality


def split_modalities(adata: AnnData, modality: pd.Series) -> Data:
    """Give an AnnData for RNA alone, and otherwise a MuData whose keys name the plugins."""
    parts = {}
    for name in ("rna", "atac", "protein"):
        columns = (modality == name).to_numpy(bool)
        if columns.any():
            parts[name] = adata if columns.all() else adata[:, columns].copy()
            parts[name].var_names_make_unique()
    if not parts:
        raise InputError("The matrix holds no genes, peaks or antibodies. Give the run's feature-barcode matrix.")
    if list(parts) == ["rna"]:
        return parts["rna"]
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # a gene and its protein share a name
        mdata = MuData(parts)
    mdata.obs = adata.obs.copy()
    if "spatial" in adata.obsm:
        mdata.obsm["spatial"] = adata.obsm["spatial"].copy()
    return mdata
