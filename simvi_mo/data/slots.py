"""The only reader and writer of a fit's slots: enough for valid tests after the data are written, reread or subset.

A change to the slots or to the columns of the cell table needs a migration in `_utils/formats.py`.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from simvi_mo._utils.archives import pack, unpack
from simvi_mo._utils.formats import migrate, newest_version, require_readable
from simvi_mo._utils.progress import logger
from simvi_mo.data import ownership
from simvi_mo.data.access import Data, modalities_of, pairwise, pick_modality
from simvi_mo.data.record import RECORD, FitRecord, Keys
from simvi_mo.errors import InputError

_EMBEDDINGS = ("X_intrinsic", "X_spatial", "X_niche")
_TREATMENT, _CELLS = "simvi_mo_treatment", "simvi_mo_cells"
_OBSM = (*_EMBEDDINGS, _TREATMENT, _CELLS)
_OBSP, _UNS = "simvi_mo_connectivities", "simvi_mo"
#: The suffix of our slots where the plain names are the user's. A fit with it serves if there is no unnamed one.
SPARE_KEY = "simvi_mo"


@dataclass(frozen=True, eq=False)
class StoredFit:
    """The results of one fit. All but the record have a row per cell, and may share memory with the data."""

    record: FitRecord
    intrinsic: np.ndarray
    spatial: np.ndarray
    niche: np.ndarray
    #: The niche axes before pooling. No columns if release 0.1.0 wrote the fit.
    own_niche: np.ndarray
    #: The directions of the surroundings on which effects are estimated and tested.
    treatment: np.ndarray
    library: pd.Categorical
    batch: pd.Categorical
    label: pd.Categorical
    tile: np.ndarray
    group: np.ndarray
    has_neighbours: np.ndarray
    #: The mean intrinsic embedding of the cells that each one touches.
    neighbour_intrinsic: np.ndarray
    #: The part of each response direction that leaving the cell out of the fit would have removed.
    overfit: np.ndarray
    #: By modality: the cells that have it, and its plugin's covariates.
    observed: dict[str, np.ndarray]
    covariates: dict[str, np.ndarray]
    #: By modality: one fitted feature of each cell, or -1, and its value. No columns before version 3.
    witnesses: dict[str, np.ndarray]

    @property
    def keys(self) -> Keys:
        return self.record.settings.keys

    @property
    def held_out_treatment(self) -> np.ndarray:
        """The treatment as it would be had each cell been left out when its directions were learned."""
        treatment = self.treatment.copy()
        treatment[:, : self.overfit.shape[1]] -= self.overfit
        return treatment


def slot_name(name: str, fit_key: str | None) -> str:
    """Give the slot of one fit: with ``key_added="b"``, each ends in ``_b``."""
    if "/" in str(fit_key):
        raise InputError(f"key_added={fit_key!r} could not be saved. Choose one without a slash.")
    return f"{name}_{fit_key}" if fit_key else name


def effective_key(data: Data, fit_key: str | None) -> str | None:
    """Give the key of the fit that `fit_key` refers to."""
    return SPARE_KEY if not fit_key and _UNS not in data.uns and slot_name(_UNS, SPARE_KEY) in data.uns else fit_key


def record_slot(data: Data, fit_key: str | None) -> str:
    return slot_name(_UNS, effective_key(data, fit_key))


def users_embeddings(data: Data, spatial_key: str, fit_key: str | None) -> list[str]:
    """Give the slots of a fit's embeddings that hold the user's own values."""
    slots = [slot_name(name, fit_key) for name in _EMBEDDINGS]
    taken = [slot for slot in slots if not ownership.is_free(data, "obsm", slot)]
    if taken and not any(ownership.is_listed(data, "obsm", slot) for slot in slots) and _is_whole(data, fit_key):
        taken = []
    return [slot for slot in slots if slot in taken or slot == spatial_key]


def require_spared(data: Data, spatial_key: str, fit_key: str | None) -> None:
    modalities_of(data)  # refuses any other kind of object
    for slot in users_embeddings(data, spatial_key, fit_key):
        what = "the coordinates" if slot == spatial_key else "values of your own"
        raise InputError(
            f"The embedding {slot!r} would replace {what}. Move them to another slot of obsm, or pass "
            f"key_added={slot_name(fit_key, SPARE_KEY) if fit_key else SPARE_KEY!r}."
        )


def spare_key(data: Data, spatial_key: str) -> str | None:
    """Give the `key_added` of a fit that replaces nothing of the user's, and that later analyses will find."""
    if not users_embeddings(data, spatial_key, None):
        return None
    data.uns.pop(_UNS, None)  # of a fit whose embeddings were since replaced
    return SPARE_KEY


