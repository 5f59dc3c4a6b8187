"""Each driver's signed effect in each sample, in each cell type and in all together.

Every choice here is made without the samples' conditions, which keeps samples exchangeable (Läuter 1996).
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from simvi_mo._utils.arrays import column_dots, gram, levels, whitener
from simvi_mo._utils.products import product
from simvi_mo._utils.threads import all_in_threads, serial_blas
from simvi_mo.effects.blocks import Result, map_blocks
from simvi_mo.effects.cell_type import CellType
from simvi_mo.effects.cohort import Cohort
from simvi_mo.effects.exposures import RANGE, SHARE_FORMS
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
class SampleProducts:
    """Sums that add up over sections and cell types, with samples on the first axis and features on the last."""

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

    @classmethod
    def zeros(cls, shape: tuple[int, ...], n_directions: int) -> SampleProducts:
        """`shape` is samples × drivers × forms × features."""
        n_samples, n_features = shape[0], shape[-1]
        along, grams = (
            np.zeros((n_samples, n_directions, n_features)),
            np.zeros((n_samples, n_directions, n_directions)),
        )
        scores, information = np.zeros((2, *shape), np.float32)
        return cls(scores, information, along, grams, *np.zeros((2, n_samples, n_features)), np.zeros(n_samples))  # type: ignore[call-arg]

    def __add__(self, other: SampleProducts) -> SampleProducts:
        return SampleProducts(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))


class _TypeInSamples:
    def __init__(self, cell_type: CellType, sample: np.ndarray, n_samples: int) -> None:
        terms, problem, self._cell_type = cell_type.terms(), cell_type.cohort.problem, cell_type
        self._shape = n_samples, len(problem.driver_names), terms.values.shape[2]
        self.drivers, self._samples = terms.drivers, levels(sample)
        self.treatment = cell_type.nuisance.projected(cell_type.predictors.treatment)
        self._columns = terms.adjusted(cell_type.nuisance)
        self._least = _LEAST_INFORMATION * np.square(self._columns).mean(0)[:, None]
        #: Drivers × forms: what each term was divided by. It is 0 for one of ranks, which hold among these cells alone.
        self.ranges = np.zeros(self._shape[1:])
        if problem.exposures:
            self.ranges[terms.drivers, 0] = (terms.high - terms.low)[:, 0]
        else:
            powers = np.array([power for _, power in SHARE_FORMS])
            self.ranges[terms.drivers] = terms.high**powers - terms.low**powers

    def products(self, block: np.ndarray, senders: Senders | None) -> SampleProducts:
        residuals, _ = self._cell_type.residuals(block[self._cell_type.rows], senders)
        n_features = residuals.values.shape[1]
        sums = SampleProducts.zeros((*self._shape, n_features), self.treatment.shape[1])
        shape = len(self.drivers), self._shape[2], n_features
        for code, rows in self._samples:
            values, columns, treatment = residuals.values[rows], self._columns[rows], self.treatment[rows]
            if residuals.observed is None:
                spread, count = column_dots(columns, columns)[:, None], np.full(n_features, len(values))
            else:
                spread, count = np.square(columns).T @ residuals.observed[rows], residuals.observed[rows].sum(0)
            met = np.broadcast_to(spread > self._least, (len(spread), n_features))
            sums.scores[code, self.drivers] = (product(columns.T, values) * met).reshape(shape)
            sums.information[code, self.drivers] = (spread * met).reshape(shape)
            sums.along[code], sums.grams[code] = product(treatment.T, values), gram(treatment, treatment)
            sums.squares[code], sums.counts[code], sums.sizes[code] = column_dots(values, values), count, len(values)
        return sums


class SampleSums:
    """The cell types of one problem, by sample. `sample_of` is -1 for a cell that is left out."""

    @serial_blas()
    def __init__(self, problem: Problem, sample_of: np.ndarray, seed: int) -> None:
        self._cohort = cohort = Cohort.of(problem, problem.tested_rows(sample_of >= 0), seed)

        def in_samples(rows: slice) -> _TypeInSamples | None:
            own = CellType(cohort, rows)
            return _TypeInSamples(own, sample_of[cohort.rows[rows]], sample_of.max() + 1) if own.large_enough else None

        named = zip(cohort.cell_type.categories, all_in_threads(in_samples, cohort.runs()), strict=True)
        self.types = {name: own for name, own in named if own}
        if not self.types:
            raise InputError(f"No cell type has {MIN_CELLS} cells to compare within samples. Use more cells.")

    def map(self, work: Callable[[Iterator[SampleProducts]], Result]) -> Iterator[tuple[slice, Result]]:
        """Yield each block of features, and what `work` makes of its types' sums."""

        def of_block(values: np.ndarray) -> Result:
            senders = self._cohort.senders(values)
            return work(own.products(values, senders) for own in self.types.values())

        with serial_blas():
            yield from map_blocks(of_block, self._cohort.outcome, "samples")


