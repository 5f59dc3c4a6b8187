"""Remove what identity and covariates predict, each cell by a model fitted on the other folds."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from simvi_mo._utils.arrays import chunks, cross, gram, indicator, pseudo_inverse
from simvi_mo._utils.matrices import dense
from simvi_mo.effects.outcome import Chunk
from simvi_mo.effects.predictors import Predictors

#: Some cells, sorted by fold, and their values a few columns at a time.
Strip: TypeAlias = tuple[np.ndarray, Iterator[tuple[slice, Tensor]]]
_ROWS, _COLUMNS = 4096, 1024


@dataclass
class NuisanceFit:
    """One nuisance model per column of an outcome."""

    #: Strata × columns, and folds × nuisance columns × columns.
    means: Tensor
    coefficients: Tensor
    #: Sums of squares: about the mean, and what the intrinsic embedding explains beyond the covariates.
    total: np.ndarray
    by_intrinsic: np.ndarray
    #: Below this, a sum of squares is rounding error.
    floor: np.ndarray
    #: Slopes on the intrinsic embedding: beside the covariates, and alone.
    within_strata: np.ndarray
    across_strata: np.ndarray


class Nuisance:
    """Least squares within strata. Its columns are made chunk by chunk, and never held for all cells."""

    def __init__(self, predictors: Predictors, adjust_intrinsic: bool) -> None:
        """Without `adjust_intrinsic`, slopes on the intrinsic embedding are reported but not removed."""
        self.predictors, self.strata, self.fold = predictors, cross(predictors.strata), cross(predictors.fold)
        self._n_classes, n_folds = int(predictors.classes.max()) + 1, int(self.fold.max()) + 1
        self._members, self._sizes = indicator(self.strata), np.bincount(self.strata)[:, None]
        self._centre = predictors.intrinsic.mean(0, np.float64).astype(np.float32)
        parts = [np.arange(rows.start, rows.stop) for rows in chunks(len(predictors))]
        sums = sum(self._members[rows].T @ self._raw_columns(rows).astype(np.float64) for rows in parts)
        self._means = (sums / self._sizes).astype(np.float32)
        self.width = self._means.shape[1]
        self._means[:, 0] = 0  # a fold's training cells need their own intercept
        by_fold, by_stratum = np.zeros((n_folds, self.width, self.width)), np.zeros((n_folds, *self._means.shape))
        self._intrinsic_gram = np.zeros((len(self._centre), len(self._centre)))
        for rows in parts:
            columns = self.columns(rows)
            self._intrinsic_gram += gram(*[predictors.intrinsic[rows] - self._centre] * 2)
            for fold, own in levels(self.fold[rows]):
                by_fold[fold] += gram(columns[own], columns[own])
                by_stratum[fold] += self._members[rows[own]].T @ columns[own]
        self._by_stratum = torch.from_numpy(by_stratum).float().mT
        whole = by_fold.sum(0)
        without = np.arange(self.width) < self.width - len(self._centre)
        used = without | adjust_intrinsic
        solvers = [pseudo_inverse((whole - own) * np.outer(used, used), 1e-6) for own in by_fold]
        self._solvers = torch.from_numpy(np.stack(solvers)).float()
        self._inverses = [pseudo_inverse(whole, 1e-6), pseudo_inverse(whole * np.outer(without, without), 1e-6)]
        self.degrees = len(predictors) - len(self._sizes) - int(np.count_nonzero(whole.diagonal()[1:] > 1e-6))

    def columns(self, rows: np.ndarray) -> np.ndarray:
        return self._raw_columns(rows) - self._means[self.strata[rows]]

    def _raw_columns(self, rows: np.ndarray) -> np.ndarray:
        predictors = self.predictors
        technical = predictors.technical[rows].clip(-4, 4)
        curve = np.hstack([technical, technical * technical])
        by_class = np.zeros((len(rows), self._n_classes, curve.shape[1]), np.float32)
        by_class[np.arange(len(rows)), predictors.classes[rows]] = curve
        shared = [np.ones((len(rows), 1)), predictors.covariates[rows], technical**3, np.abs(technical) ** 3]
        return np.hstack(
            [*shared, by_class.reshape(len(rows), -1), predictors.intrinsic[rows] - self._centre], dtype="f"
        )

    def strips(self, stream: Iterable[Chunk]) -> Iterator[Strip]:
        """Cut chunks into dense pieces of a size that suits the cache and matrix products."""

        def pieces(values: Any) -> Iterator[tuple[slice, Tensor]]:
            for columns in chunks(values.shape[1], _COLUMNS):
                yield columns, torch.from_numpy(np.ascontiguousarray(dense(values[:, columns])))

        for cells, values in _of_at_least(stream, _ROWS):
            for rows in np.array_split(np.arange(len(cells)), max(len(cells) // _ROWS, 1)):
                rows = rows[np.argsort(self.fold[cells[rows]], kind="stable")]
                yield cells[rows], pieces(values[rows])

    def fit(self, stream: Iterable[Chunk], n_columns: int) -> NuisanceFit:
        """Fit every column in one pass. A column with a gap gets NaN."""
        n_intrinsic = len(self._centre)
        products = zeros(len(self._solvers), self.width, n_columns)
        sums, squares = (torch.zeros(size, n_columns, dtype=torch.float64) for size in (len(self._sizes), 1))
        for cells, pieces in self.strips(stream):
            design, folds = torch.from_numpy(self.columns(cells)), levels(self.fold[cells])
            present, strata = map(torch.from_numpy, np.unique(self.strata[cells], return_inverse=True))
            for columns, values in pieces:
                add_products(products[:, :, columns], design, values, folds)
                sums[present, columns] += values.new_zeros(len(present), values.shape[1]).index_add_(0, strata, values)
                squares[0, columns] += values.square_().sum(0)
        means = (sums / torch.from_numpy(self._sizes)).float()
        # The last nuisance columns are the intrinsic ones; their stratum means are added back here.
        tail = slice(self.width - n_intrinsic, None)
        across = products[:, tail].sum(0).numpy() + self._means[:, tail].T @ sums.numpy()
        products -= self._by_stratum @ means
        whole = products.sum(0)
        full, partial = (inverse @ whole.numpy() for inverse in self._inverses)
        return NuisanceFit(
            means,
            self._solvers @ (whole - products),
            total=(squares[0] - sums.sum(0) ** 2 / len(self.predictors)).numpy(),
            by_intrinsic=np.maximum(((full - partial) * whole.numpy()).sum(0), 0),
            within_strata=full[tail].astype(np.float32),
            floor=1e-6 * squares[0].numpy(),
            across_strata=pseudo_inverse(self._intrinsic_gram, 1e-4) @ across,
        )

    def residuals(self, stream: Iterable[Chunk], fit: NuisanceFit) -> Iterator[Strip]:
        def reduced(cells: np.ndarray, pieces: Iterator[tuple[slice, Tensor]]) -> Iterator[tuple[slice, Tensor]]:
            design, folds = torch.from_numpy(self.columns(cells)), levels(self.fold[cells])
            for columns, values in pieces:
                values -= fit.means[:, columns].index_select(0, torch.from_numpy(self.strata[cells]))
                for fold, rows in folds:
                    values[rows].addmm_(design[rows], fit.coefficients[fold, :, columns], alpha=-1)
                yield columns, values

        return ((cells, reduced(cells, pieces)) for cells, pieces in self.strips(stream))

    def residualise(self, values: np.ndarray, learner: Any = None) -> np.ndarray:
        """Give the residuals of a matrix in memory, by least squares or by a scikit-learn regressor."""
        if learner is not None:
            return self._by_learner(values, learner)
        stream = [(np.arange(len(values)), values)]
        residuals = np.empty(values.shape, np.float32)
        for cells, pieces in self.residuals(stream, self.fit(stream, values.shape[1])):
            for columns, piece in pieces:
                residuals[cells, columns] = piece.numpy()
        return residuals

    def _by_learner(self, values: np.ndarray, learner: Any) -> np.ndarray:
        from sklearn.model_selection import PredefinedSplit, cross_val_predict

        design, folds = self.columns(np.arange(len(values)))[:, 1:], PredefinedSplit(self.fold)
        residuals = values - (self._members.T @ values / self._sizes)[self.strata]
        for column in residuals.T:
            column -= cross_val_predict(learner, design, column, cv=folds)
        return residuals.astype(np.float32)


def levels(codes: np.ndarray) -> list[tuple[int, Any]]:
    """Give each code with its rows: as a slice where the codes are sorted, which saves a copy."""
    order = np.argsort(codes, kind="stable")
    present, starts = np.unique(codes[order], return_index=True)
    spans = [slice(start, stop) for start, stop in zip(starts, [*starts[1:], len(codes)], strict=True)]
    pick: Callable[[slice], Any] = (lambda span: span) if (np.diff(codes) >= 0).all() else order.__getitem__
    return [(int(code), pick(span)) for code, span in zip(present, spans, strict=True)]


def zeros(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.float32)


def take(values: Tensor, rows: Any) -> Tensor:
    return values[rows] if isinstance(rows, slice) else values.index_select(0, torch.from_numpy(rows))


def add_products(totals: Tensor, left: Tensor, right: Tensor, groups: list[tuple[int, Any]]) -> None:
    """Add ``left.T @ right`` over each group's rows to that group's total."""
    for code, rows in groups:
        totals[code].addmm_(take(left, rows).T, take(right, rows))


def _of_at_least(stream: Iterable[Chunk], n_rows: int) -> Iterator[Chunk]:
    """Join short sparse chunks, since each one costs a pass over all totals."""
    waiting: list[Chunk] = []
    for chunk in stream:
        waiting += [chunk] * bool(len(chunk[0]))
        if waiting and (isinstance(chunk[1], np.ndarray) or sum(len(cells) for cells, _ in waiting) >= n_rows):
            yield _joined(waiting)
            waiting = []
    if waiting:
        yield _joined(waiting)


def _joined(parts: list[Chunk]) -> Chunk:
    cells, values = zip(*parts, strict=True)
    return parts[0] if len(parts) == 1 else (np.concatenate(cells), sparse.vstack(values, format="csr"))
