"""Measure the numbers in `Diagnostics`, on held-out tiles and a sample of cells."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from simvi_mo._utils.arrays import demean, indicator, regress, shuffle_within, subsample
from simvi_mo._utils.clustering import nearest_neighbours
from simvi_mo.diagnostics import Diagnostics
from simvi_mo.fitting.cells import PreparedCells
from simvi_mo.fitting.model import Model
from simvi_mo.vae.training import Trainer


class HeldOutGain(NamedTuple):
    nats_per_cell: float
    z: float


def diagnose(
    model: Model, prepared: PreparedCells, intrinsic: np.ndarray, gain: HeldOutGain, device: torch.device
) -> Diagnostics:
    cells = prepared.cells
    measured = np.flatnonzero(cells.observed.any(1))
    many, few = subsample(measured, 50_000, model.seed), subsample(measured, 2000, model.seed)
    return Diagnostics(
        late_gain=_late_gain(model.history["validation"].fillna(model.history["training"]).to_numpy()),
        surroundings_gain=gain.nats_per_cell,
        surroundings_z=gain.z,
        n_directions=cells.response.shape[1],
        leak=_leak(intrinsic[many], cells.response[many], prepared.layout.strata(cells.group)[many]),
        batch_mixing=_batch_mixing(intrinsic[few], cells.batch[few], cells.group[few]),
        modality_shares=_modality_shares(model, prepared, few, device),
    )


def _late_gain(loss: np.ndarray) -> float:
    # The floor keeps a loss that was flat from the start from looking unfinished.
    return float((loss[-3] - loss[-1]) / max(loss[0] - loss.min(), 0.01 * abs(loss[0]))) if len(loss) > 3 else 1.0


@torch.no_grad()
def gain_from_surroundings(trainer: Trainer) -> HeldOutGain:
    """Measure how much better its own surroundings predict a held-out cell than those of another of its group."""
    tiles, network = trainer.plan.validation_tiles, trainer.network
    if len(tiles) < 3:
        return HeldOutGain(np.nan, np.nan)
    rows = np.concatenate(tiles)
    batch = trainer.cells.assemble(rows, trainer.device)
    intrinsic, spatial, _ = network.encode(batch)
    partner = shuffle_within(trainer.cells.group[rows], 0)
    own, swapped = (network.log_likelihoods(batch, intrinsic.mean, s) for s in (spatial.mean, spatial.mean[partner]))
    gains = (own - swapped).sum(1).cpu().numpy()
    by_tile = np.array([part.mean() for part in np.split(gains, np.cumsum([len(tile) for tile in tiles])[:-1])])
    z = by_tile.mean() * np.sqrt(len(tiles)) / max(by_tile.std(ddof=1), 1e-12)
    return HeldOutGain(float(gains.mean()), float(z))


def _leak(intrinsic: np.ndarray, response: np.ndarray, strata: np.ndarray) -> float:
    if not response.shape[1]:
        return np.nan
    intrinsic = demean(intrinsic, strata)
    unexplained = np.mean((response - intrinsic @ regress(intrinsic, response)).var(0) / response.var(0))
    return float(max(1 - unexplained * len(strata) / max(len(strata) - intrinsic.shape[1], 1), 0))


def _batch_mixing(intrinsic: np.ndarray, batch: np.ndarray, group: np.ndarray) -> float:
    counts = (indicator(group).T @ indicator(batch)).toarray()
    expected = np.mean(1 - counts[group, batch] / counts.sum(1)[group])
    if len(np.unique(batch)) < 2:
        return np.nan
    return float(np.mean(batch[nearest_neighbours(intrinsic, 15)] != batch[:, None]) / max(expected, 0.05))


@torch.no_grad()
def _modality_shares(
    model: Model, prepared: PreparedCells, rows: np.ndarray, device: torch.device
) -> dict[str, dict[str, float]]:
    names = [key or "X" for key in model.modalities][: model.n_trained]
    cells, components = prepared.cells, prepared.inputs.components
    changes = np.ones((len(names), 2))
    if len(names) > 1:
        whole = model.network.encode(cells.assemble(rows, device))[:2]
        for index in range(len(names)):
            observed = cells.observed & (np.arange(len(names)) != index)
            treatment = model.surroundings.treatment(
                replace(components, observed=observed), cells.group, prepared.layout.neighbours
            )
            without = model.network.encode(
                replace(cells, observed=observed, treatment=treatment).assemble(rows, device)
            )
            changes[index] = [(a.mean - b.mean).square().mean().item() for a, b in zip(whole, without[:2], strict=True)]
    shares = changes / np.maximum(changes.sum(0), 1e-12)
    return {
        slot: dict(zip(names, shares[:, at].tolist(), strict=True))
        for at, slot in enumerate(["X_intrinsic", "X_spatial"])
    }
