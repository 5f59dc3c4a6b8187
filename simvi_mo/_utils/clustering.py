"""Clusters of a few thousand cells."""

import random
import warnings

import numpy as np
import torch
from scipy.cluster.vq import kmeans2
from scipy.spatial import KDTree

from simvi_mo._utils.arrays import by_size, chunks, subsample


def nearest_neighbours(points: np.ndarray, k: int) -> np.ndarray:
    """Find each point's `k` nearest others exactly, which beats an index at this size."""
    values = torch.tensor(points, dtype=torch.float32)
    lengths = values.square().sum(1)
    found = []
    for rows in chunks(len(points), 512):
        distance = torch.addmm(lengths, values[rows], values.T, alpha=-2)
        distance.diagonal(rows.start).fill_(torch.inf)
        found.append(distance.topk(min(k, len(points) - 1), largest=False).indices)
    return torch.cat(found).numpy()


def k_means(points: np.ndarray, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Give centres and labels from one quick run, which is enough to cut a cloud of points into small pieces."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # an empty cluster does no harm
        return kmeans2(points.astype(np.float32), count, 15, minit="points", seed=seed)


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


def leiden_of_sample(points: np.ndarray, resolution: float, seed: int, size: int = 5000) -> np.ndarray:
    """Cluster at most `size` of the points, and give every other one its nearest one's cluster."""
    sample = points[subsample(np.arange(len(points)), size, seed)]
    clusters = leiden(sample, resolution, seed)
    return clusters if len(sample) == len(points) else clusters[KDTree(sample).query(points, workers=-1)[1]]
