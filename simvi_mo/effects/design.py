"""The residual treatment, and the sums of products with it from which every result follows."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from simvi_mo._utils.arrays import chunks, gram
from simvi_mo.effects.nuisance import Nuisance, NuisanceFit, Strip, add_products, levels, take, zeros
from simvi_mo.effects.predictors import Predictors


@dataclass
class Basis:
    """Rows of the effect model: the residual treatment, with slopes by class and along the moderators."""

    treatment: np.ndarray
    moderators: np.ndarray
    classes: np.ndarray

    def rows(self, cells: Any) -> np.ndarray:
        """Give the treatment, then its product with each moderator."""
        treatment, moderators = self.treatment[cells], self.moderators[cells]
        products = moderators[:, :, None] * treatment[:, None]
        return np.hstack([treatment, products.reshape(len(treatment), moderators.shape[1] * treatment.shape[1])])

    def grams(self, n_classes: int, cells: np.ndarray) -> np.ndarray:
        """Give the Gram matrix of `rows` within each class."""
        width = self.treatment.shape[1] * (1 + self.moderators.shape[1])
        totals = np.zeros((n_classes, width, width))
        for part in chunks(len(cells)):
            for code, own in levels(self.classes[cells[part]]):
                rows = self.rows(cells[part][own])
                totals[code] += gram(rows, rows)
        return totals

    def effects(self, cells: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        """Give cells × features from (classes, then moderators) × directions × features."""
        effects = zeros(len(cells), coefficients.shape[2])
        for code, own in levels(self.classes[cells]) if effects.numel() else []:
            slopes = torch.from_numpy(self.stacked(coefficients, code))
            for part in np.array_split(np.arange(len(cells))[own], len(cells) // 32_768 + 1):
                effects.index_copy_(0, torch.from_numpy(part), torch.from_numpy(self.rows(cells[part])) @ slopes)
        return effects.numpy()

    def stacked(self, coefficients: np.ndarray, code: int) -> np.ndarray:
        """Give the coefficients that multiply `rows` in one class."""
        shared = coefficients[len(coefficients) - self.moderators.shape[1] :]
        return np.concatenate([coefficients[code : code + 1], shared]).reshape(-1, coefficients.shape[2])

    def squares(self, grams: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        """Sum each feature's squared effects over the cells of `grams`."""
        total = np.zeros(coefficients.shape[2])
        for code in np.flatnonzero(grams.any((1, 2))):
            slopes = self.stacked(coefficients, int(code))
            total += np.einsum("rg,rg->g", grams[code].astype(np.float32) @ slopes, slopes)
        return total


@dataclass
class Moments:
    """Sums over cells of residual outcomes times something, with features on the last axis."""

    #: Times the orthonormal directions.
    by_class: np.ndarray
    by_block: np.ndarray
    #: Squared residuals by class, alone and times each squared direction.
    squares: np.ndarray
    weighted_squares: np.ndarray
    #: Times the basis's rows, and the neighbours' residual intrinsic embedding.
    on_basis: np.ndarray
    on_neighbours: np.ndarray


@dataclass(frozen=True)
class Method:
    """How nuisance is removed."""

    adjust_intrinsic: bool
    learner: Any = None


