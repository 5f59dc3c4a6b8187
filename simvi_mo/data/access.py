"""Find things by cell in a MuData or AnnData, wherever the user keeps them."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData
from scipy import sparse

from simvi_mo._utils.lookup import goes_by_position
from simvi_mo.data.barcode_tags import PREFIX, SUFFIX, barcode_tags
from simvi_mo.data.features import with_names
from simvi_mo.errors import InputError, not_found

Data: TypeAlias = AnnData | MuData
#: The entry of ``uns`` in which readers record the input, the format of a sheet of samples, and its obs column.
INPUT_RECORD, SHEET_FORMAT, SAMPLE = "simvi_mo_input", "samples", "sample"


def default_library_key(data: Data) -> str | None:
    """Samples that were joined from a sheet are libraries."""
    return SAMPLE if data.uns.get(INPUT_RECORD, {}).get("format") == SHEET_FORMAT and SAMPLE in data.obs else None


def modalities_of(data: Data) -> dict[str, AnnData]:
    """Give each modality by key. An AnnData is one modality with an empty key."""
    if isinstance(data, MuData):
        return dict(data.mod)
    if isinstance(data, AnnData):
        return {"": data}
    raise InputError(f"Expected a MuData or an AnnData, not {type(data).__name__}. Load files with simvi_mo.io.read.")


def populated(data: Data) -> dict[str, AnnData]:
    """Give the modalities that have cells. A subset of a MuData keeps the others too."""
    return {key: adata for key, adata in modalities_of(data).items() if adata.n_obs}


def pick_modality(data: Data, name: str | None) -> AnnData:
    """Give the named modality. An AnnData answers to any name, and a lone modality to None."""
    modalities = modalities_of(data)
    if isinstance(data, AnnData) or (name is None and len(modalities) == 1):
        return next(iter(modalities.values()))
    if name is None:
        raise InputError(f"Say which modality to use: one of {list(modalities)}.")
    if name not in modalities:
        raise not_found(name, "the modalities", modalities)
    return modalities[name]


def own_key(data: Data, name: str | None) -> str:
    """Give the key, as `modalities_of` has it, of what `pick_modality` picks."""
    pick_modality(data, name)
    keys = list(modalities_of(data))
    return name if name is not None and name in keys else keys[0]


def is_raw(adata: AnnData, layer: str | None) -> bool:
    """``.raw`` counts as a layer, unless a real one has its name."""
    return layer in ("raw", ".raw") and layer not in adata.layers and adata.raw is not None


def layer_names(adata: AnnData) -> list[str]:
    raw = [] if adata.raw is None else [".raw" if "raw" in adata.layers else "raw"]
    return [*(name for name in adata.layers if name is not None), *raw]


def matrix_of(adata: AnnData, layer: str | None, remedy: str = "") -> Any:
    """Give a layer, or ``X`` for None, as it is stored."""
    if is_raw(adata, layer):
        return adata.raw.X
    if layer is not None and layer not in adata.layers:
        raise not_found(layer, "layers", layer_names(adata), remedy)
    return adata.X if layer is None else adata.layers[layer]


def var_of(adata: AnnData, layer: str | None) -> pd.DataFrame:
    """Give the features of a layer. Those of ``.raw`` are its own."""
    return with_names(adata.raw.var) if is_raw(adata, layer) else adata.var


def rows_in(data: Data, name: str | None) -> np.ndarray:
    """Give each cell's row in a modality, or -1 where it has none."""
    own = pick_modality(data, name).obs_names
    if data.n_obs and own.empty:
        raise InputError(
            f"Modality {name!r} has none of these cells. Leave it out (--skip {name}), or use other cells."
        )
    return match_cells(data.obs_names, own, f"modality {name!r}")


def match_cells(cells: pd.Index, other: pd.Index, what: str) -> np.ndarray:
    """Give the position of each of `cells` in `other`, or -1."""
    if cells.equals(other):
        return np.arange(len(cells))
    if not (cells.is_unique and other.is_unique):
        raise InputError(
            f"Barcodes repeat, and {what} lists other cells or another order, so they cannot be matched. "
            "Make barcodes unique in every table, for example by prefixing the section."
        )
    rows = other.get_indexer(cells)
    if len(cells) and (rows < 0).all():
        raise InputError(
            f"No barcode of {what} (such as {list(other[:2])}) is among the cells (such as {list(cells[:2])}). "
            "Use the same prefixes and suffixes in both."
        )
    return rows


def rows_of(data: Data, values: Any, n_rows: int, what: str) -> np.ndarray:
    """Give each cell's row in a user's table or array, or -1. An index named like an obs column refers to that."""
    index, cells = getattr(values, "index", None), data.obs_names
    if isinstance(index, pd.Index):
        names = index.astype(str)
        if index.name in obs_keys(data) and index.name != cells.name:
            own = pd.Index(obs_column(data, str(index.name)).astype(str))
            if own.is_unique and own.isin(names).any():
                return match_cells(own, names, what)
        unlabelled = index.equals(pd.RangeIndex(n_rows)) and not cells.isin(names).any()
        if not (unlabelled or goes_by_position(cells, index, what)):
            return match_cells(cells, names, what)
    if n_rows != data.n_obs:
        raise InputError(
            f"{what.capitalize()} has {n_rows:,} rows for {data.n_obs:,} cells. Give a row per cell, or a DataFrame "
            "indexed by barcode."
        )
    return np.arange(n_rows)


def take_rows(values: np.ndarray, rows: np.ndarray, fill: float = np.nan) -> np.ndarray:
    """Give ``values[rows]``, with `fill` where a row is -1."""
    taken = values[rows]
    taken[rows < 0] = fill
    return taken


