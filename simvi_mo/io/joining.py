"""Join samples by the names of their features. What a sample's panel lacks is NaN."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
import psutil
from anndata import AnnData
from mudata import MuData
from scipy import sparse

from simvi_mo._utils.matrices import as_csr
from simvi_mo.data import access
from simvi_mo.data.access import INPUT_RECORD, SAMPLE, SHEET_FORMAT, Data
from simvi_mo.data.features import MEASURED_IN_ALL, unique_names
from simvi_mo.data.slots import slots_of_fits
from simvi_mo.errors import InputError
from simvi_mo.io.compat import without_pulling

#: Fewer shared features cannot tell cell types apart, or give a depth that is not mostly biology.
_MIN_SHARED = 10
#: A value and its index, in the samples and in their joined copy, and as much again for working on them.
_BYTES_PER_VALUE = 32


@dataclass(frozen=True, eq=False)
class Contents:
    """What one sample holds. Modalities go by key, with "" for an AnnData."""

    n_cells: int
    n_stored: int
    features: dict[str, pd.Index]

    @classmethod
    def of(cls, data: Data) -> Contents:
        modalities = access.populated(data)
        n_stored = sum(matrix.size for adata in modalities.values() for matrix in _matrices(adata).values())
        return cls(data.n_obs, n_stored, {key: unique_names(adata.var_names) for key, adata in modalities.items()})


@dataclass(frozen=True, eq=False)
class Panel:
    """By modality: all features of any sample, and whether every sample with that modality has each."""

    shared: dict[str, pd.Series]

    @classmethod
    def of(cls, samples: Mapping[str, Contents]) -> Panel:
        keys = dict.fromkeys(key for contents in samples.values() for key in contents.features)
        # Among samples with several modalities, an AnnData is RNA, as `read` would otherwise have named it.
        keys = dict.fromkeys(key or "rna" for key in keys) if any(keys) else keys
        shared = {}
        for key in keys:
            own = {name: found for name, each in samples.items() if (found := _under(each.features, key)) is not None}
            shared[key] = _shared_features(own, key)
        return cls(shared)

    def n_unmeasured(self, *samples: Contents, among_themselves: bool = False) -> int:
        """Count the NaN that joining these samples takes."""
        count = 0
        for key, shared in self.shared.items():
            own = [(each.n_cells, found) for each in samples if (found := _under(each.features, key)) is not None]
            if own and not shared.all():
                width = len(_union([found for _, found in own])) if among_themselves else len(shared)
                count += sum(n_cells * (width - len(found)) for n_cells, found in own)
        return count


def require_room(n_values: int) -> None:
    if (needed := _BYTES_PER_VALUE * n_values) > psutil.virtual_memory().total:
        raise InputError(
            f"Joining these samples needs over {needed / 2**30:,.0f} GB of memory. Use simvi-mo run --samples, which "
            "works through them a few at a time."
        )


def join(parts: Sequence[tuple[pd.DataFrame, Data]], panel: Panel, *, mark_unmeasured: bool = True) -> Data:
    """Join samples, each given with its row of the sheet. Only the layers and obsm slots that all have are kept.

    Without `mark_unmeasured`, what a panel lacks is left at zero, for a fit that only needs it to be stored.
    """
    tags = [f"{columns[SAMPLE].iloc[0]}_" for columns, _ in parts]
    obs = _stacked([_cell_table(columns, data, tag) for (columns, data), tag in zip(parts, tags, strict=True)])
    obsm, modalities = _common_slots([data for _, data in parts]), {}
    with warnings.catch_warnings(action="ignore", category=UserWarning), without_pulling():  # of repeated names
        for key, shared in panel.shared.items():
            found = [_under(access.populated(data), key) for _, data in parts]
            if own := {tag: adata for tag, adata in zip(tags, found, strict=True) if adata is not None}:
                modalities[key] = _join_modality(own, shared, mark_unmeasured)
        joined = modalities[""] if "" in modalities else MuData(modalities)
        if "" not in modalities and not joined.obs_names.equals(obs.index):
            kept = obs.index.isin(joined.obs_names)
            obs, obsm = obs[kept], {slot: values[kept] for slot, values in obsm.items()}
            joined = joined[obs.index].copy()
    joined.obs = obs
    for slot, values in obsm.items():
        joined.obsm[slot] = values
    if len(units := {data.uns.get(access.unit_key()) for _, data in parts}) == 1 and None not in units:
        joined.uns[access.unit_key()] = units.pop()
    counts = pd.DataFrame([dict(data.uns.get(INPUT_RECORD, {}).get("set_aside", {})) for _, data in parts]).sum()
    joined.uns[INPUT_RECORD] = {
        "format": SHEET_FORMAT,
        "set_aside": {what: int(count) for what, count in counts.items()},
    }
    return joined


def _under(by_key: Mapping[str, Any], key: str) -> Any:
    return by_key.get(key, by_key.get("") if key == "rna" else None)


def _union(names: Sequence[pd.Index]) -> pd.Index:
    return reduce(lambda known, own: known if own.equals(known) else known.append(own[~own.isin(known)]), names)


def _shared_features(samples: dict[str, pd.Index], key: str) -> pd.Series:
    features = _union(list(samples.values()))
    shared = np.ones(len(features), bool)
    for name, own in samples.items():
        before, shared = features[shared], shared & features.isin(own)
        if shared.sum() < min(_MIN_SHARED, len(before), len(own)):
            raise InputError(
                f"Sample {name!r} shares {shared.sum()} features{f' of {key!r}' if key else ''} with all those before "
                f"it: its own are like {list(own[:2])}, and theirs like {list(before[:2])}. Use one kind of names, "
                "count peaks on one common set, or analyse it apart."
            )
    return pd.Series(shared, features)


def _matrices(adata: AnnData) -> dict[str | None, Any]:
    named = {name: layer for name, layer in adata.layers.items() if name is not None}
    return named | ({} if adata.X is None else {None: adata.X})


def _cell_table(columns: pd.DataFrame, data: Data, tag: str) -> pd.DataFrame:
    """Give the sample's obs, with that of its modalities and its row of the sheet."""
    obs = pd.DataFrame(data.obs).copy()
    for key in (key for key in access.obs_keys(data) if key not in obs):
        try:
            obs[key] = access.obs_column(data, key)
        except InputError:  # they disagree, so each keeps its own
            continue
    for key, (value,) in columns.items():
        if key in obs and (obs[key].astype(str) != str(value)).any():
            obs[f"{key}_in_file"] = obs[key]
        obs[key] = value
    return obs.set_axis(tag + unique_names(obs.index))