class Design:
    """All that the features measured in the same cells share."""

    def __init__(
        self, predictors: Predictors, n_classes: int, moderators: np.ndarray, weights: np.ndarray | None, method: Method
    ) -> None:
        """With archetype `weights`, effects are estimated on those, as in the paper. Tests use the treatment."""
        self.nuisance, learner = Nuisance(predictors, method.adjust_intrinsic), method.learner
        self.classes, self.blocks = predictors.classes, predictors.blocks()
        self.treatment = self.nuisance.residualise(predictors.treatment, learner)
        self.neighbours = self.nuisance.residualise(predictors.neighbour_intrinsic)
        #: Maps the residual treatment to orthonormal directions. A column is zero where nothing new is left.
        self.rotation = _orthonormaliser(
            gram(self.treatment, self.treatment), len(predictors) * predictors.treatment.var(0)
        )
        if weights is None:
            self.basis = Basis(self.treatment, moderators, self.classes)
        else:
            residual = self.nuisance.residualise(weights, learner)
            self.basis = Basis(residual, moderators, np.zeros(len(predictors), int))
        everyone, directions = np.arange(len(predictors)), self.treatment @ self.rotation
        self.n_classes, self.class_sizes = n_classes, np.bincount(self.classes, minlength=n_classes)
        self.basis_grams = self.basis.grams(n_classes if weights is None else 1, everyone)
        self.class_grams = Basis(directions, moderators[:, :0], self.classes).grams(n_classes, everyone)
        self.block_grams = Basis(directions, moderators[:, :0], self.blocks).grams(self.blocks.max() + 1, everyone)
        self.neighbour_gram = gram(self.neighbours, self.neighbours)
        if not method.adjust_intrinsic:
            intrinsic = self.nuisance.residualise(predictors.intrinsic)
            self._class_overlap = _products(directions, intrinsic, self.classes, n_classes)
            self._block_overlap = _products(directions, intrinsic, self.blocks, len(self.block_grams))
            self._neighbour_overlap = gram(self.neighbours, intrinsic)

    @property
    def live(self) -> np.ndarray:
        """Marks the directions that are left."""
        return self.rotation.diagonal() > 0

    @property
    def values_per_feature(self) -> int:
        """Count the totals that one feature needs."""
        n_sums = (len(self.block_grams) + 2 * self.n_classes) * len(self.rotation) + self.basis_grams.shape[1]
        return n_sums + 15 * self.nuisance.width + 3 * int(self.nuisance.strata.max())

    def moments(self, residuals: Iterable[Strip], n_features: int) -> Moments:
        n_directions, n_rows = len(self.rotation), self.basis_grams.shape[1]
        by_class, by_block = (zeros(len(g), n_directions, n_features) for g in (self.class_grams, self.block_grams))
        squares = zeros(self.n_classes, 1 + n_directions, n_features)
        pooled = zeros(n_rows + self.neighbours.shape[1], n_features)
        for cells, pieces in residuals:
            directions = torch.from_numpy(self.treatment[cells] @ self.rotation)
            weights = torch.cat([directions.new_ones(len(cells), 1), directions.square()], 1)
            others = torch.from_numpy(np.hstack([self.basis.rows(cells), self.neighbours[cells]]))
            classes, blocks = levels(self.classes[cells]), levels(self.blocks[cells])
            for columns, values in pieces:
                pooled[:, columns].addmm_(others.T, values)
                add_products(by_block[:, :, columns], directions, values, blocks)
                for code, rows in classes:
                    own = take(values, rows)
                    by_class[code, :, columns].addmm_(take(directions, rows).T, own)
                    squares[code, :, columns].addmm_(take(weights, rows).T, own.square_())
        sums = (by_class, by_block, squares[:, 0], squares[:, 1:], pooled[:n_rows], pooled[n_rows:])
        return Moments(*(each.numpy() for each in sums))

    def beyond_intrinsic(self, moments: Moments, fit: NuisanceFit) -> Moments:
        """Remove from `moments` what the intrinsic embedding predicts, where the nuisance model left it in."""
        left = np.maximum(1 - fit.by_intrinsic / moments.squares.sum(0), 1e-3).astype(np.float32)
        return replace(
            moments,
            by_class=moments.by_class - self._class_overlap @ fit.within_strata,
            by_block=moments.by_block - self._block_overlap @ fit.within_strata,
            squares=moments.squares * left,
            weighted_squares=moments.weighted_squares * left,
            on_neighbours=moments.on_neighbours - self._neighbour_overlap @ fit.within_strata,
        )

    def noise(self, moments: Moments) -> np.ndarray:
        """Give classes × features of residual variances, drawn a little towards each feature's overall one."""
        overall = moments.squares.sum(0) / self.class_sizes.sum()
        return (moments.squares + 3 * overall) / (self.class_sizes[:, None] + 3).astype(np.float32) + 1e-30


def _products(left: np.ndarray, right: np.ndarray, codes: np.ndarray, n_levels: int) -> np.ndarray:
    totals = zeros(n_levels, left.shape[1], right.shape[1])
    add_products(totals, torch.from_numpy(left), torch.from_numpy(right), levels(codes))
    return totals.numpy()


def _orthonormaliser(products: np.ndarray, before: np.ndarray) -> np.ndarray:
    """Gram–Schmidt in the given order, so that leading directions keep their meaning."""
    rotation = np.zeros_like(products)
    for index in range(len(products)):
        column = np.eye(len(products))[index] - rotation @ (rotation.T @ products[index])
        if (left := column @ products @ column) > 1e-4 * before[index] + 1e-12:
            rotation[:, index] = column / np.sqrt(left)
    return rotation.astype(np.float32)
