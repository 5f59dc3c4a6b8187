"""Cut each library into small compact tiles: the unit of minibatches, validation and clustered errors."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.spatial import KDTree

from simvi_mo.data.graph import canonical, located_rows

TILE_SIZE = 32


def cut_tiles(xy: np.ndarray | None, graph: sparse.csr_matrix | None, library: np.ndarray) -> np.ndarray:
    """Number each cell's tile. Tiles with consecutive numbers lie together; cells without a place come last."""
    if xy is None:
        order = reverse_cuthill_mckee(graph)
        runs = [order[library[order] == value] for value in np.unique(library[library >= 0])]
    else:
        runs = [rows[KDTree(canonical(xy[rows])[0], leafsize=4).indices] for rows in located_rows(xy, library)]
    tile = np.full(len(library), -1, np.int32)
    n_tiles = 0
    for rows in runs:
        # A power of two, so that tiles coincide with the tree's boxes.
        count = 2 ** max(round(np.log2(len(rows) / TILE_SIZE)), 0)
        tile[rows] = n_tiles + np.arange(len(rows)) * count // len(rows)
        n_tiles += count
    unplaced = np.flatnonzero(tile < 0)
    tile[unplaced] = n_tiles + np.arange(len(unplaced)) // TILE_SIZE
    return tile
