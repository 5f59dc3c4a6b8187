"""Split values on scattered cells into orthogonal bands of spatial scale, as a spectrum does on a grid.

Fine bands are the differences between piecewise quadratic fits on a k-d tree: samplets (Harbrecht and Multerer 2022).
The coarsest of those fits is split further, by the eigenvectors of a smooth kernel.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations_with_replacement

import numpy as np
from scipy import linalg, sparse
from scipy.spatial.distance import cdist

from simvi_mo._utils.arrays import column_dots, cross, demean, indicator

#: The smallest patches have this many cells for each term of their polynomial, or half as many.
_CELLS_PER_TERM = 4
#: The coarsest fit has about this many terms, as its eigenvectors cost their cube.
_COARSE_TERMS = 256
#: And they are found on this many cells for each term.
_SAMPLED_PER_TERM = 4
#: Smooth patterns gather in the same third of a samplet band, so two of them overlap more than independent terms would.
#: Eigenvectors nearly undo that. Both factors were set on fields that were simulated on real cells' positions.
SAMPLET_OVERLAP, EIGENVECTOR_OVERLAP = 3, 1.4


class Bands:
    """From the coarsest band to the finest, which is all that the smallest patches leave."""

    def __init__(self, position: np.ndarray, piece: np.ndarray) -> None:
        """Rows that are close in order should lie together."""
        piece, n_terms = cross(piece), (position.shape[1] + 1) * (position.shape[1] + 2) // 2
        piece_size, smallest = np.bincount(piece)[piece], _CELLS_PER_TERM * n_terms
        n_levels = max(int(np.ceil(np.log2(len(piece) / _CELLS_PER_TERM / _COARSE_TERMS))), 0) + 1
        limits = smallest * 2 ** np.arange(n_levels)[::-1]
        # A small piece enters with its plane, and one level later with its curvature.
        fits = (
            _polynomials(position, patch, np.digitize(piece_size, [limit / 4, limit / 2], right=True))
            for limit, patch in zip(limits, _patches(position, piece, limits), strict=True)
        )
        fit = next(fits)
        self._rotation, self._coarsening = _smoothest_first(fit, position, piece), []
        self._ends = [fit.shape[1] >> step for step in range(max(fit.shape[1].bit_length() - 1, 1))][::-1]
        ranks = list(self._ends)
        for finer in fits:
            self._coarsening.append((fit.T @ finer).tocsr())
            ranks.append((fit := finer).shape[1])
        self._finest = fit.T.tocsr()
        #: By band: its scale as the cells in a patch, its dimensions, and the factor on a field's part in a variance.
        self.sizes = smallest * 2.0 ** np.arange(-1, len(ranks))[::-1]
        self.dimensions = np.diff([0, *ranks, len(piece)])
        self.overlap = np.repeat([EIGENVECTOR_OVERLAP, SAMPLET_OVERLAP, 1], [len(self._ends), n_levels - 1, 1])

    def coefficients(self, values: np.ndarray) -> list[np.ndarray]:
        """Give, for each band, the fit of it and all coarser ones in an orthonormal basis. The last is `values`."""
        found = [self._finest @ values, values]
        for step in reversed(self._coarsening):
            found.insert(0, step @ found[0])
        rotated = self._rotation.T @ found[0]
        return [*(rotated[:end] for end in self._ends), *found[1:]]


def band_products(left: list[np.ndarray], right: list[np.ndarray]) -> np.ndarray:
    """Give bands × columns × columns from two sets of `Bands.coefficients`."""
    return np.diff([a.T @ b for a, b in zip(left, right, strict=True)], axis=0, prepend=np.float32(0))


def band_squares(coefficients: list[np.ndarray]) -> np.ndarray:
    """Give bands × columns."""
    return np.diff([column_dots(each, each) for each in coefficients], axis=0, prepend=np.float32(0)).clip(0)


def _patches(position: np.ndarray, patch: np.ndarray, limits: np.ndarray) -> Iterator[np.ndarray]:
    """For each limit in turn, halve the larger patches across their longest axis until none is left."""
    for limit in limits:
        while (sizes := np.bincount(patch)).max() > limit:
            centred = demean(position, patch)
            axis = (indicator(patch).T @ np.square(centred)).argmax(1)[patch]
            rank = np.empty(len(patch), int)
            rank[np.lexsort((centred[np.arange(len(patch)), axis], patch))] = np.arange(len(patch))
            upper = rank - (sizes.cumsum() - sizes)[patch] >= sizes[patch] // 2
            patch = cross(2 * patch + (upper & (sizes[patch] > limit)))
        yield patch


def _polynomials(position: np.ndarray, patch: np.ndarray, degree: np.ndarray) -> sparse.csr_matrix:
    """Give an orthonormal basis of the polynomials on each patch, up to its cells' `degree`; none for 0."""
    members, centred = indicator(patch).T.tocsr(), demean(position.astype(np.float64), patch)
    centred /= np.sqrt(members @ np.square(centred) / members.getnnz(1)[:, None] + 1e-6)[patch]
    squares = [a * b * (degree > 1) for a, b in combinations_with_replacement(centred.T, 2)]
    terms = np.column_stack([np.ones(len(patch)), centred, *squares]) * (degree > 0)[:, None]
    variance, axes = np.linalg.eigh(np.stack([members @ (terms * term[:, None]) for term in terms.T], 1))
    kept = variance > 1e-6 * variance[:, -1:]
    axes /= np.sqrt(np.where(kept, variance, np.inf))[:, None]
    values = np.column_stack([(terms * axes[patch, :, at]).sum(1) for at in range(terms.shape[1])])
    columns, used = (kept.cumsum().reshape(kept.shape) - 1)[patch], kept[patch]
    starts = np.append(0, used.sum(1).cumsum())
    return sparse.csr_matrix((values[used].astype(np.float32), columns[used], starts), (len(patch), kept.sum()))


def _smoothest_first(basis: sparse.csr_matrix, position: np.ndarray, piece: np.ndarray) -> np.ndarray:
    """Give the rotation of `basis` to the eigenvectors of a Matérn kernel that spans the tissue."""
    if not basis.shape[1]:
        return np.zeros((0, 0), np.float32)
    rows = np.flatnonzero(basis.getnnz(1))
    rows = rows[:: max(round(len(rows) / _SAMPLED_PER_TERM / basis.shape[1]), 1)]
    distance = cdist(position[rows], position[rows]) / (np.ptp(position[rows]) + 1e-9)
    kernel = (1 + distance) * np.exp(-distance) * (piece[rows, None] == piece[rows])
    sampled = basis[rows].astype(np.float64).T
    products = (sampled @ sampled.T).toarray() + 1e-6 * np.eye(basis.shape[1])
    axes = linalg.eigh(sampled @ (sampled @ kernel).T, products)[1]
    return np.linalg.qr(axes[:, ::-1])[0].astype(np.float32)
