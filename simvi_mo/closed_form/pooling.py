"""Average values over each cell's neighbourhood, at a scale that suits the tissue, without blurring borders."""

import numpy as np
import torch

from simvi_mo._utils.arrays import subsample
from simvi_mo._utils.torch_defaults import plain_torch
from simvi_mo.data.graph import SHELLS, Neighbours

#: Scales are in cells. A kernel as wide as the distance to the sixth neighbour pools about this many, over all rounds.
_CELLS_PER_WIDTH = 40
#: What noise alone can ask for: from a spot and its twelve nearest, to what the table of neighbours holds.
MIN_SCALE, MAX_SCALE = 13.0, 160.0
#: Borders can be seen only once noise is damped, so a plain round comes first, this much narrower.
_FIRST_ROUND = 0.75
_BORDER_ROUNDS = 2
#: The widest kernel on spots, over the length in which their correlation falls by e. Its rounds then span half of that.
_SHARE_OF_RANGE = 0.3


def scale_for(near: float, far: float, on_lattice: bool) -> float:
    """Give the number of cells to pool, from their correlations with the first and the second ring of neighbours.

    Carried back to distance zero, they give the share of variance that belongs to the place. The kernel's width is
    the ratio of the rest to that share.
    """
    if near <= 0:
        return MAX_SCALE
    decay = near / np.clip(far, near / 4, near * 0.99)
    # Exponential decay would take the whole ratio of the rings. Its root allows for spill-over between neighbours.
    cautious, exponential = (_CELLS_PER_WIDTH * (1 / min(near * decay**power, 1) - 1) ** 2 for power in (0.5, 1))
    scale = np.clip(cautious, MIN_SCALE, MAX_SCALE)
    # Between spots, a fast decay is a structure that pooling would erase, unless noise hides it anyway.
    if on_lattice:
        scale = min(scale, max(_CELLS_PER_WIDTH * (_SHARE_OF_RANGE / np.log(decay)) ** 2, exponential))
    return float(np.round(scale))


@plain_torch()
def pool(own: np.ndarray, neighbours: Neighbours, xy: np.ndarray | None, scale: float) -> np.ndarray:
    """Average cells × axes over about `scale` cells."""
    values, distances, reach = own, _squared_distances(neighbours, xy), min(scale, MAX_SCALE)
    if reach > MIN_SCALE:
        width = _FIRST_ROUND * np.sqrt((reach - MIN_SCALE) / _CELLS_PER_WIDTH)
        values = _smooth(values, neighbours, distances, width, keep_borders=False)
    # Beyond the table's reach, more rounds stand in for a wider kernel.
    for _ in range(round(_BORDER_ROUNDS * scale / reach)):
        values = _smooth(values, neighbours, distances, np.sqrt(reach / _CELLS_PER_WIDTH), keep_borders=True)
    return values


def _squared_distances(neighbours: Neighbours, xy: np.ndarray | None) -> np.ndarray:
    """Give them in half precision, in units between the cell's own spacing and the typical one; inf for padding."""
    nearest = neighbours.nearest
    # Without coordinates, rank stands in for area.
    by_rank = np.arange(1, nearest.shape[1] + 1, dtype=np.float32) / SHELLS[0]
    if xy is None:
        return np.where(nearest >= 0, by_rank.astype(np.float16), np.float16(np.inf))
    axes = np.ascontiguousarray(xy.T)

    def measure(rows: np.ndarray) -> np.ndarray:
        table = nearest[rows].astype(np.intp)
        return np.where(table >= 0, sum(np.square(axis.take(table) - axis[rows, None]) for axis in axes), np.nan)

    probe = measure(subsample(np.flatnonzero(nearest[:, 0] >= 0), 5000, 0))
    typical = np.median(np.nan_to_num(np.fmax.reduce(probe[:, : SHELLS[0]], axis=1))) or 1.0

    def scaled(rows: np.ndarray) -> np.ndarray:
        lengths = (measure(rows) / typical).astype(np.float32)
        own = np.fmax.reduce(lengths[:, : SHELLS[0]], axis=1, keepdims=True).clip(1e-12)
        # Beyond a ninefold difference in density, as between sections in other units, only its own counts.
        lengths /= own / own.clip(1 / 9, 9) ** 0.7
        lengths = np.where(nearest[rows] < 0, np.float32(np.inf), np.where(np.isfinite(lengths), lengths, by_rank))
        return torch.from_numpy(lengths).half().numpy()

    return neighbours.by_place(scaled, 1024)


def _smooth(
    own: np.ndarray, neighbours: Neighbours, distances: np.ndarray, width: float, *, keep_borders: bool
) -> np.ndarray:
    """Average with Gaussian weights. With `keep_borders`, neighbours that differ more than most count less."""
    values = torch.tensor(own)

    def gather(rows: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        around = torch.nn.functional.embedding(torch.from_numpy(neighbours.nearest[rows].clip(0)), values)
        # The floor avoids denormal numbers, which are slow. Padding still gets no weight to speak of.
        return around, torch.from_numpy(distances[rows]).float().mul_(-0.5 / width**2).clamp_min_(-50).exp_()

    def squared_steps(rows: np.ndarray, around: torch.Tensor) -> torch.Tensor:
        centre = torch.from_numpy(own[rows, None])
        return torch.cdist(centre, around, compute_mode="donot_use_mm_for_euclid_dist")[:, 0].square_()

    around, weights = gather(some := np.arange(0, len(own), len(own) // 5000 + 1))
    usual = float((squared_steps(some, around) * weights).sum() / weights.sum().clamp_min(1e-6)) + 1e-12

    def smoothed(rows: np.ndarray) -> np.ndarray:
        around, weights = gather(rows)
        if keep_borders:
            weights *= squared_steps(rows, around).div_(-usual).clamp_min_(-30).exp_()
        total = torch.bmm(weights[:, None], around)[:, 0] + torch.from_numpy(own[rows])
        return (total / (1 + weights.sum(1, keepdim=True))).numpy()

    return neighbours.by_place(smoothed, 1024)