def _stacked(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """Keep labels as categories, and as text where samples spell them in different types."""
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # about empty columns
        table = pd.concat(tables)
    if table.index.has_duplicates:
        raise InputError(
            f"Two samples would give a cell the name {table.index[table.index.duplicated()][0]!r}. Rename one sample."
        )
    for key in table.select_dtypes(["object", "string"]):
        codes, labels = pd.factorize(table[key].map(str, na_action="ignore"))
        if len(labels) <= len(table) // 2 or table[key].dtype == object:
            table[key] = pd.Categorical.from_codes(codes, pd.Index(labels, dtype=object))
    return table


def _common_slots(samples: list[Data]) -> dict[str, np.ndarray]:
    """Stack the numeric obsm slots that all samples have."""
    slots: list[dict[str, np.ndarray]] = []
    for data in samples:
        holders, ours = (
            (data, *access.modalities_of(data).values()),
            {*slots_of_fits(data), *access.modalities_of(data)},
        )
        names = dict.fromkeys(
            name for holder in holders for name, values in holder.obsm.items() if not sparse.issparse(values)
        )
        slots.append({})
        for name in (name for name in names if name not in ours):
            try:
                slots[-1][name] = access.obsm_values(data, name)
            except InputError:  # not numeric, or one that each modality has its own of
                continue
    widths = {name: [own[name].shape[1] for own in slots if name in own] for name in slots[0]}
    # Flat sections can lie among thick ones.
    common = [
        name for name, own in widths.items() if len(own) == len(slots) and (len(set(own)) == 1 or set(own) == {2, 3})
    ]
    return {
        name: np.vstack([np.pad(own[name], ((0, 0), (0, max(widths[name]) - own[name].shape[1]))) for own in slots])
        for name in common
    }


def _join_modality(samples: dict[str, AnnData], shared: pd.Series, mark_unmeasured: bool) -> AnnData:
    cells = pd.Index(np.concatenate([tag + unique_names(adata.obs_names) for tag, adata in samples.items()]))
    adatas = list(samples.values())
    joined = _join_matrices([(adata.var, _matrices(adata)) for adata in adatas], shared, cells, mark_unmeasured)
    if all(adata.raw is not None for adata in adatas):
        raws: list[tuple[pd.DataFrame, dict[str | None, Any]]] = [
            (access.var_of(adata, ".raw"), {None: adata.raw.X}) for adata in adatas
        ]
        in_raw = _shared_features(
            {tag[:-1]: unique_names(raw[0].index) for tag, raw in zip(samples, raws, strict=True)}, ""
        )
        joined.raw = _join_matrices(
            raws, in_raw & shared.reindex(in_raw.index, fill_value=True), cells, mark_unmeasured
        )
    return joined


def _join_matrices(
    parts: list[tuple[pd.DataFrame, dict[str | None, Any]]], shared: pd.Series, cells: pd.Index, mark_unmeasured: bool
) -> AnnData:
    names = [unique_names(var.index) for var, _ in parts]
    shared = shared[shared.index.isin(_union(names))]
    var = pd.concat([var.set_axis(own) for (var, _), own in zip(parts, names, strict=True)])
    var = var[~var.index.duplicated()].reindex(shared.index).assign(**{MEASURED_IN_ALL: shared.to_numpy()})
    stacked = {}
    for layer in (layer for layer in parts[0][1] if all(layer in matrices for _, matrices in parts)):
        aligned = [
            _aligned(matrices[layer], own, shared.index, mark_unmeasured)
            for (_, matrices), own in zip(parts, names, strict=True)
        ]
        stacked[layer] = aligned[0] if len(aligned) == 1 else sparse.vstack(aligned, "csr")
    return AnnData(stacked.pop(None, None), pd.DataFrame(index=cells), var, layers=stacked)


def _aligned(matrix: Any, own: pd.Index, features: pd.Index, mark_unmeasured: bool) -> sparse.csr_matrix:
    if own.equals(features):
        return sparse.csr_matrix(matrix, dtype=np.float32)
    values, lacking = as_csr(matrix), np.flatnonzero(~features.isin(own) & mark_unmeasured)
    n_cells, shape = values.shape[0], (values.shape[0], len(features))
    moved = sparse.csr_matrix((values.data, features.get_indexer(own)[values.indices], values.indptr), shape)
    gaps = np.full(n_cells * len(lacking), np.nan, np.float32), np.tile(lacking, n_cells)
    return moved.sorted_indices() + sparse.csr_matrix((*gaps, np.arange(n_cells + 1) * len(lacking)), shape)