class ComparedRows:
    """The pairs of a cell type and a driver in which conditions are compared."""

    def __init__(self, met: dict[str, np.ndarray], names: list[str], grams: np.ndarray, *, of_exposures: bool) -> None:
        """`met` has the numbers of each type's drivers among `names`, and `grams` is TᵀT over all cells."""
        self._met = met | ({ALL_TYPES: np.unique(np.concatenate(list(met.values())))} if len(met) > 1 else {})
        self._axes = whitener(grams, 1e-4)
        self._learned = bool(self._axes.size) and not of_exposures
        drivers = {name: [names[at] for at in own] + [LEARNED] * self._learned for name, own in self._met.items()}
        self._type_names = [name for name, own in drivers.items() for _ in own]
        self._driver_names = [name for own in drivers.values() for name in own]

    def estimate(self, by_type: Iterable[SampleProducts]) -> SampleEffects:
        found = []
        for sums, met in zip(_then_total(iter(by_type)), self._met.values(), strict=False):
            found.append(_by_driver(sums, met))
            if self._learned:
                axes = self._axes
                found.append(
                    _along_treatment(replace(sums, along=axes.T @ sums.along, grams=axes.T @ sums.grams @ axes))
                )
        effects, strength = np.concatenate([each for each, _ in found], 1), np.vstack([each for _, each in found])
        return SampleEffects(self._type_names, self._driver_names, effects, strength)


def sample_effects(problem: Problem, sample_of: np.ndarray, seed: int) -> Iterator[SampleEffects]:
    """Yield blocks of features, in the outcome's units."""
    sums = SampleSums(problem, sample_of, seed)
    met = {name: own.drivers for name, own in sums.types.items()}
    grams = np.sum([gram(own.treatment, own.treatment) for own in sums.types.values()], 0)
    rows = ComparedRows(met, problem.driver_names, grams, of_exposures=bool(problem.exposures))
    scale = np.broadcast_to(problem.outcome.scale, len(problem.outcome.features))
    for columns, found in sums.map(rows.estimate):
        yield replace(found, effects=found.effects * scale[columns])


def _then_total(by_type: Iterator[SampleProducts]) -> Iterator[SampleProducts]:
    """Yield each type's sums, and last theirs together."""
    yield (total := next(by_type))
    for own in by_type:
        yield own
        total += own
    yield total


def _by_driver(sums: SampleProducts, drivers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give each driver's slopes in the form that stands out most."""
    scores, information = sums.scores[:, drivers], sums.information[:, drivers]
    slopes = scores / np.where((information > 0) & (sums.counts >= MIN_CELLS)[:, None, None], information, np.nan)
    strength = _above_noise(slopes * scores / _noise(sums)[:, None, None], 0)
    form = strength.argmax(1)[:, None]
    return np.take_along_axis(slopes, form[None], 2)[:, :, 0], strength.max(1)


def _along_treatment(sums: SampleProducts) -> tuple[np.ndarray, np.ndarray]:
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


def _noise(sums: SampleProducts) -> np.ndarray:
    return sums.squares / sums.counts.clip(1) + 1e-30


def _above_noise(chi_squares: np.ndarray, n_fitted: int) -> np.ndarray:
    """Sum over samples, against what noise gives once a direction among `n_fitted` was chosen to fit it."""
    expected = np.square(np.isfinite(chi_squares).sum(0) ** 0.5 + n_fitted**0.5)
    return ((np.nansum(chi_squares, 0) - expected) / np.sqrt(2 * expected + 1)).clip(0)
