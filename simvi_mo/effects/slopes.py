"""Slopes on the treatment: by least squares for intervals, and pooled over classes for per-cell effects.

A class is a subgroup of cells with slopes of its own: see `Predictors.classes`.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import special

from simvi_mo._utils.arrays import by_level, chunks, column_dots, gram, levels, pseudo_inverse
from simvi_mo._utils.products import product, subtract_product
from simvi_mo.effects.basis import Basis

#: Shrinkage stops here, so that a weak effect keeps its pattern.
_LEAST_KEPT = 0.02
#: Classes' sizes of one effect are expected to differ by at least this share.
_LEAST_SPREAD = 0.3
#: Dependence between neighbours is measured along this many directions; more would add cost and little precision.
_CLUSTERED_DIRECTIONS = 4
#: Rows of a block whose working copies stay in the processor's cache.
_ROWS_AT_ONCE = 2048


@dataclass(frozen=True, eq=False)
class ClassSlopes:
    """Least squares on the orthonormal directions, with features on the last axis."""

    #: Classes × directions.
    slopes: np.ndarray
    #: By class: a variance that, times the inverse of the class's Gram matrix, gives the slopes' covariance.
    variance: np.ndarray
    #: The same, had the slopes explained nothing.
    noise: np.ndarray


@dataclass(frozen=True, eq=False)
class ShrunkSlopes:
    """A cell's slopes are its class's, plus `direction` times its moderators' sum. Features are on the last axis."""

    by_class: np.ndarray
    direction: np.ndarray
    by_moderator: np.ndarray


