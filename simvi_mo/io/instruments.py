"""The folders and matrices that instruments' pipelines write."""

from pathlib import Path

import numpy as np
import pandas as pd
import scipy.io
from anndata import AnnData
from scipy import sparse

from simvi_mo.errors import InputError
from simvi_mo.io.annotations import SetAside, add_coordinates, read_cell_table
from simvi_mo.io.failures import reading
from simvi_mo.io.tables import find_column

_ROWS_PER_CHUNK = 5000
_MTX = "*matrix.mtx"


def read_10x_h5(path: Path) -> AnnData:
    import scanpy

    with reading(path):
        return getattr(scanpy, "io", scanpy).read_10x_h5(path, gex_only=False)  # moved in scanpy 1.13


def read_folder(folder: Path) -> tuple[str, AnnData, SetAside]:
    """Give the folder's format, all of its features in one matrix, and what was left out."""
    if (folder / "outs").is_dir():
        return read_folder(folder / "outs")
    if counts := _find(folder, "*exprMat_file.csv"):
        return "CosMx", *_read_cosmx(counts, _require(folder, "*metadata_file.csv"))
    if counts := _find(folder, "*cell_by_gene.csv"):
        return "MERSCOPE", *_read_merscope(counts, _require(folder, "*cell_metadata.csv"))
    if matrix := _find(folder, "*cell_feature_matrix.h5", "*cell_feature_matrix"):
        adata = _read_10x(matrix)
        cells = read_cell_table(_require(folder, "*cells.parquet", "*cells.csv"))
        return "Xenium", adata, add_coordinates(adata, cells, barcode_column="cell_id")
    matrices = [f"*{kind}_{what}_bc_matrix" for kind in ("filtered", "raw") for what in ("feature", "peak")]
    if matrix := _find(folder, *(stem + suffix for stem in matrices for suffix in (".h5", ""))):
        spatial = folder / "spatial" if (folder / "spatial").is_dir() else folder
        positions = _find(spatial, "*tissue_positions.parquet", "*tissue_positions.csv", "*tissue_positions_list.csv")
        return ("Visium", *_read_visium(matrix, positions)) if positions else ("10x", _read_10x(matrix), {})
    if _find(folder, _MTX):
        return "10x", _read_10x(folder), {}
    raise InputError(
        f"{folder} is not a 10x, Visium, Xenium, CosMx, MERSCOPE or zarr folder. Give the one that directly holds "
        "matrix.mtx, filtered_feature_bc_matrix, cell_feature_matrix, exprMat_file.csv or cell_by_gene.csv."
    )


def _read_10x(path: Path) -> AnnData:
    """Read an .h5 file or an mtx folder; scanpy's reader for the latter takes neither peaks.bed nor unzipped files."""
    if path.is_file():
        return read_10x_h5(path)
    barcodes = _read_list(_require(path, "*barcodes.tsv"))
    feature_file = _require(path, "*features.tsv", "*genes.tsv", "*peaks.bed")
    features = _read_list(feature_file)
    if "peaks.bed" in feature_file.name:
        var = pd.DataFrame(index=(features[0] + ":" + features[1] + "-" + features[2]).tolist())
    else:
        var = pd.DataFrame({"gene_ids": features[0].tolist()}, features.get(1, features[0]).tolist())
        if 2 in features:
            var["feature_types"] = features[2].tolist()
    counts = sparse.csr_matrix(scipy.io.mmread(_require(path, _MTX), spmatrix=False).T, dtype=np.float32)
    return AnnData(counts, pd.DataFrame(index=barcodes[0].tolist()), var)


def _read_visium(matrix: Path, positions: Path) -> tuple[AnnData, SetAside]:
    adata = _read_10x(matrix)
    set_aside = add_coordinates(adata, read_cell_table(positions))
    del set_aside["coordinates_without_cell"]  # the file lists every spot of the slide
    if "raw_" in matrix.name:
        outside = (adata.obs["in_tissue"] == 0).to_numpy()
        adata, set_aside["spots_outside_tissue"] = adata[~outside].copy(), int(outside.sum())
    return adata, set_aside


