"""What the names and annotations of features say about them: their modality, or that they are controls."""

import numpy as np
import pandas as pd

# The contig is greedy, so it keeps its own underscores, hyphens and digits.
PEAK_NAME = r"^\s*(?P<contig>.+)[:_-](?P<start>\d[\d,]*)[:_-](?P<end>\d[\d,]*)\s*$"
_COORDINATES = {
    "contig": ("chrom", "chr", "chromosome", "seqnames", "seqname", "contig"),
    "start": ("start", "chromstart"),
    "end": ("end", "chromend", "stop"),
}
#: Peaks and the usual bins are no wider. The median gene of a vertebrate is about five times as long.
_MAX_PEAK_WIDTH = 5001
_STRING = "string[pyarrow]"  # its patterns are ten times as fast

#: The feature type of stain intensities in Xenium, which the readers give to all such values.
INTENSITY = "Protein Expression"
#: The column of ``var`` that is False for a feature which some samples' panels lack, and which is NaN in those.
MEASURED_IN_ALL = "measured_in_all"
_TYPE_COLUMNS = ("feature_types", "feature_type")
_MODALITY_OF_TYPE = {
    "gene expression": "rna", "gex": "rna", "peaks": "atac", "atac": "atac",
    "antibody capture": "protein", "adt": "protein", INTENSITY.lower(): "protein",
}  # fmt: skip
_CONTROL_TYPES = r"(.*(control|codeword).*|(crispr guide|multiplexing|antigen) capture|custom)"
_CONTROL_NAMES = (
    r"(Neg(Prb|Probe|Control)|Negative\d|SystemControl|FalseCode|Blank[-_]?\d|(Unassigned|Deprecated)Codeword"
    r"|Intergenic[-_]Region|antisense[-_]"  # Xenium's genomic controls, and the negative probes of its first panels
    r"|Channel-[a-z]"  # CosMx's stains for segmentation
    r"|(Ms|Rb)[ _.-]IgG|(mouse|rat|rabbit|hamster)[ _.-]?IgG\d|.*isotype|.*IgG.*(control|ctrl)).*"
)


def feature_types(var: pd.DataFrame) -> pd.Series:
    """Give the type that a reader recorded for each feature, in lower case, or the empty string."""
    column = next((name for name in _TYPE_COLUMNS if name in var), None)
    return _text(var[column]).str.lower() if column else pd.Series("", range(len(var)), _STRING)


def are_intensities(var: pd.DataFrame) -> np.ndarray:
    """Mark the features that a reader recorded as the intensities of stains."""
    return (feature_types(var) == INTENSITY.lower()).to_numpy(bool)


def is_control(var: pd.DataFrame) -> np.ndarray:
    """Mark negative probes, blanks, isotypes, stains and tags. A modality that holds nothing else is meant so."""
    control = _text(var.index).str.fullmatch(_CONTROL_NAMES, case=False) | feature_types(var).str.fullmatch(
        _CONTROL_TYPES
    )
    if "isotype_control" in var:
        control |= _text(var["isotype_control"]).str.lower() == "true"
    return control.to_numpy(bool) & (not control.all())


def has_gaps(var: pd.DataFrame) -> np.ndarray:
    """Mark the features that only some samples measured."""
    return (
        (_text(var[MEASURED_IN_ALL]) == "False").to_numpy(bool) if MEASURED_IN_ALL in var else np.zeros(len(var), bool)
    )


def unique_names(names: pd.Index) -> pd.Index:
    """Number repeated names as anndata does: A, A-1, A-2."""
    from anndata.utils import make_index_unique

    return make_index_unique(pd.Index(names.astype(str).to_numpy(object)))


def known_modalities(var: pd.DataFrame) -> pd.Series:
    """Give ``"rna"``, ``"atac"`` or ``"protein"`` for each feature, or the empty string where nothing says which."""
    modality = pd.Series([_MODALITY_OF_TYPE.get(kind, "") for kind in feature_types(var).tolist()], dtype=object)
    if (unknown := modality == "").any():
        names = _text(var.index)
        # Among other names, only the form with a colon cannot be a gene's.
        peaks = named_as_peaks(var.index) or _numbered_peaks(var) or names.str.fullmatch(r".+:\d+-\d+").to_numpy(bool)
        modality[unknown & peaks] = "atac"
    return modality


def named_as_peaks(names: pd.Index) -> bool:
    """Tell whether all names spell out coordinates."""
    return len(names) > 0 and all(_text(part).str.match(PEAK_NAME).all() for part in (names[:10], names))


def placed_as_peaks(var: pd.DataFrame) -> bool:
    """Tell whether columns give coordinates that are as narrow as peaks, which those of short genes are too."""
    if columns := coordinate_columns(var):
        start, end = (_text(var[columns[role]]) for role in ("start", "end"))
    elif spelt := [name for name in var if var[name].dtype.kind == "O" and named_as_peaks(pd.Index(var[name]))]:
        _, start, end = (part for _, part in _text(var[spelt[0]]).str.extract(PEAK_NAME).items())
    else:
        return False
    widths = (pd.to_numeric(end, errors="coerce") - pd.to_numeric(start, errors="coerce")).dropna()
    return len(widths) > 0 and bool(0 < widths.median() <= _MAX_PEAK_WIDTH)


def coordinate_columns(var: pd.DataFrame) -> dict[str, str] | None:
    """Name the columns that hold contig, start and end, if all three are there."""
    present = {str(column).lower(): column for column in var.columns}
    found = {role: next((present[n] for n in names if n in present), None) for role, names in _COORDINATES.items()}
    return None if None in found.values() else {role: str(column) for role, column in found.items()}


def with_names(var: pd.DataFrame) -> pd.DataFrame:
    """Give numbered features the names that a conversion from Seurat left in a column."""
    column = next((name for name in ("_index", "features") if name in var), None)
    if column is None or not all(map(str.isdecimal, map(str, var.index))):
        return var
    return var.drop(columns=column).set_axis(pd.Index(_text(var[column]).tolist()))


def _numbered_peaks(var: pd.DataFrame) -> bool:
    numbered = _text(var.index).str.fullmatch(r"(.*peaks?|region|bin|tile|f|v)?[ _.-]?\d+[a-z]?", case=False).all()
    return bool(numbered) and placed_as_peaks(var)


def _text(values: pd.Series | pd.Index) -> pd.Series:
    return pd.Series(list(map(str, values.tolist())), dtype=_STRING)
