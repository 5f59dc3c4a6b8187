"""Run the regressions for every feature, a panel of features at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np

from simvi_mo._utils.arrays import chunks
from simvi_mo._utils.progress import progress
from simvi_mo.effects.design import Design, Method, Moments
from simvi_mo.effects.nuisance import NuisanceFit
from simvi_mo.effects.outcome import Chunk, Outcome
from simvi_mo.effects.predictors import Predictors
from simvi_mo.errors import InputError

Sums = TypeVar("Sums", NuisanceFit, Moments)
MIN_CELLS, _MIN_DEGREES = 20, 5
#: Values held at once: of running totals, of chunks kept for the second pass, and of dense outcomes.
_MAX_TOTALS, _MAX_KEPT, _MAX_DENSE = 60_000_000, 40_000_000, 20_000_000


@dataclass
class Panel:
    """Some features, all measured in the same cells."""

    columns: np.ndarray
    design: Design
    fit: NuisanceFit
    moments: Moments


@dataclass
class Regression:
    """Iterate over it for panels. Afterwards, `notes` says why any feature was left out."""

    outcome: Outcome
    predictors: Predictors
    moderators: np.ndarray
    method: Method
    archetype_weights: np.ndarray | None = None

    def __post_init__(self) -> None:
        self.notes = np.full(len(self.outcome.features), "", object)
        #: For a feature with gaps, its column and a bit per cell that is set where it has a value.
        self.gaps: dict[int, np.ndarray] = {}

    @cached_property
    def design(self) -> Design:
        design = self._design_for(np.arange(len(self.predictors)))
        if design is None:
            raise InputError(
                f"Effects cannot be estimated from {len(self.predictors):,} cells: too few, or their surroundings do "
                "not vary once identity and covariates are held fixed. Use more cells, or fewer covariates."
            )
        return design

    def __iter__(self) -> Iterator[Panel]:
        columns = np.arange(len(self.outcome.features))
        if self.method.learner is None:
            with_gaps = [columns[:0]]
            size = max(_MAX_TOTALS // self.design.values_per_feature, 64)
            for part in chunks(len(columns), size):
                panel = self._panel(self.design, self.outcome, columns[part], columns[part])
                with_gaps.append(panel.columns[np.isnan(panel.fit.total)])
                yield from self._usable(panel)
            columns = np.concatenate(with_gaps)
        for part in chunks(len(columns), max(_MAX_DENSE // len(self.predictors), 1)):
            yield from self._by_pattern(columns[part])

    def _by_pattern(self, columns: np.ndarray) -> Iterator[Panel]:
        """Give features with the same gaps a design of their own, which keeps each one's result exact."""
        narrow = self.outcome.narrowed(columns)
        values = ((narrow.load() - narrow.centre) / narrow.scale).astype(np.float32)
        patterns, pattern_of = np.unique(np.packbits(np.isfinite(values).T, axis=1), axis=0, return_inverse=True)
        for index, pattern in enumerate(progress(patterns, "effects on features with gaps")):
            rows, own = np.flatnonzero(np.unpackbits(pattern)), np.flatnonzero(pattern_of.ravel() == index)
            design = self.design if len(rows) == len(values) else self._design_for(rows)
            if design is None:
                self.notes[columns[own]] = f"measured in too few cells ({len(rows)})"
                continue
            if len(rows) < len(values):
                self.gaps |= dict.fromkeys(columns[own].tolist(), pattern)
            yield from self._usable(self._in_memory(design, values[np.ix_(rows, own)], columns[own]))

    def _panel(self, design: Design, outcome: Outcome, read: np.ndarray, columns: np.ndarray) -> Panel:
        stream = _replayable(lambda: progress(outcome.stream(read), f"effects on {len(read):,} features"))
        fit = design.nuisance.fit(stream(), len(read))
        return Panel(columns, design, fit, design.moments(design.nuisance.residuals(stream(), fit), len(read)))

    def _in_memory(self, design: Design, values: np.ndarray, columns: np.ndarray) -> Panel:
        nuisance, cells = design.nuisance, np.arange(len(values))
        fit = nuisance.fit([(cells, values)], len(columns))
        if self.method.learner is None:
            residuals = nuisance.residuals([(cells, values)], fit)
        else:
            residuals = nuisance.strips([(cells, nuisance.residualise(values, self.method.learner))])
        return Panel(columns, design, fit, design.moments(residuals, len(columns)))

    def _usable(self, panel: Panel) -> Iterator[Panel]:
        fit = panel.fit
        self.notes[panel.columns[panel.moments.squares.sum(0) <= fit.floor]] = "fixed by identity and covariates"
        self.notes[panel.columns[fit.total <= fit.floor]] = "constant"
        keep = np.isfinite(fit.total) & (self.notes[panel.columns] == "")
        if keep.all():
            yield panel
        elif keep.any():
            yield Panel(panel.columns[keep], panel.design, _only(fit, keep), _only(panel.moments, keep))

    def _design_for(self, rows: np.ndarray) -> Design | None:
        if len(rows) < MIN_CELLS:
            return None
        weights = None if self.archetype_weights is None else self.archetype_weights[rows]
        n_classes = int(self.predictors.classes.max()) + 1
        design = Design(self.predictors[rows], n_classes, self.moderators[rows], weights, self.method)
        return design if design.nuisance.degrees >= _MIN_DEGREES and design.rotation.any() else None


def _only(sums: Sums, features: np.ndarray) -> Sums:
    return replace(sums, **{name: values[..., features] for name, values in vars(sums).items()})


def _replayable(read: Callable[[], Iterable[Chunk]]) -> Callable[[], Iterator[Chunk]]:
    """Keep a small stream's chunks, so that its second pass costs no reading."""
    kept: list[Chunk] = []
    size = 0

    def replay() -> Iterator[Chunk]:
        nonlocal size
        if kept:
            yield from kept
            return
        for chunk in read():
            size += chunk[1].size
            kept[:] = [*kept, chunk] if size <= _MAX_KEPT else []
            yield chunk

    return replay
