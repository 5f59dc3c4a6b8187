"""What a cell's surroundings are: both embeddings, pooled over its neighbourhood without blurring borders."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from scipy.linalg import block_diag
from scipy.special import softmax

from simvi_mo._utils.arrays import chunks, fix_signs, gram, subsample, whitener
from simvi_mo._utils.clustering import k_means
from simvi_mo.data.graph import SHELLS, Neighbours

_FITTED_CELLS, _MAX_STATES, _N_AXES, _N_SPATIAL_AXES = 20_000, 50, 8, 4
#: The spread of the spatial embedding's part, relative to that of the composition.
_SPATIAL_WEIGHT = 0.15
#: Kernel widths, in distances to the sixth neighbour: for pooling, then for each round that respects borders.
_POOLING_WIDTH, _SMOOTHING_WIDTH, _N_ROUNDS = 1.1, 2.5, 3


@dataclass
class NicheSpace:
    """Maps cells to the axes of identity that neighbours share most (maximum autocorrelation factors)."""

    #: Centres of fine cell states. A cell is described by its embedding and by its nearness to these.
    states: np.ndarray
    sharpness: float
    #: Applied to that description and to the spatial embedding, side by side.
    centre: np.ndarray
    axes: np.ndarray

    @classmethod
    def fit(cls, intrinsic: np.ndarray, spatial: np.ndarray, neighbours: Neighbours, seed: int) -> NicheSpace:
        rows = subsample(np.flatnonzero(neighbours.nearest[:, 0] >= 0), _FITTED_CELLS, seed)
        states, state = k_means(intrinsic[rows], min(_MAX_STATES, len(rows) // 10 + 1), seed, n_starts=None)
        misfit = float(np.square(intrinsic[rows] - states[state]).sum(1).mean())
        space = cls(states, 5 / max(misfit, 1e-6), np.zeros(0), np.zeros(0))
        own = space._describe(intrinsic[rows], spatial[rows])
        space.centre = own.mean(0)
        own -= space.centre
        mean = neighbours.mean_operator(rows, 0, SHELLS[1]).tocsc()
        parts = chunks(len(intrinsic), 200_000)
        around = sum(mean[:, part] @ (space._describe(intrinsic[part], spatial[part]) - space.centre) for part in parts)

        n_identity, n_intrinsic = own.shape[1] - spatial.shape[1], intrinsic.shape[1]
        covariance, shared = gram(own, own) / len(rows), gram(own, np.asarray(around)) / len(rows)
        blocks = np.split(covariance.diagonal()[:n_identity], [n_intrinsic])
        scale = np.diag(np.concatenate([np.full(len(block), (block.sum() + 1e-12) ** -0.5) for block in blocks]))
        identity = slice(0, n_identity)
        white = scale @ whitener(scale @ covariance[identity, identity] @ scale + 0.1 / n_identity * np.eye(n_identity))
        agreement, factors = np.linalg.eigh(white.T @ (shared + shared.T)[identity, identity] @ white / 2)
        agreement = agreement[::-1][:_N_AXES].clip(1e-3)
        factors = fix_signs(white @ factors[:, ::-1][:, :_N_AXES]) * agreement**0.75
        factors /= np.sqrt(np.sum(agreement**2.5))  # about the spread that pooling leaves
        variance, leading = np.linalg.eigh(covariance[n_identity:, n_identity:])
        leading = fix_signs(leading[:, ::-1][:, :_N_SPATIAL_AXES]) * _SPATIAL_WEIGHT / np.sqrt(variance.sum() + 1e-12)
        space.axes = block_diag(factors, leading).astype(np.float32)
        return space

    def embed(
        self, intrinsic: np.ndarray, spatial: np.ndarray, neighbours: Neighbours, xy: np.ndarray | None
    ) -> np.ndarray:
        described = (self._describe(intrinsic[rows], spatial[rows]) for rows in chunks(len(intrinsic)))
        values = torch.from_numpy(np.vstack([(part - self.centre) @ self.axes for part in described]))
        nearest = torch.from_numpy(neighbours.nearest)
        distances = _squared_distances(neighbours, xy)
        values = _smooth(values, nearest, distances, _POOLING_WIDTH, keep_borders=False)
        for _ in range(_N_ROUNDS):
            values = _smooth(values, nearest, distances, _SMOOTHING_WIDTH, keep_borders=True)
        return values.numpy()

    def _describe(self, intrinsic: np.ndarray, spatial: np.ndarray) -> np.ndarray:
        nearness = softmax(self.sharpness * (2 * intrinsic @ self.states.T - np.square(self.states).sum(1)), axis=1)
        return np.hstack([intrinsic, nearness, spatial])


def _squared_distances(neighbours: Neighbours, xy: np.ndarray | None) -> torch.Tensor:
    """Give them in half precision, in units between the cell's own spacing and the typical one; inf for padding."""
    nearest = neighbours.nearest
    # Without coordinates, rank stands in for area.
    squared = torch.arange(1, nearest.shape[1] + 1).div(SHELLS[0]).half().repeat(len(nearest), 1)
    if xy is not None:
        axes = np.ascontiguousarray(xy.T)

        def measure(rows: slice | np.ndarray) -> np.ndarray:
            lengths = sum(np.square(axis[nearest[rows]] - axis[rows, None]) for axis in axes)
            return np.where(nearest[rows] >= 0, lengths, np.nan)

        probe = measure(subsample(np.flatnonzero(nearest[:, 0] >= 0), 5000, 0))
        typical = np.median(np.nan_to_num(np.fmax.reduce(probe[:, : SHELLS[0]], axis=1))) or 1.0
        for rows in chunks(len(nearest)):
            lengths = measure(rows) / typical
            own = np.fmax.reduce(lengths[:, : SHELLS[0]], axis=1, keepdims=True).clip(1e-12)
            # Beyond a ninefold difference in density, as between sections in other units, only its own counts.
            lengths /= own / own.clip(1 / 9, 9) ** 0.7
            squared[rows] = (
                torch.from_numpy(lengths).half().where(torch.from_numpy(np.isfinite(lengths)), squared[rows])
            )
    return squared.masked_fill_(torch.from_numpy(nearest < 0), torch.inf)


def _smooth(
    values: torch.Tensor, nearest: torch.Tensor, distances: torch.Tensor, width: float, *, keep_borders: bool
) -> torch.Tensor:
    """Average with Gaussian weights. With `keep_borders`, neighbours that differ more than most count less."""

    def gather(rows: slice) -> tuple[torch.Tensor, torch.Tensor]:
        steps = torch.nn.functional.embedding(nearest[rows].clamp_min(0), values).sub_(values[rows, None])
        return steps, distances[rows].float().mul_(-0.5 / width**2).exp_()

    steps, weights = gather(slice(None, None, len(values) // 5000 + 1))
    usual = float((steps.square().sum(2) * weights).sum() / weights.sum().clamp_min(1e-6)) + 1e-12
    smoothed = torch.empty_like(values)
    for rows in chunks(len(values), 2048):
        steps, weights = gather(rows)
        if keep_borders:
            weights *= steps.square().sum(2).div_(-usual).clamp_min_(-30).exp_()
        smoothed[rows] = values[rows] + torch.bmm(weights[:, None], steps)[:, 0] / (1 + weights.sum(1, keepdim=True))
    return smoothed
