"""One reader for every supported format."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from anndata import AnnData

from simvi_mo._utils.files import PathLike
from simvi_mo._utils.progress import logger
from simvi_mo.data.access import Data
from simvi_mo.data.slots import has_embeddings
from simvi_mo.errors import InputError, not_found
from simvi_mo.io.annotations import SetAside, add_coordinates, add_labels, read_cell_table
from simvi_mo.io.compat import without_pulling
from simvi_mo.io.failures import reading
from simvi_mo.io.features import modality_of_features, split_modalities
from simvi_mo.io.instruments import read_10x_h5, read_folder
from simvi_mo.io.saved import is_zarr, read_saved

RECORD = "simvi_mo_input"


def read(
    path: PathLike,
    coordinates: PathLike | None = None,
    labels: PathLike | None = None,
    *,
    backed: bool = False,
    coordinate_columns: Sequence[str] | None = None,
    decimal: str | None = None,
) -> Data:
    """Read spatial omics data, ready for `fit`.

    Parameters
    ----------
    path
        An .h5ad, .h5mu or 10x .h5 file, a zarr store, or a 10x, Visium, Xenium, CosMx or MERSCOPE folder.
    coordinates
        A CSV or TSV table of barcodes and positions. It replaces any positions that `path` has.
    labels
        A CSV or TSV table of barcodes and labels.
    backed
        Whether to leave the matrices of an .h5ad, .h5mu or zarr input on disk. Other formats are always loaded.
    coordinate_columns
        The x, y and optional z columns of `coordinates`, if their names are not recognised.
    decimal
        ``"."`` or ``","``, for tables whose numbers could be read either way.

    Returns
    -------
    An AnnData for RNA alone. Otherwise a MuData with the keys ``rna``, ``atac`` and ``protein``, or as it was saved.

    ``obsm["spatial"]``
        Positions in the frame of the whole slide, NaN for cells that have none.
    ``obs``
        The other columns of the tables.
    ``uns["simvi_mo_input"]``
        The ``format``, and under ``set_aside`` counts of what was left out or could not be matched.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise not_found(path.name, f"the folder {path.parent}", [file.name for file in path.parent.glob("*")])
    if coordinate_columns is not None and coordinates is None:
        raise InputError("coordinate_columns names columns of a table. Pass that table as coordinates.")
    # Before the matrix, so that a faulty table is reported at once.
    position_table, label_table = (
        read_cell_table(Path(table).expanduser()) if table else None for table in (coordinates, labels)
    )

    with reading(path), without_pulling(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(Variable|Observation) names are not unique")  # fit handles both
        kind, data, set_aside = _read_any(path, backed)
    if position_table:
        set_aside |= add_coordinates(data, position_table, axes=coordinate_columns, decimal=decimal)
    if label_table:
        set_aside |= add_labels(data, label_table, decimal)

    record = data.uns.get(RECORD, {"format": kind, "set_aside": {}})
    counts = {what: int(count) for what, count in (record["set_aside"] | set_aside).items() if count}
    data.uns[RECORD] = {"format": record["format"], "set_aside": counts}
    if any(set_aside.values()):
        listed = (f"{what.replace('_', ' ')}: {count}" for what, count in set_aside.items() if count)
        logger.warning("Set aside while reading %s: %s.", path.name, "; ".join(listed))
    return data


def _read_any(path: Path, backed: bool) -> tuple[str, Data, SetAside]:
    suffix = path.suffix.lower()
    set_aside: SetAside = {}
    if is_zarr(path) or suffix in (".h5ad", ".h5mu"):
        kind, data = "zarr" if path.is_dir() else suffix[1:], read_saved(path, backed)
        if not _needs_splitting(data, backed):
            return kind, data, set_aside
    elif path.is_dir():
        kind, data, set_aside = read_folder(path)
    elif suffix == ".h5":
        kind, data = "10x", read_10x_h5(path)
    else:
        raise InputError(f"Cannot read {path} as cells × features. {_remedy_for_file(path)}")
    modality = modality_of_features(data)
    return kind, split_modalities(data, modality), set_aside | {"control_features": int(modality.isna().sum())}


def _needs_splitting(data: Data, backed: bool) -> bool:
    """Tell whether a saved AnnData holds peaks or antibodies that `fit` would take for genes."""
    if not isinstance(data, AnnData) or has_embeddings(data):
        return False
    modality = modality_of_features(data)
    if not modality.isin(["atac", "protein"]).any():
        return False
    if backed and modality.nunique(dropna=False) > 1:
        raise InputError(
            "Several feature types share one matrix, which cannot be split on disk. "
            "Read it once without backed, and save the result with simvi_mo.io.write."
        )
    return True


def _remedy_for_file(path: Path) -> str:
    if {".tar", ".tgz", ".zip"} & set(path.suffixes):
        return "Unpack it, and give the folder."
    if {".rds", ".rdata"} & {path.suffix.lower()}:
        return "Save it from R as .h5ad."
    return (
        "Give an .h5ad, .h5mu or .h5 file, or an instrument's whole folder. A table of positions goes in coordinates."
    )
