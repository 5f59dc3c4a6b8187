"""Cut pooled niche axes into regions, and choose their number by stability."""

import numpy as np

from simvi_mo._utils.arrays import by_chunks, cross, subsample
from simvi_mo._utils.mixture import Mixtures
from simvi_mo._utils.torch_defaults import plain_torch

_FITTED_CELLS, _N_STARTS = 5000, 24
#: A replicate's cells and starts, the replicates, and the cells on which they are compared. With fewer, chance
#: decides between neighbouring numbers.
_REPLICATE_CELLS, _REPLICATE_STARTS, _N_REPLICATES, _COMPARED_CELLS = 800, 6, 24, 2000
#: The fewest niches whose score is this near the best are chosen.
_TOLERANCE = 0.005
#: The search ends this far beyond the best number, or at the most that a legend can tell apart.
_PATIENCE, MAX_NICHES = 6, 30
#: The mean niche holds this many cells, and this share of those pooled. Smaller ones are patches of smoothed noise,
#: on which the replicates of a small tissue agree because they share it.
_MIN_CELLS_PER_NICHE, _MIN_SHARE_OF_SCALE = 10, 0.5


@plain_torch()
def learn_regions(points: np.ndarray, learn_from: np.ndarray, n_regions: int, seed: int) -> np.ndarray:
    """Fit a mixture to the rows `learn_from`. Give each region's slopes and intercept, from the largest in `points`."""
    sample = points[subsample(learn_from, max(_FITTED_CELLS, n_regions), seed)]
    centre = sample.mean(0)
    # With very many regions, starts differ little and cost much.
    n_starts = int(np.clip(_N_STARTS * MAX_NICHES // n_regions, 1, _N_STARTS))
    fits = Mixtures.fit(np.broadcast_to(sample - centre, (n_starts, *sample.shape)), n_regions, seed)
    best = fits.best(n_starts)
    slopes = best.slopes[0].numpy()
    regions = np.column_stack([slopes, best.intercepts[0, :, 0].numpy() - slopes @ centre])
    sizes = np.bincount(assign_regions(points, regions))
    return regions[np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]]


def assign_regions(points: np.ndarray, regions: np.ndarray) -> np.ndarray:
    return by_chunks(lambda rows: (points[rows] @ regions[:, :-1].T + regions[:, -1]).argmax(1), len(points))


@plain_torch()
def stable_number(points: np.ndarray, tile: np.ndarray, scale: float, seed: int) -> int:
    """Choose the number of regions on which fits to resampled tissue agree most, for the detail that it gives.

    Whole tiles are resampled, as pooling gives neighbours the same noise.
    """
    rng, points, tile = np.random.default_rng(seed), points - points.mean(0), cross(tile)
    chances = (rng.exponential(size=tile.max() + 1)[tile] for _ in range(_N_REPLICATES))
    replicates = np.stack([points[rng.choice(len(points), _REPLICATE_CELLS, p=each / each.sum())] for each in chances])
    samples = np.repeat(replicates, _REPLICATE_STARTS, axis=0)
    compared = points[subsample(np.arange(len(points)), _COMPARED_CELLS, seed)]
    score = {1: 0.0}
    resolved = max(int(len(points) / (_MIN_SHARE_OF_SCALE * scale)), 2)
    for number in range(2, min(MAX_NICHES, len(points) // _MIN_CELLS_PER_NICHE, resolved) + 1):
        labels = Mixtures.fit(samples, number, seed).best(_REPLICATE_STARTS).labels(compared)
        # Any tissue can be halved in a stable way. The factor is the share of pairs that equal regions would part.
        score[number] = mean_rand_index(labels) * (1 - 1 / number)
        if number - max(score, key=score.__getitem__) >= _PATIENCE:
            break
    # Scores rise steeply up to the right number and fall slowly, so a mean with the next steadies the peak in place.
    steadied = {number: (own + score.get(number + 1, own)) / 2 for number, own in score.items()}
    return next(number for number, own in steadied.items() if own >= max(steadied.values()) - _TOLERANCE)


def mean_rand_index(labels: np.ndarray) -> float:
    """Average the adjusted Rand index over all pairs of the rows of `labels`."""
    n_fits, n_cells, size = *labels.shape, labels.max() + 1
    members = np.eye(size, dtype=np.float32)[labels.T].reshape(n_cells, -1)
    counts = (members.T @ members).astype(np.float64).reshape(n_fits, size, n_fits, size)
    together = (counts * (counts - 1)).sum((1, 3)) / (n_cells * (n_cells - 1))
    own = together.diagonal()
    by_chance = np.outer(own, own)
    index = (together - by_chance) / np.maximum((own[:, None] + own) / 2 - by_chance, 1e-12)
    return float(index[np.triu_indices(n_fits, 1)].mean())