def _read_cosmx(counts: Path, metadata: Path) -> tuple[AnnData, SetAside]:
    header = _header(counts)
    ids, adata = _read_dense_counts(counts, [name for name in header if name.lower() in ("fov", "cell_id", "cell")])
    adata.obs_names = _cosmx_names(ids, counts)
    is_cell = ~adata.obs_names.str.endswith("_c0")  # transcripts outside all cells
    adata = adata[is_cell].copy()

    table = read_cell_table(metadata)
    table = table.subset(table.values.assign(barcode=_cosmx_names(table.values, metadata)))
    axes = ["CenterX_global_px", "CenterY_global_px"]
    set_aside = add_coordinates(adata, table, barcode_column="barcode", axes=axes)
    if "assay_type" in adata.obs:
        is_protein = adata.obs["assay_type"].astype(str).str.lower().eq("protein").any()
    else:
        is_protein = (adata.X.data % 1).any()
    adata.var["feature_types"] = "Protein Expression" if is_protein else "Gene Expression"
    return adata, set_aside | {"background_rows": int((~is_cell).sum())}


def _cosmx_names(table: pd.DataFrame, path: Path) -> list[str]:
    """Cells are numbered anew in each field of view."""
    fov, cell = find_column(table, "fov"), find_column(table, "cell_ID")
    if fov is None or cell is None:
        raise InputError(f"{path} lacks the column fov or cell_ID. Export the flat files again.")
    return ("f" + table[fov] + "_c" + table[cell]).tolist()


def _read_merscope(counts: Path, metadata: Path) -> tuple[AnnData, SetAside]:
    ids, adata = _read_dense_counts(counts, _header(counts)[:1])
    adata.obs_names = ids.iloc[:, 0].tolist()
    return adata, add_coordinates(adata, read_cell_table(metadata), axes=["center_x", "center_y"])


def _read_dense_counts(path: Path, id_columns: list[str]) -> tuple[pd.DataFrame, AnnData]:
    """Read cells × features from CSV, never holding more than a chunk of it dense."""
    ids, blocks = [], []
    with reading(path), pd.read_csv(path, dtype=dict.fromkeys(id_columns, str), chunksize=_ROWS_PER_CHUNK) as chunks:
        for chunk in chunks:
            values = chunk.drop(columns=id_columns)
            if (gaps := values.isna().any(axis=1)).any():
                raise InputError(f"{path}, line {gaps.idxmax() + 2}: values are missing. Copy or export it again.")
            ids.append(chunk[id_columns])
            blocks.append(sparse.csr_matrix(values.to_numpy(np.float32)))
    return pd.concat(ids), AnnData(sparse.vstack(blocks, format="csr"), var=pd.DataFrame(index=values.columns))


def _header(path: Path) -> list[str]:
    with reading(path):
        return list(pd.read_csv(path, nrows=0))


def _read_list(path: Path) -> pd.DataFrame:
    return pd.read_csv(path, sep="\t", header=None, dtype=str, na_filter=False)


def _find(folder: Path, *patterns: str) -> Path | None:
    """Give the file that fits the earliest pattern, gzipped or not."""
    for pattern in (pattern + suffix for pattern in patterns for suffix in ("", ".gz")):
        # macOS leaves a hidden twin of each file in archives.
        found = sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))
        if len(found) > 1:
            raise InputError(f"{folder} holds both {found[0].name} and {found[1].name}. Give each sample a folder.")
        if found:
            return found[0]
    return None


def _require(folder: Path, *patterns: str) -> Path:
    if (found := _find(folder, *patterns)) is None:
        raise InputError(f"{folder} has no {' or '.join(patterns)}. Copy that file from the instrument's output.")
    return found
