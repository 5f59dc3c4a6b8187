"""What a cell's surroundings are: both embeddings and the groups, pooled over the neighbourhood."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from simvi_mo.arrays import chunks
from simvi_mo.data.graph import Neighbours


def pool(values: np.ndarray, neighbours: Neighbours, size: int) -> np.ndarray:
    """Average each cell with its `size` nearest neighbours."""
    pooled = np.empty_like(values)
    for rows in chunks(len(values)):
        mean = neighbours.mean_operator(rows, 0, size)
        count = np.diff(mean.indptr).astype(np.float32)[:, None]
        pooled[rows] = (values[rows] + count * (mean @ values)) / (count + 1)
    return pooled


@dataclass
class NicheSpace:
    axes: np.ndarray

    @classmethod
    def fit(cls, intrinsic, spatial, group, neighbours, seed):
        return cls(np.zeros(1))

    def embed(self, intrinsic, spatial, group, neighbours):
        return pool(np.hstack([intrinsic, spatial]), neighbours, 30)
