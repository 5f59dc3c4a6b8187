"""Descriptions of a cell's surroundings that read no outcome: its neighbours' types, and smooth fields."""

from __future__ import annotations

import numpy as np
from scipy import sparse

from simvi_mo._utils.arrays import cross, gram, whitener

#: The spacings of a field's knots, in pitches: from a liver lobule among spots to a region of 10,000 cells.
KNOT_SPACINGS = (3, 6, 12, 24, 48, 96)
#: With fewer cells of a type between its knots, a field has few pairs to compare and as many coefficients as cells.
MIN_CELLS_PER_KNOT = 2
#: Later axes of the neighbours' types vary too little to add power, and would cost memory.
MAX_COMPOSITION_AXES = 12


def type_shares(neighbour_types: np.ndarray, n_types: int) -> np.ndarray:
    """Give cells × types from cells × neighbours, with -1 for none."""
    counts = sums_by_type(neighbour_types, np.ones(neighbour_types.shape, np.float32), n_types)
    return counts / np.maximum(counts.sum(1, keepdims=True), 1)


def sums_by_type(neighbour_types: np.ndarray, weights: np.ndarray, n_types: int) -> np.ndarray:
    """Add up cells × neighbours of weights by the neighbours' types, leaving out those of -1."""
    n_cells, width = neighbour_types.shape
    layout = weights.ravel(), neighbour_types.ravel().astype(np.int32) + 1, np.arange(n_cells + 1) * width
    return sparse.csr_matrix(layout, (n_cells, n_types + 1)).toarray()[:, 1:]


def composition_axes(shares: np.ndarray) -> np.ndarray:
    """Give the principal components of residual shares, each with the root of its variance.

    That lies between letting the commonest neighbours decide alone and giving the rarest an equal say.
    """
    axes = whitener(gram(shares, shares) / len(shares), 1e-4)[:, :MAX_COMPOSITION_AXES]
    return shares @ (axes * np.linalg.norm(axes, axis=0) ** -0.5).astype(np.float32)


def field_spacings(position: np.ndarray, piece: np.ndarray) -> list[int]:
    """Choose the spacings that these cells are dense enough for, up to the first that spans them."""
    if not position.shape[1]:
        return []
    extent, chosen = 2 * np.abs(position).max(), []
    for spacing in KNOT_SPACINGS:
        n_boxes = cross(piece, *np.rint(position / spacing).astype(np.int64).T).max() + 1
        if len(piece) >= MIN_CELLS_PER_KNOT * n_boxes:
            chosen.append(spacing)
            if 2 * spacing > extent:
                break
    return chosen


def spline_basis(position: np.ndarray, piece: np.ndarray, spacing: float) -> sparse.csr_matrix:
    """Give cells × knots of quadratic B-splines, on a grid of each piece's own. Effects files rely on the order."""
    n_cells = len(piece)
    knots, weights = cross(piece)[:, None], np.ones((n_cells, 1), np.float32)
    for axis in (position / np.float32(spacing)).T:
        centre = np.rint(axis)
        offset = (axis - centre)[:, None]
        along = np.hstack([(0.5 - offset) ** 2 / 2, 0.75 - offset**2, (0.5 + offset) ** 2 / 2])
        index = (centre - centre.min()).astype(np.int64)[:, None] + np.arange(3)
        knots = (knots[:, :, None] * (index.max() + 1) + index[:, None]).reshape(n_cells, -1)
        weights = (weights[:, :, None] * along[:, None]).reshape(n_cells, -1)
    columns = cross(knots.ravel())
    return sparse.csr_matrix((weights.ravel(), columns, np.arange(n_cells + 1) * weights.shape[1]))
