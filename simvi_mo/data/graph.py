"""Each cell's neighbours, within its own library and never across an empty gap."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial import Delaunay, KDTree

from simvi_mo._utils.arrays import by_chunks, chunks, subsample
from simvi_mo._utils.threads import all_in_threads, cached, in_threads, n_cores
from simvi_mo.errors import InputError

#: Cumulative sizes of the first, second and fourth rings around a cell in a hexagonal packing.
SHELLS = (6, 18, 60)
#: An edge crosses a gap if it is this many times longer than a typical cell's longest one.
GAP_FACTOR = 3.0
MAX_MEAN_DEGREE = 500
#: On a square or hexagonal grid the third neighbour is as near as the first. Among cells it is 1.3 to 1.8 times as far.
_LATTICE_RATIO = 1.15
_CHUNK = 8192
#: Enough cells to tell a grid.
_PROBED_CELLS = 10_000
#: The last search is kept for up to this many cells, which takes 100 MB.
_REMEMBERED_CELLS = 300_000


@dataclass
class Neighbours:
    """Who surrounds whom. No cell is its own neighbour."""

    #: Row i marks the cells that cell i attends to.
    graph: sparse.csr_matrix
    #: Cells × 60 of the wider surroundings, nearest first, padded with -1.
    nearest: np.ndarray
    #: All cells, so that those which lie together follow each other. None if that is not known.
    order: np.ndarray | None = None

    @cached
    def piece(self) -> np.ndarray:
        """Numbers the connected pieces."""
        return connected_components(self.graph, directed=False)[1]

    def by_place(self, work: Callable[[np.ndarray], np.ndarray], size: int = 4096) -> np.ndarray:
        """Give a row per cell, by `work` on cells that lie together, whose neighbours then stay in the cache."""
        order = np.arange(len(self.nearest)) if self.order is None else self.order
        return by_chunks(lambda part: work(order[part]), len(order), size, order)

    def mean_operator(self, rows: slice | np.ndarray, start: int, stop: int) -> sparse.csr_matrix:
        """Give the matrix that averages, for each of `rows`, its neighbours ranked `start` to `stop`."""
        table = self.nearest[rows, start:stop]
        counts = (table >= 0).sum(1)
        weights = np.repeat(1 / np.maximum(counts, 1), counts).astype(np.float32)
        indptr = np.append(0, counts.cumsum())
        return sparse.csr_matrix((weights, table[table >= 0], indptr), (len(table), len(self.nearest)))

    def on_lattice(self, xy: np.ndarray | None) -> bool:
        """Tell whether the cells are spots or bins of a grid, which nobody segmented."""
        if xy is None:
            return False
        rows = subsample(np.arange(len(xy)), _PROBED_CELLS, 0)
        near = self.nearest[rows, : SHELLS[0]]
        lengths = np.sort(np.where(near >= 0, np.linalg.norm(xy[near] - xy[rows, None], axis=2), np.nan), axis=1)
        return bool(np.mean(lengths[:, 2] < _LATTICE_RATIO * lengths[:, 0]) > 0.5)

    def touching_mean(self, values: np.ndarray) -> np.ndarray:
        """Average `values` over the cells that each one touches. The means are nested, so the nearest weigh most."""

        def of_rows(rows: np.ndarray) -> np.ndarray:
            return np.mean([self.mean_operator(rows, 0, size) @ values for size in (2, 4, SHELLS[0])], 0)

        return self.by_place(of_rows)


def located_rows(xy: np.ndarray, library: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the rows of each library's cells that have coordinates."""
    rows = np.flatnonzero(np.isfinite(xy).all(1) & (library >= 0))
    rows = rows[np.argsort(library[rows], kind="stable")]
    if len(rows):
        yield from np.split(rows, np.flatnonzero(np.diff(library[rows])) + 1)


