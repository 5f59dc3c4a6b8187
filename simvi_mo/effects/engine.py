"""From an outcome and its predictors to `Effects`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, get_args

import numpy as np
import pandas as pd

from simvi_mo._utils.arrays import level_means
from simvi_mo._utils.threads import serial_blas
from simvi_mo.effects.analysis import BlockAnalysis, Findings
from simvi_mo.effects.archetypes import Archetypes
from simvi_mo.effects.blocks import map_blocks
from simvi_mo.effects.calls import tabulate, with_labels
from simvi_mo.effects.cell_type import CellType, is_estimated
from simvi_mo.effects.cohort import Cohort
from simvi_mo.effects.drivers import Drivers
from simvi_mo.effects.exposure_analysis import ExposureAnalysis
from simvi_mo.effects.intervals import TYPICAL_SHARE, ArchetypeEffects
from simvi_mo.effects.paper import paper_estimates
from simvi_mo.effects.patterns import Pattern, Patterns
from simvi_mo.effects.positivity import Positivity
from simvi_mo.effects.problem import Mode, Problem
from simvi_mo.effects.result import Effects
from simvi_mo.effects.sums import EffectSums
from simvi_mo.effects.surroundings_analysis import SurroundingsAnalysis
from simvi_mo.errors import InputError, not_found


@serial_blas()
def solve(
    problem: Problem,
    params: dict[str, Any],
    *,
    mode: Mode,
    n_archetypes: int | None,
    positivity_filter: bool,
    learner: Any,
    seed: int,
    labels: dict[str, pd.Categorical] | None = None,
) -> tuple[Effects, EffectSums]:
    """Estimate and test every feature's effect. `params` and the cells' `labels` are only recorded."""
    if mode not in get_args(Mode):
        raise not_found(mode, "the modes", get_args(Mode))
    if learner is not None and (isinstance(learner, type) or not hasattr(learner, "fit")):
        raise InputError(f"learner is {learner!r}. Pass a scikit-learn regressor, such as Ridge(), or None.")
    if problem.exposures and mode != "shrunk":
        raise InputError(f"Mode {mode!r} regresses on archetypes, not on an exposure. Leave out one of the two.")
    rows, placed = problem.tested_rows(), problem.placed
    archetypes = Archetypes.fit(problem.spatial[placed], n_archetypes, seed=seed)
    weights = np.full((len(placed), len(archetypes.points)), np.nan, np.float32)
    weights[placed] = archetypes.weights(problem.spatial[placed])
    if mode == "shrunk":
        positivity = Positivity.by_confinement(problem.spatial, weights, problem.cluster)
    else:
        positivity = Positivity.by_archetypes(weights, problem.cluster)
    cohort = Cohort.of(problem, problem.tested_rows(~positivity.flagged) if positivity_filter else rows, seed)
    rows, outcome = cohort.tested, cohort.outcome
    analysis = (ExposureAnalysis if problem.exposures else SurroundingsAnalysis)(cohort, learner, seed)

    found = _joined(list(map_blocks(analysis, outcome, "effects")))
    shared_error = found.by_pair.pop("shared_error")
    drivers = Drivers.of(cohort, analysis.regressions, found.by_pair)
    by_feature = {name: found.by_feature[name] for name in ("pooled", "mean", "total")}
    types, senders = cohort.cell_type.categories, problem.identities.kind_names
    sums = EffectSums(outcome.features, types, senders, by_feature, found.by_type, drivers, shared_error)
    table, by_type = tabulate(sums, problem.of_removed_cells)
    basis, coefficients, patterns = analysis.design.basis, found.by_feature["coefficients"], _patterns(analysis, found)
    coefficients[:, :, ~is_estimated(found.by_type["note"])] = np.nan
    if mode != "shrunk":
        kept = weights[np.ix_(rows, ~(positivity.violating & positivity_filter))]
        basis, paper = paper_estimates(problem.outcome.placed(rows), problem.predictors[rows], kept, mode, learner)
        coefficients, patterns.parts = paper.pop("coefficients"), []
        table = table.assign(**paper)
    table, huber = with_labels(table)

    design, predictors = analysis.design, cohort.predictors
    archetype_effects = ArchetypeEffects(
        slopes=found.by_feature["slopes"],
        variance=np.where(np.isnan(coefficients[0, 0]), np.nan, found.by_feature["variance"]),
        covariance=design.rotation @ design.inverses @ design.rotation.T,
        classes=predictors.classes,
        usual=level_means(predictors.treatment, predictors.classes),
        typical=_typical_surroundings(problem.predictors.treatment[placed], weights[placed]),
    )
    settings = {"mode": mode, "n_archetypes": weights.shape[1], "positivity_filter": positivity_filter, "seed": seed}
    effects = Effects(
        table=table,
        by_type=by_type,
        cells=problem.cells,
        features=table.index.copy(),
        params=params | settings | {"learner": learner if learner is None else repr(learner)},
        huber=huber,
        archetypes=archetypes,
        _weights=weights,
        _positivity=positivity,
        _rows=rows,
        _cell_type=cohort.cell_type,
        _basis=basis,
        _coefficients=coefficients,
        _patterns=patterns,
        _scale=np.broadcast_to(outcome.scale, len(table)).astype(np.float64),
        _archetype_effects=archetype_effects,
        _gaps=found.gaps,
        _drivers=drivers,
        _labels=labels or {},
    )
    return effects, sums


def own_shares(problem: Problem, seed: int) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield blocks of features, with each cell's expected share of them that did not spill in from other types."""
    cohort = Cohort.of(problem, problem.usable_rows(), seed)
    cell_types = [CellType(cohort, rows) for rows in cohort.runs()]

    def shares(values: np.ndarray) -> np.ndarray:
        kept, senders = np.ones((len(problem.cells), values.shape[1]), np.float32), cohort.senders(values)
        for own in cell_types:
            _, spilled = own.residuals(values[own.rows], senders)
            if own.receiver and spilled and senders:
                kept[cohort.rows[own.rows]] = own.receiver.kept(spilled, senders)
        return kept

    with serial_blas():
        yield from map_blocks(shares, cohort.outcome, "spill-over") if cohort.spill_over else ()


