"""Add coordinates and labels from tables to cells."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from mudata import MuData

from simvi_mo.data.access import Data, modalities_of, rows_in
from simvi_mo.errors import InputError, not_found
from simvi_mo.io.barcodes import Join, match_rows
from simvi_mo.io.failures import reading
from simvi_mo.io.tables import TextTable, find_column, read_text_table

SetAside = dict[str, int]

# Whole-slide frames come first. Positions within a field of view are never taken unasked.
_AXES = [
    ("CenterX_global_px", "CenterY_global_px", "CenterZ_global_px"),
    ("x_global_px", "y_global_px", "z_global_px"),
    ("global_x", "global_y", "global_z"),
    ("x_slide_mm", "y_slide_mm", "z_slide_mm"),
    ("x_centroid", "y_centroid", "z_centroid"),
    ("centroid_x", "centroid_y", "centroid_z"),
    ("center_x", "center_y", "center_z"),
    ("pxl_col_in_fullres", "pxl_row_in_fullres", ""),
    ("imagecol", "imagerow", ""),
    ("x", "y", "z"),
    ("x_um", "y_um", "z_um"),
    ("xcoord", "ycoord", "zcoord"),
    ("spatial_x", "spatial_y", "spatial_z"),
    ("spatial_1", "spatial_2", "spatial_3"),
]
_VISIUM_HEADER = ["barcode", "in_tissue", "array_row", "array_col", "pxl_row_in_fullres", "pxl_col_in_fullres"]
_MAX_NUMBERED_LABELS = 200


def read_cell_table(path: Path) -> TextTable:
    if path.suffix == ".parquet":
        with reading(path):
            values = pd.read_parquet(path)
        text = [name for name, column in values.items() if column.dtype.kind == "O"]
        return TextTable(values.astype(dict.fromkeys(text, "string[pyarrow]")), str(path))
    # Space Ranger wrote no header before version 2.
    return read_text_table(path, _VISIUM_HEADER if "tissue_positions_list" in path.name else None)


def add_coordinates(
    data: Data,
    table: TextTable,
    *,
    barcode_column: str | None = None,
    axes: Sequence[str] | None = None,
    decimal: str | None = None,
) -> SetAside:
    """Write ``obsm["spatial"]``, and the table's other columns to ``obs``."""
    join = match_rows(data, table, barcode_column)
    axes = _given_axes(join.table, axes) if axes else _recognised_axes(join.table, decimal)
    values = join.by_cell(join.table.typed(decimal, numeric=axes), data.obs_names)
    xy = np.array(values[axes], np.float64)
    unplaced = ~np.isfinite(xy).all(1)
    if unplaced.all():
        raise InputError(f"The columns {axes} of {table.source} give no cell a position. Fill them in, or name others.")
    xy[unplaced] = np.nan
    data.obsm["spatial"] = xy
    if isinstance(data, MuData):
        for name, adata in modalities_of(data).items():
            rows = rows_in(data, name)
            adata.obsm["spatial"] = xy[rows >= 0][rows[rows >= 0].argsort()]
    _add_columns(data, join, values.drop(columns=axes), whole_numbers_are_labels=False)
    return {"cells_without_coordinates": int(unplaced.sum()), "coordinates_without_cell": join.n_unmatched_rows}


def add_labels(data: Data, table: TextTable, decimal: str | None) -> SetAside:
    """Write the table's columns to ``obs``."""
    join = match_rows(data, table)
    if join.table.values.columns.empty:
        raise InputError(f"{table.source} holds only barcodes. Add a column of labels.")
    values = join.by_cell(join.table.typed(decimal), data.obs_names)
    _add_columns(data, join, values, whole_numbers_are_labels=True)
    unlabelled = int(values.isna().all(axis=1).sum())
    return {"cells_without_labels": unlabelled, "labels_without_cell": join.n_unmatched_rows}


def _add_columns(data: Data, join: Join, values: pd.DataFrame, *, whole_numbers_are_labels: bool) -> None:
    for name, column in values.items():
        if column.dtype.kind in "iuf" and column.nunique() <= _MAX_NUMBERED_LABELS:
            spelt = join.by_cell(join.table.values[[name]], data.obs_names)[name]
            if (column.dropna() % 1 == 0).all():
                column = column.map("{:.0f}".format, na_action="ignore") if whole_numbers_are_labels else column
            elif column.nunique() < spelt.nunique() <= column.count() / 2:
                column = spelt  # subclusters 1.1 and 1.10 are one number, but two labels
        if column.dtype.kind not in "iufb":
            column = column.astype(object).astype("category")
        data.obs[str(name).replace("/", "_")] = column.array  # HDF5 cannot store a slash in a name


def _given_axes(table: TextTable, axes: Sequence[str]) -> list[str]:
    if isinstance(axes, str) or len(axes) not in (2, 3):
        raise InputError(f"coordinate_columns is {axes!r}. Give a list of two or three column names.")
    found = []
    for axis in axes:
        if (column := find_column(table.values, axis)) is None:
            raise not_found(axis, f"the columns of {table.source}", table.values)
        found.append(column)
    return found


def _recognised_axes(table: TextTable, decimal: str | None) -> list[str]:
    for names in _AXES:
        x, y, z = (find_column(table.values, name) for name in names)
        if x is not None and y is not None:
            return [x, y] if z is None or table.values[z].nunique() < 2 else [x, y, z]
    numeric = list(table.typed(decimal).select_dtypes("number"))
    if len(numeric) != 2 or len(table.values.columns) != 2:
        raise InputError(
            f"Cannot tell which of {list(table.values.columns[:12])} in {table.source} are the coordinates. "
            "Name them x and y, or pass coordinate_columns."
        )
    return numeric
