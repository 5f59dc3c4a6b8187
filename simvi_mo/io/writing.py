"""Write .h5ad and .h5mu files atomically.

The layout is written element by element, because anndata's and mudata's own writers change the object (text becomes
categories, a backed object moves to the new file) and load a backed matrix whole.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import anndata
import h5py
import mudata
import numpy as np
import pandas as pd
from anndata import AnnData
from anndata.abc import CSCDataset, CSRDataset
from anndata.io import write_elem
from mudata import MuData

from simvi_mo._utils.files import PathLike, atomic_write
from simvi_mo._utils.progress import logger
from simvi_mo.data.access import Data, modalities_of
from simvi_mo.data.features import with_names
from simvi_mo.errors import InputError
from simvi_mo.io.saved import ANNOTATIONS

_VALUES_PER_CHUNK = 4_000_000
_FORMAT_VERSION = "0.1.0"  # of the AnnData, MuData, raw and sparse layouts alike


def write(data: Data, path: PathLike) -> None:
    """Save an AnnData as .h5ad or a MuData as .h5mu, replacing `path` only once the new file is complete.

    Matrices that are on disk are copied in chunks. Neither `data` nor a file that backs it is changed.

    Parameters
    ----------
    data
        The object, in memory or backed.
    path
        The file to write.

    Examples
    --------
    >>> smo.io.write(mdata, "fitted.h5mu")
    """
    path, modalities = Path(path).expanduser(), modalities_of(data)
    suffix = ".h5mu" if isinstance(data, MuData) else ".h5ad"
    if path.suffix != suffix:
        raise InputError(f"A {type(data).__name__} is saved as {suffix}. Give the name {path.with_suffix(suffix)}.")
    if path.exists() and any(path.samefile(file) for adata in modalities.values() for file in _backing_files(adata)):
        raise InputError(f"The data are still being read from {path}. Give another file name.")
    _require_storable_keys(data, "data")
    with (
        atomic_write(path) as partial,
        partial.open("w+b") as stream,  # HDF5's own file driver crashes the process when the disk is full
        anndata.settings.override(allow_write_nullable_strings=True),
    ):
        try:
            if isinstance(data, MuData):
                _write_mudata(stream, data)
            else:
                with h5py.File(stream, "w") as file:
                    _write_anndata(file, data)
        except TypeError as error:  # HDF5 takes no column that mixes text and numbers
            where = " ".join([str(error), *getattr(error, "__notes__", [])])
            raise InputError(
                f"Cannot save the data: {where}. Convert that entry to text or numbers, or delete it."
            ) from error


def _require_storable_keys(holder: Any, where: str) -> None:
    """HDF5 reads a slash as a folder, so it would take such a key and give back a broken file."""
    if isinstance(holder, AnnData | MuData):
        slots = (*ANNOTATIONS, "mod" if isinstance(holder, MuData) else "layers")
        for slot in reversed(slots):
            _require_storable_keys(getattr(holder, slot), f"{where}.{slot}")
    elif isinstance(holder, Mapping):
        for key, value in holder.items():
            if "/" in str(key) or key in ("", "."):
                raise InputError(f"The key {key!r} of {where} cannot be saved. Give it a name without a slash.")
            _require_storable_keys(value, f"{where}[{key!r}]")


def _write_mudata(stream: BinaryIO, mdata: MuData) -> None:
    with h5py.File(stream, "w", userblock_size=512) as file:
        _write_annotations(file, mdata, "MuData", (*ANNOTATIONS, "obsmap", "varmap"))
        file.attrs["axis"] = mdata.axis
        file.create_group("mod").attrs["mod-order"] = list(mdata.mod)
        for name, adata in mdata.mod.items():
            _write_anndata(file["mod"].create_group(name), adata)
    stream.seek(0)
    stream.write(f"MuData (format-version={mudata.__mudataversion__};creator=simvi_mo)".encode())


def _write_anndata(group: h5py.Group, adata: AnnData) -> None:
    _write_annotations(group, adata, "anndata", ANNOTATIONS)
    _write_matrix(group, "X", adata.X)
    write_elem(group, "layers", {})
    for name, layer in adata.layers.items():
        if name is not None:
            _write_matrix(group["layers"], name, layer)
    if adata.raw is not None:
        raw = _declare(group.create_group("raw"), "raw")
        _write_matrix(raw, "X", adata.raw.X)
        write_elem(raw, "var", _storable(with_names(adata.raw.var)))
        write_elem(raw, "varm", dict(adata.raw.varm))


def _write_annotations(group: h5py.Group, data: Data, encoding: str, mappings: tuple[str, ...]) -> None:
    _declare(group, encoding)
    write_elem(group, "obs", _storable(data.obs))
    write_elem(group, "var", _storable(data.var))
    for name in mappings:
        parts = getattr(data, name).items()
        write_elem(
            group,
            name,
            {key: _with_free_names(part) if isinstance(part, pd.DataFrame) else part for key, part in parts},
        )


def _write_matrix(group: h5py.Group, name: str, matrix: Any) -> None:
    if isinstance(matrix, CSRDataset | CSCDataset):
        target = _declare(group.create_group(name), f"{matrix.format}_matrix")
        target.attrs["shape"] = matrix.shape
        for part in ("data", "indices", "indptr"):
            _copy_in_chunks(matrix.group[part], target, part)
    elif hasattr(matrix, "attrs"):  # an HDF5 or zarr array
        _declare(_copy_in_chunks(matrix, group, name), "array", "0.2.0")
    elif matrix is not None:
        write_elem(group, name, matrix)


def _copy_in_chunks(source: Any, group: h5py.Group, name: str) -> h5py.Dataset:
    target = group.create_dataset(name, source.shape, source.dtype)
    step = max(1, _VALUES_PER_CHUNK // max(1, int(np.prod(source.shape[1:]))))
    for start in range(0, source.shape[0], step):
        target[start : start + step] = source[start : start + step]
    return target


def _declare(element: Any, encoding: str, version: str = _FORMAT_VERSION) -> Any:
    element.attrs.update({"encoding-type": encoding, "encoding-version": version})
    return element


def _storable(table: pd.DataFrame) -> pd.DataFrame:
    """Text with gaps can be stored only as categories."""
    table = _with_free_names(pd.DataFrame(table).copy())
    AnnData().strings_to_categoricals(table)
    gapped = [name for name, column in table.items() if column.dtype == object and column.hasnans]
    return table.astype(dict.fromkeys(gapped, "category"))


def _with_free_names(table: pd.DataFrame) -> pd.DataFrame:
    """Rename the columns that the format has no place for, which conversions and older versions leave behind."""
    if table.index.name in table and not np.array_equal(table.index, table[table.index.name]):
        table = table.rename_axis(None)
    renamed: dict[str, str] = {}
    for name in (name for name in table if name == "_index" or "/" in str(name)):
        free = "index" if name == "_index" else name.replace("/", "_")
        while free in table or free in renamed.values():
            free += "_"
        renamed[name] = free
        logger.warning("The column %r is saved as %r, since the format cannot hold its name.", name, free)
    return table.rename(columns=renamed) if renamed else table


def _backing_files(adata: AnnData) -> list[str]:
    if adata.isbacked:
        return [adata.filename]
    stored = (getattr(matrix, "group", matrix) for matrix in (adata.X, *adata.layers.values()))
    return [element.file.filename for element in stored if isinstance(element, h5py.HLObject)]