def _joined(blocks: list[tuple[slice, Findings]]) -> Findings:
    """Join the findings of all blocks, with features numbered across them."""

    def stacked(tables: Sequence[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
        return {name: np.concatenate([table.pop(name) for table in tables], -1) for name in list(tables[0])}

    patterns = {}
    for key in sorted({key for _, block in blocks for key in block.patterns}):
        parts = [(columns.start, *block.patterns.pop(key)) for columns, block in blocks if key in block.patterns]
        patterns[key] = np.concatenate([start + own for start, own, _ in parts]), np.hstack([p[2] for p in parts])
    gaps = {columns.start + at: bits for columns, block in blocks for at, bits in block.gaps.items()}
    by_feature, by_type, by_pair = zip(*((b.by_feature, b.by_type, b.by_pair) for _, b in blocks), strict=True)
    return Findings(stacked(by_feature), stacked(by_type), stacked(by_pair), patterns, gaps)


def _patterns(analysis: BlockAnalysis, found: Findings) -> Patterns:
    parts, cohort = [], analysis.cohort
    for (code, at), (features, coefficients) in found.patterns.items():
        rows, (spacing, basis) = analysis.cell_types[code].rows, analysis.basis(code, at)
        parts.append(Pattern(int(rows.start), int(rows.stop), spacing, basis, features, coefficients))
    tested = slice(len(cohort.predictors))
    return Patterns(parts, cohort.geometry.position[tested], cohort.geometry.piece[tested], cohort.predictors.strata)


def _typical_surroundings(treatment: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.stack([treatment[own >= np.quantile(own, 1 - TYPICAL_SHARE)].mean(0) for own in weights.T])