def _is_whole(data: Data, fit_key: str | None) -> bool:
    """Tell by the cell table alone, which outlasts ``anndata.concat``, that the embeddings are a fit's."""
    intrinsic, spatial, _, treatment, table = (data.obsm.get(slot_name(name, fit_key)) for name in _OBSM)
    if any(part is None or sparse.issparse(part) for part in (intrinsic, spatial, treatment, table)):
        return False
    checksums = _checksums(*(np.asarray(part, np.float32) for part in (intrinsic, spatial, treatment)))
    return np.allclose(checksums, np.asarray(table)[:, -2], atol=1e-3)


def has_record(data: Data, fit_key: str | None) -> bool:
    return record_slot(data, fit_key) in data.uns


def has_treatment(data: Data, fit_key: str | None) -> bool:
    return slot_name(_TREATMENT, effective_key(data, fit_key)) in data.obsm


def has_embeddings(data: Data) -> bool:
    return any(slot.startswith(_EMBEDDINGS[0]) for slot in data.obsm)


def fit_keys(data: Data) -> list[str | None]:
    """Give the `key_added` of each fit that has a record in the data, the default one first."""
    ours = (slot for slot in data.uns if slot == _UNS or str(slot).startswith(f"{_UNS}_"))
    records = (slot for slot in ours if isinstance(data.uns[slot], Mapping) and "json" in data.uns[slot])
    return [key or None for key in sorted(slot.removeprefix(_UNS)[1:] for slot in records)]


def slots_of_fits(data: Data) -> list[str]:
    """Give the obsm slots that mean nothing without the records of the data's fits."""
    return [*(slot_name(name, key) for key in fit_keys(data) for name in _OBSM), ownership.LEDGER]


def write_fit(
    data: Data,
    fit: StoredFit,
    graph: sparse.csr_matrix,
    representations: dict[str, dict[str, np.ndarray]],
    fit_key: str | None,
) -> None:
    """Write every slot, or none. `representations` go in the ``obsm`` of the modalities that they are under."""
    checksums = _checksums(fit.intrinsic, fit.spatial, fit.treatment)
    fit_id = zlib.crc32(checksums.tobytes()) % 2**24  # exact in float32
    columns = dict(_columns(fit)) | {"checksum": checksums, "fit_id": np.full(len(checksums), fit_id)}
    table = np.stack(list(columns.values()), axis=1, dtype=np.float32)
    labelled = {"library": fit.library, "batch": fit.batch, "label": fit.label}
    levels = {name: list(values.categories) for name, values in labelled.items()}
    record = RECORD.dump(fit.record) | {"columns": list(columns), "levels": levels, "fit_id": fit_id}
    text, arrays = pack(record)
    readable = {
        name: value for name, value in fit.record.settings.by_name().items() if isinstance(value, str | int | float)
    }
    entry = {"format_version": newest_version("annotation"), "params": readable, "json": text, "arrays": arrays}

    # Nothing above has touched the data, and nothing below can fail on its content.
    earlier = data.obsm.get(slot_name(_CELLS, fit_key))
    for name, values in zip(_EMBEDDINGS, (fit.intrinsic, fit.spatial, fit.niche), strict=True):
        ownership.write(data, "obsm", slot_name(name, fit_key), values)
    data.obsm[slot_name(_TREATMENT, fit_key)], data.obsm[slot_name(_CELLS, fit_key)] = fit.treatment, table
    if earlier is None or (earlier[:, -1] != fit_id).any():
        ownership.drop_dependents(data, slot_name(_UNS, fit_key), spared=set(vars(fit.keys).values()))
    data.obsp[slot_name(_OBSP, fit_key)] = graph
    data.uns[slot_name(_UNS, fit_key)] = entry
    for modality, named in representations.items():
        for name, values in named.items():
            adata, slot = pick_modality(data, modality), slot_name(name, fit_key)
            while not ownership.is_free(adata, "obsm", slot):
                slot = slot_name(slot, SPARE_KEY)
            if slot != slot_name(name, fit_key):
                logger.warning("obsm[%r] is your own, so the fit's is in obsm[%r].", slot_name(name, fit_key), slot)
            ownership.write(adata, "obsm", slot, values)


