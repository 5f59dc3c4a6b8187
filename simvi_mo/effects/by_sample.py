"""Each driver's signed effect in each sample, in each cell type and in all together.

Every choice here is made without the samples' conditions, which keeps samples exchangeable (Läuter 1996).
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import special

from simvi_mo._utils.arrays import column_dots, gram, levels, whitener
from simvi_mo._utils.threads import serial_blas
from simvi_mo.effects.blocks import map_blocks
from simvi_mo.effects.cell_type import CellType
from simvi_mo.effects.cohort import Cohort
from simvi_mo.effects.exposures import RANGE
from simvi_mo.effects.problem import MIN_CELLS, Problem
from simvi_mo.effects.spill_over import Senders
from simvi_mo.errors import InputError

ALL_TYPES, LEARNED = "(all types)", "(learned surroundings)"
#: A sample counts for a driver if it holds as much of its variance as this many of the type's cells do on average.
_LEAST_INFORMATION = 5
#: Any number keeps the test valid, and these find a direction that stands out at all.
_POWER_ITERATIONS = 8


@dataclass(frozen=True, eq=False)
class SampleEffects:
    """A row for each cell type and driver, for one block of features."""

    cell_types: list[str]
    drivers: list[str]
    #: Samples × rows × features, NaN where a sample says nothing.
    effects: np.ndarray
    #: Rows × features: how far the samples' effects stand above noise, whatever their signs, as a z-score.
    strength: np.ndarray


@dataclass(frozen=True, eq=False)
class _Products:
    """Sums that add up over cell types, with samples on the first axis and features on the last."""

    #: By driver and form: xᵀy and xᵀx.
    scores: np.ndarray
    information: np.ndarray
    #: By direction of the treatment: Tᵀy, and TᵀT without an axis of features.
    along: np.ndarray
    grams: np.ndarray
    #: yᵀy and the number of measured cells, and the number of cells in TᵀT.
    squares: np.ndarray
    counts: np.ndarray
    sizes: np.ndarray

    def __add__(self, other: _Products) -> _Products:
        return _Products(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))


class _TypeInSamples:
    def __init__(self, cell_type: CellType, sample: np.ndarray, n_samples: int, treatment: np.ndarray) -> None:
        terms, self._cell_type = cell_type.terms(), cell_type
        self._shape = n_samples, len(cell_type.cohort.problem.driver_names), terms.values.shape[2]
        self.drivers, self._samples, self._treatment = terms.drivers, levels(sample), treatment
        self._columns = terms.adjusted(cell_type.nuisance)
        self._least = _LEAST_INFORMATION * np.square(self._columns).mean(0)[:, None]

    def products(self, block: np.ndarray, senders: Senders | None) -> _Products:
        residuals, _ = self._cell_type.residuals(block[self._cell_type.rows], senders)
        n_features, width = residuals.values.shape[1], self._treatment.shape[1]
        scores, information = np.zeros((2, *self._shape, n_features), np.float32)
        along, grams = np.zeros((self._shape[0], width, n_features)), np.zeros((self._shape[0], width, width))
        squares, counts = np.zeros((2, self._shape[0], n_features))
        sizes = np.zeros(self._shape[0])
        shape = len(self.drivers), self._shape[2], n_features
        for code, rows in self._samples:
            values, columns, treatment = residuals.values[rows], self._columns[rows], self._treatment[rows]
            if residuals.observed is None:
                spread, count = column_dots(columns, columns)[:, None], np.full(n_features, len(values))
            else:
                spread, count = np.square(columns).T @ residuals.observed[rows], residuals.observed[rows].sum(0)
            met = np.broadcast_to(spread > self._least, (len(spread), n_features))
            scores[code, self.drivers] = (columns.T @ values * met).reshape(shape)
            information[code, self.drivers] = (spread * met).reshape(shape)
            along[code], grams[code] = treatment.T @ values, gram(treatment, treatment)
            sizes[code] = len(values)
            squares[code], counts[code] = column_dots(values, values), count
        return _Products(scores, information, along, grams, squares, counts, sizes)


def sample_effects(problem: Problem, sample_of: np.ndarray, seed: int) -> Iterator[SampleEffects]:
    """Yield blocks of features, in the outcome's units. `sample_of` is -1 for a cell that is left out."""
    cohort = Cohort.of(problem, problem.tested_rows(sample_of >= 0), seed)
    named = zip(cohort.cell_type.categories, cohort.runs(), strict=True)
    cell_types = {name: own for name, rows in named if (own := CellType(cohort, rows)).large_enough}
    if not cell_types:
        raise InputError(f"No cell type has {MIN_CELLS} cells to compare within samples. Use more cells.")
    treatments = [own.nuisance.projected(own.predictors.treatment) for own in cell_types.values()]
    axes = whitener(sum((gram(each, each) for each in treatments), np.zeros(1)), 1e-4).astype(np.float32)
    learned = bool(axes.size) and not problem.exposures
    in_samples = [
        _TypeInSamples(own, sample_of[cohort.rows[own.rows]], sample_of.max() + 1, treatment @ axes)
        for own, treatment in zip(cell_types.values(), treatments, strict=True)
    ]
    groups = {name: each.drivers for name, each in zip(cell_types, in_samples, strict=True)}
    if len(groups) > 1:
        groups[ALL_TYPES] = np.unique(np.concatenate(list(groups.values())))
    drivers = {name: [problem.driver_names[at] for at in met] + [LEARNED] * learned for name, met in groups.items()}
    type_names = [name for name, own in drivers.items() for _ in own]
    driver_names = [name for own in drivers.values() for name in own]

    def estimate(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        found = []
        for sums, met in zip(_then_total(in_samples, values, cohort.senders(values)), groups.values(), strict=False):
            found += [_by_driver(sums, met), *([_along_treatment(sums)] if learned else [])]
        return np.concatenate([effects for effects, _ in found], 1), np.vstack([strength for _, strength in found])

    scale = np.broadcast_to(cohort.outcome.scale, len(cohort.outcome.features))
    with serial_blas():
        for columns, (effects, strength) in map_blocks(estimate, cohort.outcome, "samples"):
            yield SampleEffects(type_names, driver_names, effects * scale[columns], strength)


def _then_total(types: list[_TypeInSamples], values: np.ndarray, senders: Senders | None) -> Iterator[_Products]:
    """Yield each type's sums, and last theirs together."""
    total = types[0].products(values, senders)
    yield total
    for each in types[1:]:
        yield (own := each.products(values, senders))
        total += own
    yield total


def _by_driver(sums: _Products, drivers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give each driver's slopes in the form that stands out most."""
    scores, information = sums.scores[:, drivers], sums.information[:, drivers]
    slopes = scores / np.where((information > 0) & (sums.counts >= MIN_CELLS)[:, None, None], information, np.nan)
    strength = _above_noise(slopes * scores / _noise(sums)[:, None, None], 0)
    form = strength.argmax(1)[:, None]
    return np.take_along_axis(slopes, form[None], 2)[:, :, 0], strength.max(1)


def _along_treatment(sums: _Products) -> tuple[np.ndarray, np.ndarray]:
    """Give the effect over each sample's own range of the direction that stands out most.

    A slope would not do: the treatment is read from neighbours, so it too varies more where effects are stronger.
    """
    counts = np.where(sums.counts >= MIN_CELLS, sums.counts, np.nan)
    scores = np.nan_to_num(sums.along / np.sqrt(counts * _noise(sums))[:, None])
    direction = np.take_along_axis(scores, np.square(scores).sum(1).argmax(0)[None, None], 0)[0]
    for _ in range(_POWER_ITERATIONS):
        direction = np.einsum("sjg,sg->jg", scores, np.einsum("sjg,jg->sg", scores, direction))
        direction /= np.linalg.norm(direction, axis=0) + 1e-30
    spread = np.einsum("sjg,jg->sg", sums.grams @ direction, direction) / sums.sizes.clip(1)[:, None]
    sizes = np.einsum("sjg,jg->sg", sums.along, direction) / counts / np.sqrt(np.where(spread > 0, spread, np.nan))
    # The direction has no sign of its own, so it takes that of the samples' sum.
    effects = sizes * np.where(np.nansum(sizes, 0) < 0, -1, 1) * np.ptp(special.ndtri(RANGE))
    return effects[:, None], _above_noise(sizes**2 * counts / _noise(sums), len(direction))[None]


def _noise(sums: _Products) -> np.ndarray:
    return sums.squares / sums.counts.clip(1) + 1e-30


def _above_noise(chi_squares: np.ndarray, n_fitted: int) -> np.ndarray:
    """Sum over samples, against what noise gives once a direction among `n_fitted` was chosen to fit it."""
    expected = np.square(np.isfinite(chi_squares).sum(0) ** 0.5 + n_fitted**0.5)
    return ((np.nansum(chi_squares, 0) - expected) / np.sqrt(2 * expected + 1)).clip(0)
