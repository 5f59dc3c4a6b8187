"""A decoder's expected values, for cells in their own or in average surroundings."""

from __future__ import annotations

from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
import psutil
import torch

from simvi_mo._utils.arrays import chunks, level_means
from simvi_mo._utils.lookup import positions
from simvi_mo._utils.matrices import Matrix
from simvi_mo.errors import InputError, not_found
from simvi_mo.fitting.cells import PreparedCells
from simvi_mo.fitting.embedding import embed
from simvi_mo.fitting.parts import TrainedParts
from simvi_mo.fitting.sources import Source
from simvi_mo.plugin.lifecycle import describe
from simvi_mo.vae.batches import as_tensor

Where = Literal["observed", "average"]
#: Values that are decoded at once: 80 MB.
_VALUES_PER_PASS = 20_000_000


def predicted_key(model: TrainedParts, modality: str | None, surroundings: Where) -> str:
    """Check what was asked of `Model.predict`, and give the key of the modality."""
    if surroundings not in get_args(Where):
        raise not_found(surroundings, "the choices of surroundings", get_args(Where))
    keys = list(model.modalities)
    trained = keys[: model.n_trained]
    if modality is None and len(trained) > 1:
        raise InputError(f"Say which modality to predict: one of {trained}.")
    # An AnnData has no key, so its modality goes by the name of its plugin.
    if modality is None or (keys == [""] and modality in ("X", describe(model.modalities[""])["name"])):
        return trained[0]
    if modality not in keys:
        raise not_found(modality, "the model's modalities", [key or "X" for key in keys])
    if modality not in trained:
        raise InputError(f"{modality!r} did not train this model, so it has no decoder. Name it in fit's modalities.")
    return modality


@torch.no_grad()
def expected_values(
    model: TrainedParts,
    prepared: PreparedCells,
    key: str,
    source: Source | None,
    surroundings: Where,
    features: Any,
    device: torch.device,
) -> pd.DataFrame:
    """Give cells × features, with numbered rows. `source` is None where the data lack the modality."""
    modality, index, cells = model.modalities[key], list(model.modalities).index(key), prepared.cells
    intrinsic, spatial = embed(model.network, prepared, device)
    if surroundings == "average":
        strata = prepared.layout.strata(cells.group)
        placed = np.where(prepared.layout.neighbours.nearest[:, 0] >= 0, strata, -1)
        spatial = level_means(spatial, placed, strata.max() + 1)[strata]
    typical = _typical_target(source, cells.observed[:, index], cells.covariates[index])

    def decode(rows: slice) -> np.ndarray:
        z, s, batch = (torch.tensor(each[rows], device=device) for each in (intrinsic, spatial, cells.batch))
        # Covariates are standardised, so leaving them out stands for a cell of typical depth.
        hidden = model.network.activation(model.network.shared_hidden(z, s, batch.long()))
        target = {
            name: as_tensor(matrix[np.zeros(len(hidden), int)], modality.sparse_targets).to(device)
            for name, matrix in typical.items()
        }
        return modality.expected(model.network.decoders[index], hidden, target)

    names = pd.Index(modality.features)
    modelled, columns = np.isfinite(decode(slice(0, 1))[0]), positions(names, features, "features")
    if features is not None and not modelled[columns].all():
        raise InputError(
            f"{names[columns[~modelled[columns]][0]]!r} did not train the model, so it has no prediction. Leave it "
            "out, or fit on all features, as with smo.modality('rna', n_top_genes=None)."
        )
    columns = columns[modelled[columns]]
    if (needed := 4 * len(spatial) * len(columns)) > psutil.virtual_memory().total / 2:
        raise InputError(f"All these values would take {needed / 2**30:,.0f} GB. Choose fewer with features=.")
    values = np.empty((len(spatial), len(columns)), np.float32)
    for rows in chunks(len(values), max(_VALUES_PER_PASS // len(names), 1)):
        values[rows] = decode(rows)[:, columns]
    values[~cells.observed.any(1)] = np.nan
    return pd.DataFrame(values, columns=names[columns], copy=False)


def _typical_target(source: Source | None, observed: np.ndarray, covariates: np.ndarray) -> dict[str, Matrix]:
    """Give the target of the measured cell whose covariates are nearest to the mean, if there is one."""
    if source is None or not observed.any():
        return {}
    cell = np.where(observed, np.square(covariates).sum(1), np.inf).argmin()
    return source.measurements.modality.target(source.measurements.read(source.rows[[cell]]))