class TreatmentDesign:
    """All that the features' regressions on the residual treatment share."""

    def __init__(self, basis: Basis, spread: np.ndarray, blocks: np.ndarray) -> None:
        """Each class is a run of rows, and errors are clustered by `blocks`.

        `spread` is the variance of each direction before it was residualised.
        """
        self.basis, self._classes = basis, levels(basis.classes)
        #: Maps the residual treatment to orthonormal directions. A column is zero where nothing new is left.
        self.rotation = _orthonormaliser(gram(basis.treatment, basis.treatment), len(blocks) * spread)
        self.directions = basis.treatment @ self.rotation
        self.grams = np.stack([gram(self.directions[rows], self.directions[rows]) for _, rows in self._classes])
        self.inverses = np.stack([pseudo_inverse(products, 1e-5) for products in self.grams])
        self._ranks = np.rint(np.einsum("cjk,cjk->c", self.grams, self.inverses))[:, None]
        clustered = self.directions[:, np.flatnonzero(self.rotation.diagonal() > 0)[:_CLUSTERED_DIRECTIONS]]
        in_blocks = by_level(clustered, blocks)
        #: Short runs of rows, each with the number of its class.
        self._runs = [
            (at, slice(rows.start + run.start, rows.start + run.stop))
            for at, (_, rows) in enumerate(self._classes)
            for run in chunks(rows.stop - rows.start, _ROWS_AT_ONCE)
        ]
        self._by_block = [in_blocks[rows].T.tocsr() for _, rows in self._runs]
        self._clustered_squares = np.square(clustered).sum(1)
        self._block_leverage = np.asarray(in_blocks.power(2).sum(0)).T.clip(0, 0.99)

    def least_squares(self, residuals: np.ndarray, observed: np.ndarray | None) -> ClassSlopes:
        """`residuals` are 0 where `observed` is."""
        slopes = np.zeros((*self.grams.shape[:2], residuals.shape[1]))
        squares, explained, counts, thinning = np.ones((4, len(slopes), residuals.shape[1]))
        for at, (_, rows) in enumerate(self._classes):
            own, directions = residuals[rows], self.directions[rows]
            scores = product(directions.T, own)
            slopes[at], squares[at], counts[at] = self.inverses[at] @ scores, column_dots(own, own), len(own)
            if observed is not None:
                counts[at] = observed[rows].sum(0)
                gapped = np.flatnonzero(counts[at] < len(own))
                inverses = _inverses_with_gaps(directions, observed[rows][:, gapped])
                slopes[at][:, gapped] = np.einsum("gjk,kg->jg", inverses, scores[:, gapped])
                thinning[at, gapped] = (inverses * self.grams[at]).sum((1, 2)) / max(self._ranks[at, 0], 1)
            explained[at] = column_dots(slopes[at], scores)
        degrees = counts - self._ranks - 1
        variance = np.maximum(squares - explained, 0) / np.where(degrees > 0, degrees, np.nan)
        # Three cells' worth of the overall variance keep a class without any from getting all the weight.
        noise = (squares + 3 * squares.sum(0) / counts.sum(0).clip(1)) / (counts + 3) + 1e-30
        return ClassSlopes(slopes, variance * thinning.clip(1), noise * thinning.clip(1))

    def dependence(self, residuals: np.ndarray, observed: np.ndarray | None, slopes: np.ndarray) -> np.ndarray:
        """Give the factor, at least 1, by which the errors that `slopes` leave are clustered in blocks of tissue."""
        sums, squares = np.float32(0), np.float32(1e-30)
        for (at, rows), by_block in zip(self._runs, self._by_block, strict=True):
            errors = subtract_product(residuals[rows].copy(), self.directions[rows], slopes[at])
            if observed is not None:
                errors *= observed[rows]
            sums += product(by_block, errors)
            squares += self._clustered_squares[rows] @ np.square(errors, out=errors)
        return np.maximum((np.square(sums) / (1 - self._block_leverage)).sum(0) / squares, 1)

    def shrunk(
        self,
        residuals: np.ndarray,
        observed: np.ndarray | None,
        fit: ClassSlopes,
        inflation: np.ndarray,
        n_leading: int,
    ) -> ShrunkSlopes:
        """Fit one direction with a size per class and moderator, then what clearly remains.

        Slopes are pooled in units of each class's noise, times its `inflation`: a gene barely expressed in a class
        barely responds there.
        """
        noise = fit.noise * inflation[:, None]
        spread = np.sqrt(noise)[:, None]
        scores = self.grams @ fit.slopes / spread
        direction, sizes = _one_direction(scores, self.grams, n_leading)
        slopes = sizes[:, None] * direction
        slopes = (slopes + _remainder(scores - self.grams @ slopes, self.grams)) * spread

        moderators = self.basis.moderators
        products, information = np.zeros((2, moderators.shape[1], residuals.shape[1]))
        for at, rows in self._runs:
            along = product(self.directions[rows], direction)
            if observed is not None:
                along *= observed[rows]
            left = subtract_product(residuals[rows].copy(), self.directions[rows], slopes[at])
            products += product(moderators[rows].T, np.multiply(left, along, out=left))
            information += product(np.square(moderators[rows].T), np.square(along, out=along))
        overall = np.einsum("cjj,cg->g", self.grams, noise) / np.einsum("cjj->", self.grams)
        by_moderator = products / (information + 1e-12)
        by_moderator *= _kept((by_moderator * products).sum(0) / overall, 1.5 * len(products))
        return ShrunkSlopes(slopes, direction, by_moderator)

    def coefficients(self, fit: ShrunkSlopes) -> np.ndarray:
        """Give those of the `Basis`."""
        return self.rotation @ np.concatenate([fit.by_class, fit.by_moderator[:, None] * fit.direction])

    def effects(self, fit: ShrunkSlopes, weight: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Write cells × features, times each feature's `weight`, to `out`."""
        direction, opposite = fit.direction * weight, fit.by_class * -weight
        for at, rows in self._runs:
            along = product(self.directions[rows], direction)
            np.multiply(along, product(self.basis.moderators[rows], fit.by_moderator), out=out[rows])
            subtract_product(out[rows], self.directions[rows], opposite[at])
        return out


def _kept(chi_square: np.ndarray, degrees: float | np.ndarray) -> np.ndarray:
    """Give the James–Stein share of an estimate to keep."""
    return np.maximum(1 - degrees / (chi_square + 1e-12), _LEAST_KEPT)


def _one_direction(scores: np.ndarray, grams: np.ndarray, n_leading: int) -> tuple[np.ndarray, np.ndarray]:
    share = np.einsum("cjj->c", grams)[:, None] / np.einsum("cjj->", grams)
    live = np.einsum("cjj->j", grams) > 0
    leading = np.arange(len(live)) < n_leading
    sizes, responds = np.ones((2, *scores[:, 0].shape))
    for _ in range(3):
        pooled = np.einsum("cg,cjg->jg", sizes, scores) / np.sqrt((share * sizes**2).sum(0) + 1e-20)
        direction = np.zeros_like(pooled)
        # Few features follow the later directions, so those must clear a higher bar.
        for block, margin in ((leading & live, 1), (~leading & live, 1.5)):
            direction[block] = pooled[block] * _kept(np.square(pooled[block]).sum(0), margin * float(block.sum()))
        length = np.linalg.norm(direction, axis=0) + 1e-20
        direction /= length
        information = np.einsum("cjg,jg->cg", grams @ direction, direction) + 1e-12
        along = np.einsum("cjg,jg->cg", scores, direction)
        # A class either does not respond or has a size near the common one. This is EM for that mixture.
        for _ in range(3):
            weight = responds * information
            common = (responds * along).sum(0) / weight.sum(0)
            misfit = along - information * common
            excess = (responds * misfit**2 / information).sum(0) - responds.sum(0) + 1
            variance = np.maximum(excess / weight.sum(0), (_LEAST_SPREAD * common) ** 2)
            wider = variance * information + 1
            log_ratio = ((along**2 - misfit**2 / wider) / information - np.log(wider)) / 2
            prior = (responds.sum(0) + 0.5) / (len(responds) + 1)
            responds = special.expit(log_ratio + special.logit(prior)) + 1e-9
        sizes = responds * (common + variance * misfit / wider)
    return direction, sizes * np.minimum(length / (np.abs((pooled * direction).sum(0)) + 1e-20), 1)


def _remainder(scores: np.ndarray, grams: np.ndarray) -> np.ndarray:
    information, axes = np.linalg.eigh(grams)
    informed = information > 1e-6
    rotated = (axes.transpose(0, 2, 1) @ scores) * informed[:, :, None]
    chi_square = (rotated**2 / np.maximum(information, 1e-6)[:, :, None]).sum((0, 1))
    degrees = float(informed.sum())
    variance = np.maximum(chi_square - degrees - (2 * degrees) ** 0.5, 0) / information.sum()
    return axes @ (rotated * variance / (information.clip(0)[:, :, None] * variance + 1))


def _inverses_with_gaps(directions: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Give, for each feature, the inverse Gram matrix of the directions about their mean in its observed cells."""
    products = np.stack([(directions * column[:, None]).T @ observed for column in directions.T]).T.astype(np.float64)
    sums = (directions.T @ observed).T
    products -= sums[:, :, None] * sums[:, None] / observed.sum(0).clip(1)[:, None, None]
    return np.linalg.pinv(products, 1e-5, hermitian=True)


def _orthonormaliser(products: np.ndarray, before: np.ndarray) -> np.ndarray:
    """Gram–Schmidt in the given order, so that leading directions keep their meaning."""
    rotation = np.zeros_like(products)
    for index in range(len(products)):
        column = np.eye(len(products))[index] - rotation @ (rotation.T @ products[index])
        if (left := column @ products @ column) > 1e-4 * before[index] + 1e-12:
            rotation[:, index] = column / np.sqrt(left)
    return rotation.astype(np.float32)