def obs_keys(data: Data) -> list[str]:
    tables = [data.obs, *(adata.obs for adata in modalities_of(data).values())]
    return list(dict.fromkeys(key for table in tables for key in table.columns))


def obs_column(data: Data, key: str) -> pd.Series:
    """Give a column of the object's own ``obs`` or, failing that, of its modalities'. ``"rna:key"`` names one."""
    if not isinstance(key, Hashable):
        raise InputError(f"Name one obs column, not {key!r}. To use several, join them into a new column.")
    if key in data.obs:
        return data.obs[key]
    if key in (PREFIX, SUFFIX):
        return barcode_tags(data.obs_names, key).rename(key)
    modalities = modalities_of(data)
    prefix, _, rest = str(key).partition(":")
    holders = {prefix: rest} if prefix in modalities else dict.fromkeys(populated(data), key)
    merged = None
    for name, column in holders.items():
        if column not in modalities[name].obs:
            continue
        values = modalities[name].obs[column].reset_index(drop=True).reindex(rows_in(data, name)).reset_index(drop=True)
        if merged is not None:
            both = merged.notna() & values.notna()
            if (merged[both].astype(object) != values[both].astype(object)).any():
                raise InputError(f"The modalities disagree on obs[{key!r}]. Name one, as in '{name}:{key}'.")
            values = merged.astype(object).where(merged.notna(), values.astype(object)).infer_objects()
        merged = values
    if merged is None:
        raise not_found(key, "obs", obs_keys(data))
    return merged.set_axis(data.obs_names).rename(key)


def categories(data: Data, key: str | None) -> pd.Categorical:
    """Give an obs column as text categories, or one category for all cells when `key` is None."""
    if key is None:
        return pd.Categorical.from_codes(np.zeros(data.n_obs, np.int8), pd.Index(["all"]))
    codes, levels = pd.factorize(obs_column(data, key))
    # In order of appearance, so that renaming or retyping the labels changes no result.
    codes_by_text, names = pd.factorize(np.array([str(level) for level in levels], object))
    return pd.Categorical.from_codes(np.append(codes_by_text, -1)[codes], pd.Index(names))


def has_obsm(data: Data, key: str) -> bool:
    return any(key in holder.obsm for holder in (data, *modalities_of(data).values()))


def obsm_values(data: Data, key: str, remedy: str = "") -> np.ndarray:
    """Give a float64 obsm matrix of the object or its modalities, with NaN rows for cells that have none."""
    # A MuData keeps its membership masks in obsm, under the modalities' keys.
    if key in data.obsm and key not in modalities_of(data):
        return _numeric(data.obsm[key], key)
    merged = None
    for name, adata in populated(data).items():
        if key in adata.obsm:
            values = take_rows(_numeric(adata.obsm[key], key), rows_in(data, name))
            if merged is not None:
                if merged.shape != values.shape or not np.allclose(*_where_both(merged, values), rtol=1e-5):
                    raise InputError(
                        f"The modalities disagree on obsm[{key!r}]. Put the right one in mdata.obsm, or read "
                        "a table of positions as coordinates (--coordinates)."
                    )
                values = np.where(np.isnan(merged), values, merged)
            merged = values
    if merged is None:
        known = [name for holder in (data, *modalities_of(data).values()) for name in holder.obsm]
        raise not_found(key, "obsm", [name for name in known if name not in modalities_of(data)], remedy)
    return merged


def unit_key(spatial_key: str = "spatial") -> str:
    """Name the entry of ``uns`` that holds the unit of some coordinates, such as "µm"."""
    return f"{spatial_key}_unit"


def coordinates(data: Data, spatial_key: str = "spatial") -> np.ndarray:
    """Give cells × 2 or 3 positions, NaN for cells without any."""
    remedy = (
        "Name the slot of the positions with spatial_key (--spatial-key), or read them from a table with coordinates "
        "(--coordinates) or from obs with coordinate_columns (--coordinate-columns) in smo.io.read."
    )
    xy = obsm_values(data, spatial_key, remedy)
    if xy.shape[1] not in (2, 3):
        raise InputError(f"obsm[{spatial_key!r}] has {xy.shape[1]} columns. Keep only x, y and, if there is one, z.")
    return np.where(np.isfinite(xy).all(1, keepdims=True), xy, np.nan)


def pairwise(data: Data, key: str) -> sparse.csr_matrix:
    """Give an obsp matrix of the object or of one modality, in the object's cell order."""
    if key in data.obsp:
        return sparse.csr_matrix(data.obsp[key])
    for name, adata in populated(data).items():
        if key in adata.obsp:
            rows = rows_in(data, name)
            cells = np.flatnonzero(rows >= 0)
            pick = sparse.csr_matrix((np.ones(len(cells)), (cells, rows[cells])), (data.n_obs, adata.n_obs))
            return pick @ sparse.csr_matrix(adata.obsp[key]) @ pick.T
    raise not_found(key, "obsp", [name for holder in (data, *modalities_of(data).values()) for name in holder.obsp])


def _where_both(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    both = ~np.isnan(first + second)
    return first[both], second[both]


def _numeric(values: Any, key: str) -> np.ndarray:
    try:
        if isinstance(values, pd.DataFrame):
            values = values.to_numpy(np.float64, na_value=np.nan)
        values = np.asarray(values.toarray() if sparse.issparse(values) else values, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"obsm[{key!r}] is not numeric ({error}). Keep only its numeric columns.") from error
    return values.reshape(len(values), -1)