def canonical(xy: np.ndarray) -> tuple[np.ndarray, float]:
    """Put points on a fine integer grid, so that neither unit nor offset breaks ties. Also give the grid's step."""
    shifted = xy - xy.min(0)
    extent, sample = float(shifted.max()), shifted[:: len(xy) // 2000 + 1]
    gaps = KDTree(sample).query(sample, 2)[0][:, 1]
    gaps = gaps[np.isfinite(gaps) & (gaps > 0)]
    # A stray cell or a far-off section stretches the extent, and must not make the grid coarse.
    n_bits = np.clip(np.ceil(np.log2(extent / np.median(gaps))) + 14, 24, 52) if len(gaps) else 24
    step = float(extent / 2**n_bits) or 1.0
    return np.round(shifted / step), step


def from_coordinates(
    xy: np.ndarray, library: np.ndarray, method: str = "knn", n_neighbors: int = 10, radius: float | None = None
) -> Neighbours:
    """Link cells by ``"knn"``, ``"radius"`` or ``"delaunay"``.

    Cells at one position are not linked: they are usually one cell listed twice, which would explain itself.
    """
    _require_sparse(n_neighbors, "Use a smaller n_neighbors.")
    if len(xy) > _REMEMBERED_CELLS:
        return _linked(xy, library, method, n_neighbors, radius)
    as_bytes = np.asarray(xy, np.float64).tobytes(), np.asarray(library, np.int64).tobytes()
    found = _last_linked(*as_bytes, xy.shape, method, n_neighbors, radius)
    neighbours = copy(found)
    neighbours.graph = found.graph.copy()  # it goes into the user's data
    return neighbours


@lru_cache(maxsize=1)
def _last_linked(xy: bytes, library: bytes, shape: tuple[int, ...], *rule: Any) -> Neighbours:
    """The fit, and each analysis after it, ask for the same neighbours."""
    neighbours = _linked(np.frombuffer(xy).reshape(shape), np.frombuffer(library, np.int64), *rule)
    neighbours.nearest.setflags(write=False)
    return neighbours


def _linked(xy: np.ndarray, library: np.ndarray, method: str, n_neighbors: int, radius: float | None) -> Neighbours:
    nearest = np.full((len(xy), SHELLS[-1]), -1, np.int32)

    def link(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        points, step = canonical(xy[rows])
        rows = rows.astype(np.int32)
        tree = KDTree(points)
        table, reach = _nearest_first(tree, max(n_neighbors, SHELLS[-1]), n_neighbors)
        if method == "knn":
            cell = np.repeat(np.arange(len(rows), dtype=np.int32), n_neighbors)
            other = table[:, :n_neighbors].ravel()
        else:
            pairs = _within(tree, (radius or 0) / step) if method == "radius" else _delaunay_edges(points)
            cell, other = np.concatenate([pairs, pairs[:, ::-1]]).T

        def is_edge(part: slice) -> np.ndarray:
            length = np.linalg.norm(points.take(cell[part], 0) - points.take(other[part], 0), axis=1)
            return (other[part] >= 0) & (length > 0) & ((length <= reach) | (method == "radius"))

        keep, numbers = by_chunks(is_edge, len(cell), 10 * _CHUNK), np.append(rows, np.int32(-1))

        def fill(part: slice) -> None:
            nearest[rows[part]] = numbers[table[part, : SHELLS[-1]]]

        all_in_threads(fill, chunks(len(rows), _CHUNK))
        return np.stack([rows[cell[keep]], rows[other[keep]]]), rows[tree.indices]

    # A thread for each library if there are many, and otherwise all threads for each in turn.
    libraries = list(located_rows(xy, library))
    found = list(in_threads(link, libraries, most=None if len(libraries) >= 2 * n_cores() else 1))
    sources, targets = np.hstack([np.empty((2, 0), np.int32), *(edges for edges, _ in found)])
    placed = np.concatenate([np.empty(0, np.int32), *(order for _, order in found)])
    order = np.append(placed, np.flatnonzero(np.bincount(placed, minlength=len(xy)) == 0))
    neighbours = Neighbours(_adjacency(sources, targets, len(xy)), nearest, order)
    piece = neighbours.piece

    def within_pieces(rows: np.ndarray) -> None:
        table = nearest[rows]
        across = np.flatnonzero((piece[table] != piece[rows, None]).any(1))
        table = table[across]
        nearest[rows[across]] = _keep_left(table, (table >= 0) & (piece[table] == piece[rows[across], None]))

    all_in_threads(within_pieces, (order[part] for part in chunks(len(order), _CHUNK)))
    return neighbours


def from_graph(matrix: sparse.csr_matrix, library: np.ndarray) -> Neighbours:
    """Use the non-zero entries of the user's graph, and rank the wider surroundings by the paths to them."""
    _require_sparse(matrix.nnz / max(len(library), 1), "Pass a sparser graph.")
    cell, other = matrix.nonzero()
    keep = (cell != other) & (library[cell] == library[other]) & (library[cell] >= 0)
    graph = _adjacency(cell[keep], other[keep], len(library))
    walk = sparse.diags(1 / np.maximum(np.diff(graph.indptr), 1)) @ graph
    nearest = np.full((len(library), SHELLS[-1]), -1, np.int32)
    for start in range(0, len(library), 5000):
        reached = closeness = graph[start : start + 5000].astype(np.float64)
        for hop in range(1, 4):
            if reached.nnz < 2 * SHELLS[-1] * reached.shape[0]:
                reached = reached @ walk
                closeness = closeness + 0.1**hop * reached
        pairs = closeness.tocoo()
        order = np.lexsort((pairs.col, -pairs.data, pairs.row))
        order = order[pairs.col[order] != pairs.row[order] + start]
        row = pairs.row[order]
        rank = np.arange(len(row)) - np.searchsorted(row, row)
        nearest[row[rank < SHELLS[-1]] + start, rank[rank < SHELLS[-1]]] = pairs.col[order][rank < SHELLS[-1]]
    return Neighbours(graph, nearest)


def _nearest_first(tree: KDTree, width: int, n_neighbors: int) -> tuple[np.ndarray, float]:
    """Give the table of nearest cells, and the length beyond which one of the first `n_neighbors` is across a gap."""
    probe = tree.query(tree.data[:: tree.n // 2000 + 1], width + 1)[0]
    # A small library has fewer neighbours than were asked for.
    probe = np.maximum.accumulate(np.where(np.isfinite(probe), probe, 0), axis=1)
    if probe[:, -1].any():
        probe = probe[probe[:, -1] > 0]  # a heap of cells at one placeholder position has no scale
    near_reach, wide_reach = GAP_FACTOR * np.median(probe[:, [n_neighbors, width]], axis=0)
    table = np.empty((tree.n, width), np.int32)

    def fill(part: slice) -> None:
        cells = tree.indices[part]  # in tree order, which is kind to the cache
        distance, index = tree.query(tree.data[cells], width + 1)
        own = index[:, 1:].astype(np.int32)
        # Most cells have all their neighbours, after themselves.
        odd = np.flatnonzero((distance[:, 1] == 0) | ~(distance[:, -1] <= wide_reach))
        own[odd] = _keep_left(index[odd], (distance[odd] > 0) & (distance[odd] <= wide_reach))[:, :width]
        table[cells] = own

    all_in_threads(fill, chunks(tree.n, _CHUNK))
    return table, near_reach or wide_reach


def _keep_left(table: np.ndarray, keep: np.ndarray) -> np.ndarray:
    packed = np.full(table.shape, -1, np.int32)
    packed[np.arange(table.shape[1]) < keep.sum(1, keepdims=True)] = table[keep]
    return packed


def _within(tree: KDTree, radius: float) -> np.ndarray:
    probe = tree.query_ball_point(tree.data[:: tree.n // 200 + 1], radius, return_length=True)
    _require_sparse(probe.mean(), "Use a smaller radius, in the unit of the coordinates.")
    # The margin undoes the rounding to a grid, for neighbours at exactly the radius.
    return tree.query_pairs(radius + 2, output_type="ndarray")


def _delaunay_edges(points: np.ndarray) -> np.ndarray:
    points = points[:, np.ptp(points, axis=0) > 0]
    if points.shape[1] < 2 or len(points) < points.shape[1] + 2:
        order = np.argsort(points.sum(1))
        return np.column_stack([order[:-1], order[1:]])
    simplices = Delaunay(points, qhull_options="QJ").simplices
    return np.concatenate([simplices[:, pair] for pair in combinations(range(simplices.shape[1]), 2)])


def _adjacency(cell: np.ndarray, other: np.ndarray, n_cells: int) -> sparse.csr_matrix:
    return sparse.csr_matrix((np.ones(len(cell), bool), (cell, other)), (n_cells, n_cells)).astype(np.float32)


def _require_sparse(mean_degree: float, remedy: str) -> None:
    if mean_degree > MAX_MEAN_DEGREE:
        raise InputError(
            f"Cells would have {mean_degree:,.0f} neighbours each; the limit is {MAX_MEAN_DEGREE}. {remedy}"
        )
