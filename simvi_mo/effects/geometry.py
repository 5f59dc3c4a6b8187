"""Where cells lie: their neighbours, the separate pieces of tissue, and positions in a unit that all tissues share."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components, dijkstra

from simvi_mo._utils.arrays import by_chunks, cross, demean, inverse_map, level_means
from simvi_mo.data.graph import SHELLS, Neighbours, from_coordinates

#: Cells with up to this rank can share a border. The graph's default degree, and twice a typical cell's contacts.
N_TOUCHING = 10
#: As a standard deviation in pitches: a layer about two cells deep.
_MIN_THICKNESS = 0.5
#: Steps are whole numbers, and this many means over neighbours wear their stairs down.
_SMOOTHING_ROUNDS = 4


@dataclass(frozen=True, eq=False)
class Geometry:
    """Arrays with a row per cell. Lengths are in pitches: the side of the square that a typical cell has to itself."""

    #: The 60 nearest cells, nearest first, padded with -1.
    nearest: np.ndarray
    #: To the first `N_TOUCHING` of them.
    distance: np.ndarray
    #: Numbers the connected pieces. No piece spans two libraries.
    piece: np.ndarray
    #: Along each piece's principal axes, from its centre. No columns if there are no coordinates.
    position: np.ndarray
    #: Whether the cells are spots or bins of a grid, which nobody segmented.
    lattice: bool = False

    @classmethod
    def of(cls, xy: np.ndarray | None, library: np.ndarray, given: Neighbours | None = None) -> Geometry:
        """Neighbours are the `given` ones, or else the nearest. With neither, each library is one piece."""
        by_place = None if xy is None else from_coordinates(xy, library)
        neighbours, n_cells = given or by_place, len(library)
        nearest = np.full((n_cells, SHELLS[-1]), -1, np.int32) if neighbours is None else neighbours.nearest
        piece = cross(library) if neighbours is None else neighbours.piece
        # A disc of radius r pitches holds π r² cells.
        by_rank = np.sqrt((np.arange(N_TOUCHING, dtype=np.float32) + 1) / np.pi)
        if xy is None or by_place is None:
            return cls(nearest, np.tile(by_rank, (n_cells, 1)), piece, np.zeros((n_cells, 0), np.float32))
        lengths = _distances(xy, by_place.nearest)
        spacing = pd.DataFrame(lengths[:, : SHELLS[0]])
        pitch = (spacing / by_rank[: SHELLS[0]]).groupby(library).transform("median").ffill(axis=1).iloc[:, -1]
        scaled = np.nan_to_num(demean(np.nan_to_num(xy), piece) / pitch.to_numpy()[:, None])
        lengths = _distances(xy, nearest) if given else lengths
        distance = np.nan_to_num(lengths / pitch.to_numpy()[:, None], nan=np.inf).astype(np.float32)
        return cls(nearest, distance, piece, _on_principal_axes(scaled, piece), by_place.on_lattice(xy))

    def __getitem__(self, rows: np.ndarray) -> Geometry:
        """Keep and renumber some cells. A neighbour that is not kept becomes -1."""
        renumbered = np.append(inverse_map(rows, len(self.piece)), -1).astype(np.int32)
        nearest = by_chunks(lambda part: renumbered.take(self.nearest[rows[part]]), len(rows))
        return Geometry(nearest, self.distance[rows], self.piece[rows], self.position[rows], self.lattice)

    @cached_property
    def layout(self) -> np.ndarray:
        """`position` or, without coordinates, two axes from the graph's steps to far-apart cells (FastMap)."""
        if self.position.size:
            return self.position
        graph = by_neighbour(self.nearest[:, : SHELLS[1]], np.ones(1), len(self.piece))
        part = connected_components(graph, directed=False)[1]

        def from_farthest(steps: np.ndarray) -> np.ndarray:
            ends = pd.Series(steps).groupby(part).idxmax()
            return dijkstra(graph, directed=False, indices=ends, unweighted=True, min_only=True)

        first = from_farthest(from_farthest(np.zeros(len(part))))
        second = from_farthest(first)
        third = from_farthest(np.minimum(first, second))
        layout = np.column_stack([first**2 - second**2, third**2 - from_farthest(third) ** 2])
        for _ in range(_SMOOTHING_ROUNDS):
            layout = (layout + graph @ layout) / (1 + graph.getnnz(1))[:, None]
        return layout


def by_neighbour(nearest: np.ndarray, weights: np.ndarray, n_columns: int) -> sparse.csr_matrix:
    """Give the matrix with `weights` at the columns that `nearest` lists, and their sum where one repeats."""
    used = (nearest >= 0) & (weights > 0)
    values = np.broadcast_to(weights, used.shape)[used].astype(np.float32)
    matrix = sparse.csr_matrix((values, nearest[used], np.append(0, used.sum(1).cumsum())), (len(used), n_columns))
    matrix.sum_duplicates()
    return matrix


def _distances(xy: np.ndarray, nearest: np.ndarray) -> np.ndarray:
    def of_rows(rows: slice) -> np.ndarray:
        near = nearest[rows, :N_TOUCHING]
        steps = xy.take(near, 0) - xy[rows, None]
        return np.where(near >= 0, np.sqrt(np.einsum("ijk,ijk->ij", steps, steps)), np.nan)

    return by_chunks(of_rows, len(xy))


def _on_principal_axes(centred: np.ndarray, piece: np.ndarray) -> np.ndarray:
    """Turn each piece, so that no result depends on how the slide was laid."""
    n_axes = centred.shape[1]
    products = level_means((centred[:, :, None] * centred[:, None]).reshape(len(centred), -1), piece)
    axes = np.linalg.eigh(products.reshape(-1, n_axes, n_axes))[1][:, :, ::-1]
    turned = np.einsum("ij,ijk->ik", centred, axes[piece]).astype(np.float32)
    # A section's thickness is too little for a field, and would triple the knots.
    return turned[:, turned.std(0) > _MIN_THICKNESS]
