"""Lay new cells over a trained model: match modalities and features, and place unseen batches."""

from __future__ import annotations

from copy import copy
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

import numpy as np

from simvi_mo._utils.arrays import subsample
from simvi_mo.data import access
from simvi_mo.data.layout import Keys, Layout
from simvi_mo.data.measurements import Measurements
from simvi_mo.data.modalities import ModalityChoice, as_mapping
from simvi_mo.errors import InputError, not_found
from simvi_mo.fitting.cells import Prepared, network_cells
from simvi_mo.fitting.inputs import Source, encode
from simvi_mo.plugin.lifecycle import resolve

if TYPE_CHECKING:
    from simvi_mo.fitting.model import Model

MAX_ABSENT_FEATURES = 0.2


def prepare(
    model: Model, data: access.Data, choice: ModalityChoice, one_tissue: bool, given_keys: dict[str, str | None]
) -> Prepared:
    keys = _keys_for(model, data, given_keys)
    data_keys = _match_modalities(model, data, choice)
    sources = _sources(model, data, data_keys, choice)
    layout = Layout.read(data, keys, replace(model.config, one_tissue=one_tissue or model.config.one_tissue))
    encoded = encode(sources, model.compressions, list(model.modalities.values()), model.config)
    profiles = encoded.of_first(model.n_trained)

    n_absent = sum(int((source.measurements.columns < 0).sum()) for source in sources if source)
    layout.set_aside["fitted features that the data lack"] = n_absent
    offsets = []
    for code, name in enumerate(layout.batch.categories):
        # Absent features shift every cell, as a new batch does.
        if name in model.batches and not n_absent:
            offsets.append(model.identity.offsets[model.batches.index(name)])
        else:
            rows = subsample(np.flatnonzero(layout.batch.codes == code), 20_000, model.seed)
            offsets.append(model.identity.offset_of_new_batch(profiles[rows]))
    group = model.identity.correct_in_place(profiles, layout.batch.codes, np.array(offsets))
    return Prepared(keys, layout, encoded, network_cells(model, layout, encoded, group), data_keys)


def _keys_for(model: Model, data: access.Data, given: dict[str, str | None]) -> Keys:
    keys = asdict(model.keys)
    for name in given.keys() - keys.keys():
        raise not_found(name, "the keys", keys)
    # A single new section needs no such column. Several without one fail the check for a shared frame.
    for name in ("library_key", "batch_key", "labels_key"):
        if keys[name] and ":" not in keys[name] and keys[name] not in access.obs_keys(data):
            keys[name] = None
    keys |= given
    return Keys(**keys)


def _match_modalities(model: Model, data: access.Data, choice: ModalityChoice) -> dict[str, str]:
    available, trained = access.populated(data), list(model.modalities)[: model.n_trained]
    offered = as_mapping(data, choice) if isinstance(choice, dict) and "" not in available else available
    matched = {key: key for key in model.modalities if key in offered or key in available}
    if not matched and "" in (*available, *model.modalities):
        # An AnnData has no key, so go by its features.
        pairs = [(key, other) for key in model.modalities for other in available]
        shared = [available[other].var_names.isin(model.modalities[key].features).sum() for key, other in pairs]
        matched = dict([pairs[int(np.argmax(shared))]])
    if not any(key in matched for key in trained):
        raise InputError(f"The model was trained on {trained}, but the data hold {list(available)}. Use the same keys.")
    return matched


def _sources(model: Model, data: access.Data, data_keys: dict[str, str], choice: ModalityChoice) -> list[Source | None]:
    given = {} if choice is None else as_mapping(data, choice)
    sources: list[Source | None] = []
    for key, modality in model.modalities.items():
        if key not in data_keys:
            sources.append(None)
            continue
        if override := given.get(key) or given.get(data_keys[key]):
            modality = copy(modality)
            modality.layer = resolve(override).layer
        measurements = Measurements(key, access.pick_modality(data, data_keys[key]), modality)
        absent = [name for name, column in zip(modality.features, measurements.columns, strict=True) if column < 0]
        if len(absent) > MAX_ABSENT_FEATURES * len(modality.features):
            raise InputError(
                f"{len(absent)} of the {len(modality.features)} fitted features of {key or 'the model'} are absent, "
                f"such as {absent[:3]}. Use the same kind of names, or fit a model on the shared features."
            )
        _require_distinguishable(measurements)
        sources.append(Source(measurements, access.rows_in(data, data_keys[key])))
    return sources


def _require_distinguishable(measurements: Measurements) -> None:
    """Features that share a name are told apart by their order, which must then be the fitted one."""
    names, columns = measurements.adata.var_names, measurements.columns[measurements.columns >= 0]
    repeated = names[columns][names.duplicated(keep=False)[columns]]
    if len(repeated) and (np.diff(columns) < 0).any():
        raise InputError(
            f"Several features are named {repeated[0]!r}, and the features are not in the fitted order, so they cannot "
            "be matched. Restore the order, or give them unique names, such as gene IDs, before fitting."
        )
