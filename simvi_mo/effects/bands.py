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

from simvi_mo._utils.arrays import by_level, column_dots, cross, demean, indicator
from simvi_mo._utils.products import product

#: The smallest patches have this many cells for each term of their polynomial, or half as many.
_CELLS_PER_TERM = 4
#: The coarsest fit has up to twice this many terms, as its eigenvectors cost their cube.
_COARSE_TERMS = 128
#: And they are found on this many cells for each term.
_SAMPLED_PER_TERM = 4
#: Smooth patterns gather in the same third of a samplet band, so two of them overlap more than independent terms would.
#: Eigenvectors nearly undo that. Both factors were set on fields that were simulated on real cells' positions.
SAMPLET_OVERLAP, EIGENVECTOR_OVERLAP = 3, 1.4
#: What a quadratic leaves of a smooth pattern falls with the cube of the patch's area, so by this share a band.
LEAK = 1 / 8
#: That remainder is the coarser band's patterns again, in more dimensions. This factor on them was set as those above.
LEAK_OVERLAP = 1.5
#: With no more dimensions than this, a band often holds that little by chance.
_FEW_DIMENSIONS = 16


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
        self._coarsening.append(fit.T.tocsr())
        self._refining = [step.T.tocsr() for step in self._coarsening]
        #: By band: its scale as the cells in a patch, and its dimensions.
        self.sizes = smallest * 2.0 ** np.arange(-1, len(ranks))[::-1]
        self.dimensions = np.diff([0, *ranks, len(piece)])
        #: The bands of eigenvectors, which come before the samplets.
        self.n_coarse = len(self._ends)
        self._overlap = np.repeat([EIGENVECTOR_OVERLAP, SAMPLET_OVERLAP, 1], [self.n_coarse, n_levels - 1, 1])

    def split(self, values: np.ndarray) -> list[np.ndarray]:
        """Give the part of `values` in each band, in an orthonormal basis."""
        details = []
        for step, back in zip(self._coarsening[::-1], self._refining[::-1], strict=True):
            coarser = product(step, values)
            smooth = product(back, coarser)
            details.append(np.subtract(values, smooth, out=smooth))
            values = coarser
        return [*np.split(product(self._rotation.T, values), self._ends[:-1]), *reversed(details)]

    def overlap(self, squares: np.ndarray) -> np.ndarray:
        """Give the factor on a field's part in the variance of its product with a column, from `band_squares`."""
        overlap, squares = np.repeat(self._overlap[:, None], squares.shape[1], 1), squares.clip(1e-30)
        for band in np.flatnonzero(self.dimensions[1:] > _FEW_DIMENSIONS) + 1:
            leaked = (LEAK * squares[band - 1] / squares[band]).clip(0, 1)
            inherited = LEAK_OVERLAP * overlap[band - 1] * self.dimensions[band] / max(self.dimensions[band - 1], 1)
            overlap[band] += leaked * (inherited - overlap[band]).clip(0)
        return overlap

    def shares(self, axes: sparse.csr_matrix) -> np.ndarray:
        """Give the sum of squares in each band, of too many columns to make dense."""
        totals = [axes.power(2).sum()]
        for step in reversed(self._coarsening):
            totals.insert(0, (axes := step @ axes).power(2).sum())
        rotated = np.square(axes.T @ self._rotation).sum(0)
        return np.append([each.sum() for each in np.split(rotated, self._ends[:-1])], np.diff(totals))


def band_products(left: list[np.ndarray], right: list[np.ndarray]) -> np.ndarray:
    """Give bands × columns × columns from two results of `Bands.split`."""
    return np.stack([product(a.T, b) for a, b in zip(left, right, strict=True)])


def band_squares(parts: list[np.ndarray]) -> np.ndarray:
    """Give bands × columns."""
    return np.stack([column_dots(each, each) for each in parts])


def _patches(position: np.ndarray, patch: np.ndarray, limits: np.ndarray) -> Iterator[np.ndarray]:
    """For each limit in turn, halve the larger patches across their longest axis until none is left."""
    for limit in limits:
        while (sizes := np.bincount(patch)).max() > limit:
            centred = demean(position, patch)
            axis = (indicator(patch).T @ np.square(centred)).argmax(1)[patch]
            rank = np.empty(len(patch), int)
            along = centred[np.arange(len(patch)), axis].astype(np.float64)
            # One key, as patches are kept apart by more than they span.
            rank[np.argsort(patch * (2 * np.ptp(along) + 1) + along, kind="stable")] = np.arange(len(patch))
            upper = rank - (sizes.cumsum() - sizes)[patch] >= sizes[patch] // 2
            patch = cross(2 * patch + (upper & (sizes[patch] > limit)))
        yield patch


def _polynomials(position: np.ndarray, patch: np.ndarray, degree: np.ndarray) -> sparse.csr_matrix:
    """Give an orthonormal basis of the polynomials on each patch, up to its cells' `degree`; none for 0."""
    members, centred = indicator(patch).T.tocsr(), demean(position.astype(np.float64), patch)
    centred /= np.sqrt(members @ np.square(centred) / members.getnnz(1)[:, None] + 1e-6)[patch]
    squares = [a * b * (degree > 1) for a, b in combinations_with_replacement(centred.T, 2)]
    terms = np.column_stack([np.ones(len(patch)), centred, *squares]) * (degree > 0)[:, None]
    n_terms, in_patches = terms.shape[1], by_level(terms, patch)
    variance, axes = np.linalg.eigh((in_patches.T @ terms).reshape(-1, n_terms, n_terms))
    kept = variance > 1e-6 * variance[:, -1:]
    axes /= np.sqrt(np.where(kept, variance, np.inf))[:, None]
    values = in_patches @ axes.reshape(-1, n_terms)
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
