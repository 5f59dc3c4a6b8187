"""One reader for every supported format."""

import warnings
from collections.abc import Sequence
from numbers import Integral
from pathlib import Path

from anndata import AnnData

from simvi_mo._utils.files import PathLike
from simvi_mo._utils.progress import logger
from simvi_mo.data.access import INPUT_RECORD, Data, modalities_of, unit_key
from simvi_mo.data.slots import has_embeddings
from simvi_mo.data.spatialdata import SLIDE_FRAME, has_slide_frame
from simvi_mo.errors import InputError, not_found
from simvi_mo.io.annotations import SetAside, add_coordinates, add_labels, place_by_obs, read_cell_table
from simvi_mo.io.compat import without_pulling
from simvi_mo.io.failures import reading
from simvi_mo.io.features import CONTROLS, split_modalities, without_controls
from simvi_mo.io.instruments import read_instrument
from simvi_mo.io.marker_tables import TableOptions
from simvi_mo.io.saved import is_zarr, read_saved


def read(
    path: PathLike,
    coordinates: PathLike | None = None,
    labels: PathLike | None = None,
    *,
    backed: bool = False,
    coordinate_columns: Sequence[str] | None = None,
    decimal: str | None = None,
    markers: Sequence[str] | None = None,
    bin_size: int | None = None,
) -> Data:
    """Read spatial omics data, ready for `fit`.

    Parameters
    ----------
    path
        An .h5ad or .h5mu file, a zarr store, a 10x matrix, a Stereo-seq GEM or GEF file, a table of cells × markers,
        or a 10x, Visium, Xenium, CosMx, MERSCOPE or steinbock folder.
    coordinates
        A CSV or TSV table of barcodes and positions. It replaces any positions that `path` has.
    labels
        A CSV or TSV table of barcodes and labels.
    backed
        Whether to leave the matrices of an .h5ad, .h5mu or zarr input on disk. Other formats are always loaded.
    coordinate_columns
        The x, y and optional z columns, if their names are not recognised: of `coordinates` or, without it, of the
        table or the ``obs`` at `path`.
    decimal
        ``"."`` or ``","``, for tables whose numbers could be read either way.
    markers
        The columns of a table of cells that hold the measurements. By default they are told by their names.
    bin_size
        The side of Stereo-seq's square bins, in spots of the chip. By default cells are read if the file has them, and
        otherwise bins of 50.

    Returns
    -------
    An AnnData for RNA alone. Otherwise a MuData with the keys ``rna``, ``atac`` and ``protein``, or as it was saved.

    ``obsm["spatial"]`` : float, cells × 2 or 3
        Positions in the frame of the whole slide and the unit of the input, NaN for cells that have none.
    ``uns["spatial_unit"]`` : str
        ``"µm"``, for Xenium and MERSCOPE.
    ``obs``
        The other columns of the tables.
    ``uns["simvi_mo_input"]`` : dict
        The ``format``, and under ``set_aside`` counts of what was left out or could not be matched.

    Examples
    --------
    >>> smo.io.write(mdata["rna"], "section.h5ad")
    >>> smo.io.read("section.h5ad").uns["simvi_mo_input"]["format"]
    'h5ad'
    """
    path = Path(path).expanduser()
    _check_options(path, bin_size)
    # Before the matrix, so that a faulty table is reported at once.
    position_table, label_table = (
        read_cell_table(Path(table).expanduser(), decimal) if table else None for table in (coordinates, labels)
    )
    options = TableOptions(markers, coordinate_columns, decimal, has_positions=position_table is not None)

    with reading(path), without_pulling(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(Variable|Observation) names are not unique")  # fit handles both
        kind, data, set_aside = _read_any(path, backed, options, bin_size)
    if position_table:
        set_aside |= add_coordinates(data, position_table, axes=coordinate_columns)
    elif kind in ("Xenium", "MERSCOPE") and not coordinate_columns:
        data.uns[unit_key()] = "µm"
    if label_table:
        set_aside |= add_labels(data, label_table)

    record = data.uns.get(INPUT_RECORD, {"format": kind, "set_aside": {}})
    counts = {what: int(count) for what, count in (record["set_aside"] | set_aside).items() if count}
    data.uns[INPUT_RECORD] = {"format": record["format"], "set_aside": counts}
    if any(set_aside.values()):
        listed = (f"{what.replace('_', ' ')}: {count}" for what, count in set_aside.items() if count)
        logger.warning("Set aside while reading %s: %s.", path.name, "; ".join(listed))
    return data


def _check_options(path: Path, bin_size: int | None) -> None:
    if not path.exists():
        raise not_found(path.name, f"the folder {path.parent}", [file.name for file in path.parent.glob("*")])
    if bin_size is not None and not (isinstance(bin_size, Integral) and bin_size > 0):
        raise InputError(f"bin_size is {bin_size!r}. Give a whole number of spots, such as 50.")


def _read_any(path: Path, backed: bool, options: TableOptions, bin_size: int | None) -> tuple[str, Data, SetAside]:
    if is_zarr(path) or path.suffix.lower() in (".h5ad", ".h5mu"):
        kind, (data, set_aside) = "zarr" if path.is_dir() else path.suffix.lower()[1:], _read_object(path, backed)
    else:
        kind, adata, set_aside = read_instrument(path, options, bin_size)
        adata, set_aside[CONTROLS] = without_controls(adata, keep_values=False)
        if isinstance(data := split_modalities(adata), AnnData):
            data.var_names_make_unique()
    for option, given, suited in (("markers", options.markers, "table"), ("bin_size", bin_size, "Stereo-seq")):
        if given is not None and kind != suited:
            raise InputError(f"{option} applies to {suited} input, and {path.name} is {kind}. Leave it out.")
    if kind != "table" and not options.has_positions and (options.axes or not has_embeddings(data)):
        set_aside |= place_by_obs(data, options.axes)
    return kind, data, {what: count for what, count in set_aside.items() if count}


def _read_object(path: Path, backed: bool) -> tuple[Data, SetAside]:
    """A fitted object stays as it is, and a backed one keeps its controls, which `fit` leaves out."""
    data, n_controls = read_saved(path, backed), 0
    if has_embeddings(data):
        return data, {}
    if isinstance(data, AnnData):
        if has_slide_frame(data) and "local" not in data.obsm:
            data.obsm.update({"local": data.obsm["spatial"]} if "spatial" in data.obsm else {})
            data.obsm["spatial"] = data.obsm[SLIDE_FRAME].copy()
        if not backed:
            data, n_controls = without_controls(data, keep_values=True)
        return split_modalities(data), {CONTROLS: n_controls}
    for key, adata in ({} if backed else modalities_of(data)).items():
        data.mod[key], n_dropped = without_controls(adata, keep_values=True)
        n_controls += n_dropped
    if n_controls:
        data.update_var()
    return data, {CONTROLS: n_controls}
