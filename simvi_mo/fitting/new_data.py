"""Lay new cells over a trained model: match modalities and features, and place unseen batches."""

from __future__ import annotations

from copy import copy
from dataclasses import asdict, replace

import numpy as np

from simvi_mo._utils.arrays import subsample
from simvi_mo.closed_form.components import ComponentScores
from simvi_mo.data import access
from simvi_mo.data.layout import Layout
from simvi_mo.data.measurements import Measurements
from simvi_mo.data.modalities import ModalityChoice, as_mapping
from simvi_mo.data.record import Keys
from simvi_mo.errors import InputError, not_found
from simvi_mo.fitting.cells import PreparedCells, gather_cells
from simvi_mo.fitting.inputs import read_inputs
from simvi_mo.fitting.parts import ClosedFormParts
from simvi_mo.fitting.sources import Source
from simvi_mo.plugin.lifecycle import resolve

MAX_ABSENT_FEATURES = 0.2


def prepare_new_cells(
    model: ClosedFormParts,
    data: access.Data,
    sources: dict[str, Source],
    one_tissue: bool,
    given_keys: dict[str, str | None],
) -> PreparedCells:
    """Apply the stages of `fit` that come before training, with what the model learned in them."""
    keys = _keys_for(model, data, given_keys)
    layout = Layout.read(data, keys, replace(model.config, one_tissue=one_tissue or model.config.one_tissue))
    inputs = read_inputs(sources, model, model.config)
    offsets = _batch_offsets(model, sources, layout, inputs.components)
    inputs = inputs.corrected(model.identity, layout.batch.codes, offsets)
    group = model.identity.groups(inputs.components)
    treatment = model.surroundings.treatment(inputs.components, group, layout.neighbours)
    return gather_cells(model, layout, inputs, group, treatment)


def _batch_offsets(
    model: ClosedFormParts, sources: dict[str, Source], layout: Layout, components: ComponentScores
) -> np.ndarray:
    # Absent features shift every cell, as a new batch does.
    complete = all((source.measurements.columns >= 0).all() for source in sources.values())
    offsets = []
    for code, name in enumerate(layout.batch.categories):
        if name in model.batches and complete:
            offsets.append(model.identity.offsets[model.batches.index(name)])
        else:
            rows = subsample(np.flatnonzero(layout.batch.codes == code), 20_000, model.seed)
            offsets.append(model.identity.offset_of_new_batch(components[rows]))
    return np.array(offsets)


def _keys_for(model: ClosedFormParts, data: access.Data, given: dict[str, str | None]) -> Keys:
    keys = asdict(model.keys)
    for name in given.keys() - keys.keys():
        raise not_found(name, "the keys", keys)
    # A single new section needs no such column. Several without one fail the check for a shared frame.
    for name in ("library_key", "batch_key", "labels_key"):
        if keys[name] and ":" not in keys[name] and keys[name] not in access.obs_keys(data):
            keys[name] = None
    keys["library_key"] = keys["library_key"] or access.default_library_key(data)
    keys |= given
    return Keys(**keys)


def _match_modalities(model: ClosedFormParts, data: access.Data, choice: ModalityChoice) -> dict[str, str]:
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


def match_sources(model: ClosedFormParts, data: access.Data, choice: ModalityChoice) -> dict[str, Source]:
    """Give those of the model's modalities that the data hold, with the features in the fitted order."""
    data_keys = _match_modalities(model, data, choice)
    given = {} if choice is None else as_mapping(data, choice)
    sources = {}
    for key, data_key in data_keys.items():
        modality = model.modalities[key]
        if override := given.get(key) or given.get(data_key):
            modality = copy(modality)
            modality.layer = resolve(override).layer
        measurements = Measurements(key, access.pick_modality(data, data_key), modality)
        absent = [name for name, column in zip(modality.features, measurements.columns, strict=True) if column < 0]
        if len(absent) > MAX_ABSENT_FEATURES * len(modality.features):
            raise InputError(
                f"{len(absent)} of the {len(modality.features)} fitted features of {key or 'the model'} are absent, "
                f"such as {absent[:3]}. Use the same kind of names, or fit a model on the shared features."
            )
        _require_distinguishable(measurements)
        set_aside = {"fitted features that the data lack": len(absent)}
        sources[key] = Source(measurements, access.rows_in(data, data_key), data_key, set_aside)
    return sources


def _require_distinguishable(measurements: Measurements) -> None:
    """Features that share a name are told apart by their order, which must then be the fitted one."""
    names, columns = measurements.var.index, measurements.columns[measurements.columns >= 0]
    repeated = names[columns][names.duplicated(keep=False)[columns]]
    if len(repeated) and (np.diff(columns) < 0).any():
        raise InputError(
            f"Several features are named {repeated[0]!r}, and the features are not in the fitted order, so they cannot "
            "be matched. Restore the order, or give them unique names, such as gene IDs, before fitting."
        )
