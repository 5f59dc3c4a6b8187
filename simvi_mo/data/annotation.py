"""What `fit` leaves in a MuData: enough for valid tests after it is written, reread or subset."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from simvi_mo._utils.archives import pack, require_readable, unpack
from simvi_mo.data.access import Data, pick_modality
from simvi_mo.data.slots import FORMAT_VERSION, Slots
from simvi_mo.errors import InputError


@dataclass
class Annotation:
    """Per-cell results of one fit, and the record that explains them."""

    intrinsic: np.ndarray
    spatial: np.ndarray
    niche: np.ndarray
    treatment: np.ndarray
    #: Categorical library, batch and label; integer tile, group and has_neighbours; then per-cell numbers.
    cells: pd.DataFrame
    #: params, modalities, inflation (one per response direction), set_aside, history and diagnostics.
    record: dict[str, Any]

    @property
    def params(self) -> dict[str, Any]:
        return self.record["params"]

    @property
    def neighbour_intrinsic(self) -> np.ndarray:
        """The mean intrinsic embedding of the cells that each one touches."""
        return self._columns("neighbour_intrinsic:")

    @property
    def held_out_treatment(self) -> np.ndarray:
        """The treatment as it would be had each cell been left out when its directions were learned."""
        treatment, overfit = self.treatment.copy(), self._columns("overfit:")
        treatment[:, : overfit.shape[1]] -= overfit
        return treatment

    def observed(self, modality: str) -> np.ndarray:
        return self.cells[f"observed:{modality}"].to_numpy(bool)

    def covariates(self, modality: str) -> np.ndarray:
        return self._columns(f"covariate:{modality}:")

    def _columns(self, prefix: str) -> np.ndarray:
        return self.cells[[name for name in self.cells if name.startswith(prefix)]].to_numpy(np.float32)

    def checksums(self) -> np.ndarray:
        """Give a number per cell that changes if its embeddings are replaced."""
        parts = (self.intrinsic, self.spatial, self.treatment)
        return np.sum([part @ np.cos(np.arange(part.shape[1], dtype=np.float32)) for part in parts], axis=0)


def write_annotation(
    data: Data,
    annotation: Annotation,
    graph: sparse.csr_matrix,
    representations: dict[str, dict[str, np.ndarray]],
    key_added: str | None,
) -> None:
    slots, cells = Slots(key_added), annotation.cells
    levels = {name: list(cells[name].cat.categories) for name in cells.select_dtypes("category")}
    checksums = annotation.checksums()
    fit_id = zlib.crc32(checksums.tobytes()) % 2**24  # exact in float32
    columns = {name: cells[name].cat.codes if name in levels else cells[name] for name in cells}
    columns |= {"checksum": checksums, "fit_id": np.full(len(cells), fit_id)}
    table = np.stack([np.asarray(values, np.float32) for values in columns.values()], axis=1)
    text, arrays = pack(annotation.record | {"columns": list(columns), "levels": levels, "fit_id": fit_id})
    readable = {name: value for name, value in annotation.params.items() if isinstance(value, str | int | float)}

    # Nothing above has touched the data, and nothing below can fail on its content.
    data.obsm[slots.intrinsic], data.obsm[slots.spatial] = annotation.intrinsic, annotation.spatial
    data.obsm[slots.niche], data.obsm[slots.treatment] = annotation.niche, annotation.treatment
    data.obsm[slots.cells] = table
    data.obsp[slots.graph] = graph
    data.uns[slots.record] = {"format_version": FORMAT_VERSION, "params": readable, "json": text, "arrays": arrays}
    for key, named in representations.items():
        for name, values in named.items():
            pick_modality(data, key).obsm[slots.named(name)] = values


def read_annotation(data: Data, key_added: str | None = None) -> Annotation:
    """Read and check what `write_annotation` wrote."""
    slots = Slots(key_added)
    names = (slots.intrinsic, slots.spatial, slots.niche, slots.treatment, slots.cells)
    absent = [f"obsm[{name!r}]" for name in names if name not in data.obsm]
    if absent or slots.record not in data.uns:
        raise InputError(
            f"The data lack {(absent or [f'uns[{slots.record!r}]'])[0]}. Run smo.fit(data) or model.transform(data) on "
            "this object first, with the same key_added. For another tool's embeddings use smo.effects.estimate."
        )
    stored = data.uns[slots.record]
    require_readable(int(stored["format_version"]), FORMAT_VERSION, f"uns[{slots.record!r}]")
    record = unpack(str(stored["json"]), stored.get("arrays", {}))
    intrinsic, spatial, niche, treatment, table = (np.asarray(data.obsm[name], np.float32) for name in names)
    mixed = InputError(
        "The embeddings and records in this object come from different fits, or were edited. Run smo.fit(data) or "
        "model.transform(data) on it again; key_added keeps several fits side by side."
    )
    if table.shape[1] != len(record["columns"]) or (table[:, -1] != record["fit_id"]).any():
        raise mixed
    cells = pd.DataFrame(table[:, :-2], data.obs_names, record["columns"][:-2])
    for name, kind in {"tile": int, "group": int, "has_neighbours": bool}.items():
        cells[name] = cells[name].astype(kind)  # one at a time, which does not copy the rest
    for name, levels in record["levels"].items():
        cells[name] = pd.Categorical.from_codes(cells[name].to_numpy(int), levels)
    annotation = Annotation(intrinsic, spatial, niche, treatment, cells, record)
    if not np.allclose(annotation.checksums(), table[:, -2], atol=1e-3):
        raise mixed
    return annotation
