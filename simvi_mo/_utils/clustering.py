"""Clusters of cells. Each function imports its own library, as those take long to load."""

import random
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from simvi_mo._utils.arrays import by_size, chunks, subsample

#: Lloyd steps of a rough k-means: its pieces need only be small, not the best.
_ROUGH_STEPS = 15
#: The exact search for neighbours costs the square of this.
_CLUSTERED_POINTS = 5000


class Clusters(NamedTuple):
    centres: np.ndarray
    labels: np.ndarray


def k_means(
    points: np.ndarray,
    n_clusters: int,
    seed: int,
    *,
    n_starts: int | None,
    learn_from: np.ndarray | slice = slice(None),
) -> Clusters:
    """Cluster `points`, keeping the best of `n_starts` converged runs on the rows `learn_from`.

    With `n_starts` None, one short run cuts all points into rough pieces. `fit` uses that: it is SciPy's, which gives
    the same centres in every run, whereas scikit-learn adds up its threads' sums in the order in which they finish.
    """
    if n_starts is None:
        from scipy.cluster.vq import kmeans2

        with warnings.catch_warnings(action="ignore", category=UserWarning):  # an empty cluster does no harm
            return Clusters(*kmeans2(points.astype(np.float32), n_clusters, _ROUGH_STEPS, minit="points", seed=seed))
    from sklearn.cluster import KMeans

    model = KMeans(n_clusters, n_init=n_starts, random_state=seed).fit(points[learn_from])
    return Clusters(model.cluster_centers_, model.predict(points))


def nearest_neighbours(points: np.ndarray, k: int) -> np.ndarray:
    """Find each point's `k` nearest others exactly, which beats an index at this size."""
    import torch

    from simvi_mo._utils.torch_defaults import plain_torch

    found = []
    with plain_torch():
        values = torch.tensor(points, dtype=torch.float32)
        lengths = values.square().sum(1)
        for rows in chunks(len(points), 512):
            distance = torch.addmm(lengths, values[rows], values.T, alpha=-2)
            distance.diagonal(rows.start).fill_(torch.inf)
            found.append(distance.topk(min(k, len(points) - 1), largest=False).indices)
    return torch.cat(found).numpy()


def leiden(points: np.ndarray, resolution: float, seed: int) -> np.ndarray:
    """Cluster the 15-neighbour graph, numbering clusters from the largest."""
    import igraph

    neighbours = nearest_neighbours(points, 15)
    edges = np.column_stack([np.repeat(np.arange(len(points)), neighbours.shape[1]), neighbours.ravel()])
    graph = igraph.Graph(len(points), edges)
    igraph.set_random_number_generator(random.Random(seed))
    try:
        membership = np.array(graph.community_leiden("modularity", resolution=resolution, n_iterations=3).membership)
    finally:
        igraph.set_random_number_generator(random)
    return by_size(membership)


def leiden_of_sample(points: np.ndarray, resolution: float, seed: int) -> np.ndarray:
    """Cluster a sample of the points, and give every other one its nearest one's cluster."""
    sample = points[subsample(np.arange(len(points)), _CLUSTERED_POINTS, seed)]
    clusters = leiden(sample, resolution, seed)
    return clusters if len(sample) == len(points) else clusters[KDTree(sample).query(points, workers=-1)[1]]


def as_labels(clusters: np.ndarray, rows: np.ndarray, n_rows: int) -> pd.Categorical:
    """Name the clusters of `rows` "0", "1", ... by falling size. The other rows get NaN."""
    codes = np.full(n_rows, -1)
    codes[rows] = by_size(clusters)
    return pd.Categorical.from_codes(codes, pd.Index(np.arange(codes.max() + 1).astype(str)))
