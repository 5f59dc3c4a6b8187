"""Gather what later analyses need of a fit, and write it to the data."""

from dataclasses import dataclass

import numpy as np

from simvi_mo._utils.progress import logger
from simvi_mo.closed_form.niche import CellDescriptions, NicheSpace
from simvi_mo.closed_form.pooling import pool
from simvi_mo.data.access import Data, pick_modality, rows_in
from simvi_mo.data.measurements import Measurements
from simvi_mo.data.record import FitRecord, Settings
from simvi_mo.data.slots import StoredFit, write_fit
from simvi_mo.fitting.cells import PreparedCells
from simvi_mo.fitting.embedding import Embeddings
from simvi_mo.fitting.parts import TrainedParts
from simvi_mo.plugin.lifecycle import PluginDescription, describe


@dataclass(frozen=True, eq=False)
class WholeCohort:
    """What the files of a cohort must have in common, though each is annotated alone. See `FitRecord`."""

    n_cells: int
    joined_groups: np.ndarray
    widened: dict[str, PluginDescription]


def annotate(
    data: Data,
    model: TrainedParts,
    prepared: PreparedCells,
    embeddings: Embeddings,
    key_added: str | None,
    whole: WholeCohort | None = None,
) -> None:
    whole = whole or WholeCohort(data.n_obs, np.zeros(0, int), {})
    layout, cells, outputs = prepared.layout, prepared.cells, prepared.inputs.outputs
    # A model whose training failed has no niche axes of its own.
    niche_space = model.niche_space or fit_niche_space(model, prepared, embeddings)
    own_niche = niche_space.own_axes(_descriptions(model, prepared, embeddings))
    fit = StoredFit(
        record=_record(data, model, prepared, niche_space.scale, whole),
        intrinsic=embeddings.intrinsic,
        spatial=embeddings.spatial,
        niche=pool(own_niche, layout.neighbours, layout.xy, niche_space.scale),
        own_niche=own_niche,
        treatment=cells.treatment,
        library=layout.library,
        batch=layout.batch,
        label=layout.label,
        tile=layout.tile,
        group=cells.group,
        has_neighbours=layout.neighbours.nearest[:, 0] >= 0,
        neighbour_intrinsic=layout.neighbours.touching_mean(embeddings.intrinsic),
        overfit=model.surroundings.overfit(prepared.inputs.components, cells.group, whole.n_cells),
        observed={key: output.observed for key, output in outputs.items()},
        covariates={key: output.covariates for key, output in outputs.items()},
        witnesses={key: output.witnesses for key, output in outputs.items()},
    )
    if set_aside := fit.record.set_aside:
        logger.warning("Set aside: %s.", "; ".join(f"{count:,} {reason}" for reason, count in set_aside.items()))
    representations = {key: output.representations for key, output in outputs.items()}
    write_fit(data, fit, layout.neighbours.graph, representations, key_added)


def fit_niche_space(model: TrainedParts, prepared: PreparedCells, embeddings: Embeddings) -> NicheSpace:
    layout = prepared.layout
    return NicheSpace.fit(_descriptions(model, prepared, embeddings), layout.neighbours, layout.xy, model.seed)


def _descriptions(model: TrainedParts, prepared: PreparedCells, embeddings: Embeddings) -> CellDescriptions:
    components, typical = prepared.inputs.components, model.identity.centroids
    return CellDescriptions(components, typical, prepared.cells.group, embeddings.intrinsic)


def _record(
    data: Data, model: TrainedParts, prepared: PreparedCells, niche_scale: float, whole: WholeCohort
) -> FitRecord:
    group, richest, widened = prepared.cells.group, {}, {}
    for key, output in prepared.inputs.outputs.items():
        measurements = Measurements(key, pick_modality(data, key), output.modality)
        richest[key] = measurements.richest_level(np.where(output.observed, rows_in(data, key), -1), group)
        if len(measurements.partial):
            widened[key] = describe(measurements.widened(whole.widened.get(key)).modality)
    return FitRecord(
        settings=Settings(prepared.layout.keys, model.preset, model.config, model.seed),
        # As they read these data, which may keep their counts in another layer than the model's own did.
        modalities={key: describe(output.modality) for key, output in prepared.inputs.outputs.items()},
        n_trained=model.n_trained,
        overlap_sets=model.identity.overlap_sets(),
        inflation=model.surroundings.inflation,
        niche_scale=niche_scale,
        richest_groups=richest,
        group_shares=np.bincount(group) / len(group),
        joined_groups=whole.joined_groups,
        widened=widened,
        set_aside=prepared.set_aside,
        history=model.history,
        diagnostics=model.checks,
    )
