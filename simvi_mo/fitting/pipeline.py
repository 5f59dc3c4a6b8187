"""`fit`: the stages in order."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch

from simvi_mo._utils.arrays import subsample
from simvi_mo.closed_form.anchor import anchor_of
from simvi_mo.closed_form.components import Compression, Profiles
from simvi_mo.closed_form.identity import Identity
from simvi_mo.closed_form.merging import groups_to_merge
from simvi_mo.closed_form.surroundings import STRONG_RESPONSE, Surroundings
from simvi_mo.config import Config, resolve_config
from simvi_mo.data import access
from simvi_mo.data.layout import Keys, Layout
from simvi_mo.data.limits import require_feasible
from simvi_mo.data.measurements import Measurements
from simvi_mo.data.modalities import ModalityChoice, choose_modalities, trained_keys
from simvi_mo.data.slots import Slots
from simvi_mo.errors import InputError, TrainingError
from simvi_mo.fitting import embedding
from simvi_mo.fitting.cells import Prepared, network_cells, strata_of
from simvi_mo.fitting.diagnosis import assess
from simvi_mo.fitting.inputs import Source, encode, load_targets, reads_components
from simvi_mo.fitting.model import Model
from simvi_mo.plugin.lifecycle import fit_modality
from simvi_mo.vae.distributed import pick_device, plain_torch
from simvi_mo.vae.plan import Plan
from simvi_mo.vae.training import Trainer


@plain_torch()
def fit(
    data: access.Data,
    modalities: ModalityChoice = None,
    *,
    spatial_key: str = "spatial",
    library_key: str | None = None,
    batch_key: str | None = None,
    labels_key: str | None = None,
    graph_key: str | None = None,
    preset: str = "default",
    config: Config | Mapping[str, Any] | None = None,
    key_added: str | None = None,
    seed: int = 0,
    device: str = "auto",
) -> Model:
    """Separate each cell's intrinsic state from what its surroundings do to it, and annotate `data` in place.

    Parameters
    ----------
    data
        A MuData, or an AnnData, which is RNA unless `modalities` says otherwise. It may be backed.
    modalities
        The keys to use, each with a plugin's name or an instance, as in
        ``{"gex": smo.modality("rna", layer="counts"), "adt": "protein"}``. By default all, matched by key.
    spatial_key
        The ``obsm`` slot of the coordinates.
    library_key
        The ``obs`` column that tells coordinate frames apart. No edge links two libraries.
    batch_key
        The ``obs`` column of technical batches. By default, the libraries.
    labels_key
        The ``obs`` column of known cell types, which guide the intrinsic embedding. It may have gaps.
    graph_key
        The ``obsp`` slot of your own graph, whose row i marks the neighbours of cell i.
    preset
        ``"default"``, or ``"paper"`` for the published model.
    config
        Any other setting.
    key_added
        A suffix for every slot, to keep several fits: ``"b"`` gives ``X_intrinsic_b``.
    seed
        The same seed gives the same result on the same CPU and thread count.
    device
        ``"auto"``, ``"cpu"`` or a CUDA device.

    Returns
    -------
    The model. On success, and only then, these are written:

    - ``obsm["X_intrinsic"]``, ``obsm["X_spatial"]`` and ``obsm["X_niche"]``
    - each plugin's representations, such as ``data["atac"].obsm["X_lsi"]``
    - ``obsp["simvi_mo_connectivities"]``, the graph
    - ``obsm["simvi_mo_treatment"]``, ``obsm["simvi_mo_cells"]`` and ``uns["simvi_mo"]``, for `spatial_effects`
    """
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise InputError(f"seed must be a whole number of at least 0, not {seed!r}.")
    Slots(key_added).require_spared(spatial_key)
    keys, chosen_device = Keys(spatial_key, library_key, batch_key, labels_key, graph_key), pick_device(device)
    model, prepared, sources = prepare_fit(data, modalities, keys, preset, resolve_config(preset, config), int(seed))
    trainer = make_trainer(model, prepared, sources, chosen_device)
    try:
        trainer.run()
    except TrainingError as error:
        error.model = model
        raise
    model.history = pd.DataFrame(trainer.history)
    embeddings = embedding.embed(model, prepared, chosen_device)
    model.checks = assess(model, prepared, trainer, embeddings[0])
    # Freed before the niche embedding, which is the other peak in memory.
    prepared.cells.targets.clear()
    prepared.cells.anchor = prepared.cells.anchor[:, :0].copy()
    embedding.annotate(model, data, prepared, embeddings, key_added)
    return model


def prepare_fit(
    data: access.Data, choice: ModalityChoice, keys: Keys, preset: str, config: Config, seed: int
) -> tuple[Model, Prepared, list[Source]]:
    """Check the input and run the closed-form stage, giving an untrained model."""
    chosen = choose_modalities(data, choice, preset)
    trained = trained_keys(chosen, choice, preset)
    chosen = {key: chosen[key] for key in trained} | chosen
    sources = []
    for key, modality in chosen.items():
        modality.features, modality.state = [], {}
        sources.append(Source(Measurements(key, access.pick_modality(data, key), modality), access.rows_in(data, key)))
    _require_shared_cells(sources)
    require_feasible(
        data.n_obs, [(s.measurements, reads_components(s.measurements.modality, config)) for s in sources], config
    )
    for source in sources:
        with source.measurements.named_errors():
            source.measurements.modality.validate(next(source.measurements.chunks())[1])
    layout = Layout.read(data, keys, config)

    compressions = [_learn_preprocessing(source, layout, config, seed) for source in sources]
    encoded = encode(list(sources), compressions, list(chosen.values()), config)
    profiles = encoded.of_first(len(trained))
    variance = np.concatenate([compression.variance for compression in compressions[: len(trained)]])
    identity, surroundings, group = _separate(profiles, variance, layout, config, seed)

    batches, labels = list(layout.batch.categories), list(layout.label.categories)
    model = Model(
        chosen, len(trained), keys, preset, config, seed, batches, labels, compressions, identity, surroundings
    )
    cells = network_cells(model, layout, encoded, group)
    if config.anchor_weight:
        strong = cells.response[:, surroundings.strength > STRONG_RESPONSE]
        cells.anchor = anchor_of(profiles, identity.centroids, group, strong, variance, config.n_intrinsic, seed)
    data_keys = {key: key if key in access.modalities_of(data) else "" for key in chosen}  # an AnnData has no key
    return model, Prepared(keys, layout, encoded, cells, data_keys), sources[: len(trained)]


def make_trainer(model: Model, prepared: Prepared, sources: list[Source], device: torch.device) -> Trainer:
    cells = prepared.cells
    values_per_cell = 0.0
    for source, seen in zip(sources, cells.observed.T, strict=True):
        probe = load_targets(source, np.flatnonzero(seen)[:200])
        values_per_cell += sum(matrix.size / matrix.shape[0] for matrix in probe.matrices.values())
    plan = Plan.make(prepared.layout.tile, cells.observed.sum(1) > 0, values_per_cell, model.config, model.seed)
    for source, seen in zip(sources, cells.observed.T, strict=True):
        cells.targets.append(load_targets(source, plan.loaded_cells[seen[plan.loaded_cells]]))
    weights = {source.measurements.key or "X": source.measurements.modality.loss_weight for source in sources}
    return Trainer(model.network, cells, plan, weights, device)


def _separate(
    profiles: Profiles, variance: np.ndarray, layout: Layout, config: Config, seed: int
) -> tuple[Identity, Surroundings, np.ndarray]:
    """Find the identity groups and the directions of the surroundings, and correct `profiles` for batch and depth."""
    identity = Identity.fit(profiles, layout.batch.codes, variance, config.group_resolution, seed)
    group = identity.correct_in_place(profiles, layout.batch.codes, identity.offsets)
    rows = subsample(np.flatnonzero(profiles.observed.any(1)), 100_000, seed)
    while True:
        strata, centroids = strata_of(layout, group), identity.centroids
        surroundings = Surroundings.fit(profiles, group, strata, centroids, variance, layout.neighbours, seed)
        strong = np.flatnonzero(surroundings.strength > STRONG_RESPONSE)
        treatment = surroundings.treatment(profiles, group, layout.neighbours)[np.ix_(rows, strong)]
        parent = groups_to_merge(profiles.scores[rows], treatment, group[rows], identity.families())
        if parent.max() + 1 == len(centroids):
            return identity, surroundings, group
        identity = identity.merged(parent)
        group = identity.groups(profiles)


def _learn_preprocessing(source: Source, layout: Layout, config: Config, seed: int) -> Compression:
    measurements, modality = source.measurements, source.measurements.modality
    with measurements.named_errors():
        sample = measurements.sample(source.rows[source.rows >= 0], seed)
        fit_modality(modality, sample, seed)
        inputs, covariates = modality.encoder_input(sample), modality.covariates(sample)
        if not np.isfinite(inputs.sum() + covariates.sum()):
            raise InputError(
                "The plugin's encoder input or covariates are not finite. Check the values, or the plugin."
            )
        n_unseen = sample.n_vars - np.count_nonzero(modality.matrix(sample).getnnz(0))
        layout.set_aside[f"all-zero features in {measurements.key or 'X'}"] = n_unseen
        return Compression.fit(inputs, covariates, config.n_components, seed)


def _require_shared_cells(sources: list[Source]) -> None:
    present = np.column_stack([source.rows >= 0 for source in sources])
    for source, own in zip(sources, present.T, strict=True):
        if len(sources) > 1 and present[own].sum(1).max(initial=0) < 2:
            raise InputError(
                f"Modality {source.measurements.key!r} has no barcode in common with the others: its own are like "
                f"{list(source.measurements.adata.obs_names[:2])}. Use the same prefixes and suffixes in all, then "
                "rebuild the MuData."
            )
