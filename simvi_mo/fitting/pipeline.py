"""`fit`: the stages in order. Each gives something new, and only the last one writes to the data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from simvi_mo._utils.threads import serial_blas
from simvi_mo._utils.torch_defaults import plain_torch
from simvi_mo.closed_form.identity import Identity
from simvi_mo.closed_form.separation import separate
from simvi_mo.config import Config, resolve_config
from simvi_mo.data import access
from simvi_mo.data.layout import Layout
from simvi_mo.data.modalities import ModalityChoice
from simvi_mo.data.record import Keys, Settings
from simvi_mo.data.slots import require_spared
from simvi_mo.data.spatialdata import placed_table
from simvi_mo.errors import InputError
from simvi_mo.fitting.annotation import annotate, fit_niche_space
from simvi_mo.fitting.cells import gather_cells
from simvi_mo.fitting.diagnosis import diagnose
from simvi_mo.fitting.embedding import embed
from simvi_mo.fitting.inputs import read_inputs
from simvi_mo.fitting.model import Model
from simvi_mo.fitting.parts import closed_form_parts
from simvi_mo.fitting.sources import choose_sources, learn_preprocessing
from simvi_mo.fitting.training import train
from simvi_mo.vae.distributed import pick_device


@plain_torch()
@serial_blas()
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
        A MuData, or an AnnData, which is RNA unless `modalities` or its ``var`` says otherwise. It may be backed. Of a
        SpatialData object, the only table is used, or the one named as in ``modalities={"table": "rna"}``.
    modalities
        The keys to use, each with a plugin's name or an instance, as in
        ``{"gex": smo.modality("rna", layer="counts"), "adt": "protein"}``. By default all, matched by key.
    spatial_key
        The ``obsm`` slot of the coordinates.
    library_key
        The ``obs`` column that tells coordinate frames apart. No edge links two libraries. By default, the samples of
        `io.read_samples`.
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
        A suffix for every slot, to keep several fits: ``"b"`` gives ``X_intrinsic_b``. It is needed if an embedding's
        slot holds values of your own.
    seed
        The same seed gives the same result on the same CPU and thread count.
    device
        ``"auto"``, ``"cpu"`` or a CUDA device.

    Returns
    -------
    The `Model`. On success, and only then, these are written, and the niches of an earlier fit are removed:

    ``obsm["X_intrinsic"]`` : float32, cells × n_intrinsic
        What each cell is: the posterior mean of its intrinsic state. Like the next two, it has no unit.
    ``obsm["X_spatial"]`` : float32, cells × n_spatial
        What its surroundings do to it: the posterior mean of its spatial state.
    ``obsm["X_niche"]`` : float32, cells × axes
        The region that it lies in, as axes for `tl.niches` to cluster.
    Each plugin's representations
        Such as ``data["atac"].obsm["X_lsi"]``, or ``"X_lsi_simvi_mo"`` beside your own.
    ``obsp["simvi_mo_connectivities"]`` : sparse, cells × cells
        The graph. Row i marks the neighbours of cell i.
    ``obsm["simvi_mo_treatment"]``, ``obsm["simvi_mo_cells"]``, ``uns["simvi_mo"]``
        What `spatial_effects` needs of the fit.
    ``obsm["written_by_simvi_mo"]``, ``uns["written_by_simvi_mo"]``
        The record that tells our slots from yours.

    Examples
    --------
    >>> rna_model = smo.fit(mdata, {"rna": "rna"}, library_key="section", config={"epochs": 2}, key_added="rna")
    >>> mdata.obsm["X_intrinsic_rna"].shape
    (800, 20)
    """
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise InputError(f"seed must be a whole number of at least 0, not {seed!r}.")
    chosen_device, chosen_config = pick_device(device), resolve_config(preset, config)
    with placed_table(data, modalities, spatial_key) as (table, slot):
        require_spared(table, slot, key_added)
        keys = Keys(slot, library_key or access.default_library_key(table), batch_key, labels_key, graph_key)
        return _run_stages(
            table, modalities, Settings(keys, preset, chosen_config, int(seed)), key_added, chosen_device
        )


def _run_stages(
    data: access.Data, modalities: ModalityChoice, settings: Settings, key_added: str | None, device: torch.device
) -> Model:
    sources, n_trained = choose_sources(data, modalities, settings)
    layout = Layout.read(data, settings.keys, settings.config)
    sources, preprocessing = learn_preprocessing(sources, n_trained, settings)
    inputs = read_inputs(sources, preprocessing, settings.config)
    identity = Identity.fit(inputs.components, layout.batch.codes, settings.config.group_resolution, settings.seed)
    inputs = inputs.corrected(identity, layout.batch.codes, identity.offsets)
    separation = separate(inputs.components, identity, layout, settings.seed)
    closed_form = closed_form_parts(settings, layout, preprocessing, separation)

    prepared = gather_cells(closed_form, layout, inputs, separation.group, separation.treatment)
    model, held_out_gain = train(closed_form, prepared, sources, device)
    embeddings = embed(model.network, prepared, device)
    checks = diagnose(model, prepared, embeddings.intrinsic, held_out_gain, device)
    niche_space = fit_niche_space(model, prepared, embeddings)
    model = replace(model, checks=checks, niche_space=niche_space, set_aside=prepared.set_aside)
    annotate(data, model, prepared, embeddings, key_added)
    return model
