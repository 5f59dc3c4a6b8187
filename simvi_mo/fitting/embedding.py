"""Run the trained network over all cells, tile by tile, and write the result."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
from scipy import sparse

from simvi_mo._utils.arrays import chunks
from simvi_mo._utils.progress import logger, progress
from simvi_mo.closed_form.niche import NicheSpace
from simvi_mo.data.access import Data
from simvi_mo.data.annotation import Annotation, write_annotation
from simvi_mo.data.graph import SHELLS, Neighbours
from simvi_mo.fitting.cells import Prepared
from simvi_mo.plugin import lifecycle
from simvi_mo.version import __version__

if TYPE_CHECKING:
    from simvi_mo.fitting.model import Model

Embeddings = tuple[np.ndarray, np.ndarray]


def embed(model: Model, prepared: Prepared, device: torch.device, size: int = 4096) -> Embeddings:
    """Give the intrinsic and spatial posterior means."""
    n_cells = len(prepared.layout.tile)
    intrinsic = np.empty((n_cells, model.config.n_intrinsic), np.float32)
    spatial = np.empty((n_cells, model.config.n_spatial), np.float32)
    for rows, z, s, _ in _passes(model, prepared, device, size):
        intrinsic[rows], spatial[rows] = z, s
    return intrinsic, spatial


def attention_matrix(model: Model, prepared: Prepared, device: torch.device) -> sparse.csr_matrix:
    matrix = prepared.cells.graph.copy()
    for rows, _, _, weights in _passes(model, prepared, device, 4096):
        rank = np.arange(weights.shape[1])
        present = rank < (matrix.indptr[rows + 1] - matrix.indptr[rows])[:, None]
        matrix.data[(matrix.indptr[rows, None] + rank)[present]] = weights[present]
    return matrix


def _passes(model: Model, prepared: Prepared, device: torch.device, size: int) -> Iterator[tuple[np.ndarray, ...]]:
    network, cells = model.network.to(device).eval(), replace(prepared.cells, targets=[])
    order = np.argsort(prepared.layout.tile, kind="stable")
    for part in progress(list(chunks(len(order), size)), "embedding", show=model.config.progress):
        with torch.no_grad():
            intrinsic, spatial, weights = network.encode(cells.assemble(order[part], device))
        yield order[part], intrinsic.mean.cpu().numpy(), spatial.mean.cpu().numpy(), weights.cpu().numpy()


def annotate(model: Model, data: Data, prepared: Prepared, embeddings: Embeddings, key_added: str | None) -> None:
    layout, encoded, group = prepared.layout, prepared.encoded, prepared.cells.group
    if model.niche_space is None:
        model.niche_space = NicheSpace.fit(*embeddings, layout.neighbours, model.seed)
    niche = model.niche_space.embed(*embeddings, layout.neighbours, layout.xy)
    columns = {"library": layout.library, "batch": layout.batch, "label": layout.label, "tile": layout.tile}
    columns |= {"group": group, "has_neighbours": layout.neighbours.nearest[:, 0] >= 0}
    touching = np.vstack([_touching(layout.neighbours, rows) @ embeddings[0] for rows in chunks(len(group))])
    columns |= {f"neighbour_intrinsic:{at}": values for at, values in enumerate(touching.T)}
    overfit = model.surroundings.overfit(encoded.of_first(model.n_trained), group)
    columns |= {f"overfit:{at}": values for at, values in enumerate(overfit.T)}
    descriptions, representations = {}, {}
    for index, (key, modality) in enumerate(model.modalities.items()):
        if key in prepared.data_keys:
            name = prepared.data_keys[key]
            descriptions[name], representations[name] = lifecycle.describe(modality), encoded.representations[index]
            columns[f"observed:{name}"] = observed = encoded.profiles.observed[:, index]
            columns |= {f"covariate:{name}:{at}": values for at, values in enumerate(encoded.covariates[index].T)}
            layout.set_aside[f"cells empty or absent in {name or 'X'}"] = int((~observed).sum())
    set_aside = {reason: count for reason, count in layout.set_aside.items() if count}
    if set_aside:
        logger.warning("Set aside: %s.", "; ".join(f"{count:,} {reason}" for reason, count in set_aside.items()))

    settings = {"preset": model.preset, "seed": model.seed, "version": __version__}
    record = {
        "params": asdict(prepared.keys) | settings | replace(model.config, checkpoint=None).as_dict(),
        "modalities": descriptions,
        "families": model.identity.families(),
        "n_trained": model.n_trained,
        "inflation": model.surroundings.inflation,
        "set_aside": set_aside,
        "history": model.history.to_dict("list"),
        "diagnostics": model.checks,
    }
    annotation = Annotation(*embeddings, niche, prepared.cells.treatment, pd.DataFrame(columns, copy=False), record)
    write_annotation(data, annotation, layout.neighbours.graph, representations, key_added)
    model.set_aside = model.set_aside or set_aside


def _touching(neighbours: Neighbours, rows: slice) -> sparse.csr_matrix:
    # Nested means, so that the nearest cells, which spill over most, weigh most.
    return sum(neighbours.mean_operator(rows, 0, size) for size in (2, 4, SHELLS[0])) / 3