def read_fit(data: Data, fit_key: str | None = None) -> StoredFit:
    """Read and check what `write_fit` wrote."""
    fit_key = effective_key(data, fit_key)
    for slot in (slot_name(name, fit_key) for name in _OBSM):
        if slot not in data.obsm:
            raise _absent(f"obsm[{slot!r}]")
    stored = _read_newest(data, fit_key)
    intrinsic, spatial, niche, treatment, table = (np.asarray(stored["obsm"][name], np.float32) for name in _OBSM)
    record, names = RECORD.load(stored["record"]), stored["record"]["columns"]
    if (
        table.shape[1] != len(names)
        or (table[:, -1] != stored["record"]["fit_id"]).any()
        or not _is_whole(data, fit_key)
    ):
        raise InputError(
            "The embeddings and records in this object come from different fits, or were edited. Run smo.fit(data) or "
            "model.transform(data) on it again, after renaming any embedding that you edited (or simvi-mo run)."
        )

    def column(name: str, dtype: type) -> np.ndarray:
        return table[:, names.index(name)].astype(dtype)

    def labels(name: str) -> pd.Categorical:
        return pd.Categorical.from_codes(column(name, int), stored["record"]["levels"][name])

    def matrix(name: str) -> np.ndarray:
        own = [at for at, each in enumerate(names) if each.rpartition(":")[0] == name]
        return table[:, own[0] : own[-1] + 1] if own else table[:, :0]

    return StoredFit(
        record=record,
        intrinsic=intrinsic,
        spatial=spatial,
        niche=niche,
        own_niche=matrix("own_niche"),
        treatment=treatment,
        library=labels("library"),
        batch=labels("batch"),
        label=labels("label"),
        tile=column("tile", int),
        group=column("group", int),
        has_neighbours=column("has_neighbours", bool),
        neighbour_intrinsic=matrix("neighbour_intrinsic"),
        overfit=matrix("overfit"),
        observed={key: column(f"observed:{key}", bool) for key in record.modalities},
        covariates={key: matrix(f"covariate:{key}") for key in record.modalities},
        witnesses={key: matrix(f"witness:{key}") for key in record.modalities},
    )


def read_record(data: Data, fit_key: str | None = None) -> FitRecord:
    """Read the record alone, which holds even if the embeddings were edited."""
    return RECORD.load(_read_newest(data, effective_key(data, fit_key))["record"])


def read_graph(data: Data, fit_key: str | None = None) -> sparse.csr_matrix:
    """Give the matrix whose row i marks the neighbours of cell i."""
    return pairwise(data, slot_name(_OBSP, effective_key(data, fit_key)))


def _read_newest(data: Data, fit_key: str | None) -> dict[str, Any]:
    """Give the ``record`` and those ``obsm`` slots that are there, in the newest version of the format."""
    slot = slot_name(_UNS, fit_key)
    if slot not in data.uns:
        raise _absent(f"uns[{slot!r}]")
    entry = data.uns[slot]
    version = int(entry["format_version"])
    require_readable("annotation", version, f"uns[{slot!r}]")
    obsm = {name: data.obsm[slot_name(name, fit_key)] for name in _OBSM if slot_name(name, fit_key) in data.obsm}
    return migrate({"record": unpack(str(entry["json"]), entry.get("arrays", {})), "obsm": obsm}, "annotation", version)


def _columns(fit: StoredFit) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the columns of the cell table. It is one matrix, so that any tool keeps it whole in a subset."""

    def numbered(name: str, matrix: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        return ((f"{name}:{at}", values) for at, values in enumerate(matrix.T))

    yield from {"library": fit.library.codes, "batch": fit.batch.codes, "label": fit.label.codes}.items()
    yield from {"tile": fit.tile, "group": fit.group, "has_neighbours": fit.has_neighbours}.items()
    yield from numbered("neighbour_intrinsic", fit.neighbour_intrinsic)
    yield from numbered("overfit", fit.overfit)
    yield from numbered("own_niche", fit.own_niche)
    for key in fit.record.modalities:
        yield f"observed:{key}", fit.observed[key]
        yield from numbered(f"covariate:{key}", fit.covariates[key])
        yield from numbered(f"witness:{key}", fit.witnesses[key])


def _checksums(*embeddings: np.ndarray) -> np.ndarray:
    """Give a number per cell that changes if its embeddings are replaced."""
    return np.sum([part @ np.cos(np.arange(part.shape[1], dtype=np.float32)) for part in embeddings], axis=0)


def _absent(slot: str) -> InputError:
    return InputError(
        f"The data lack {slot}. Run smo.fit(data) or model.transform(data) on this object first, with the same "
        "key_added, or use the annotated file of simvi-mo run. For another tool's embeddings use smo.effects.estimate."
    )
