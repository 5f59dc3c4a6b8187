"""Add up the bundles' sums into the tables of the whole cohort, and choose the cells that the report draws."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import simvi_mo as smo
from simvi_mo._utils.archives import read_archive
from simvi_mo._utils.progress import logger
from simvi_mo.cli.cohort.bundles import Bundle
from simvi_mo.cli.cohort.plan import CohortPlan
from simvi_mo.cli.cohort.unfinished import Unfinished
from simvi_mo.cli.conditions import Conditions
from simvi_mo.cli.folder import MODEL
from simvi_mo.cli.results import Results, add_further_analyses, step
from simvi_mo.effects.calls import tabulate, with_labels
from simvi_mo.effects.sample_files import added_sample_effects
from simvi_mo.effects.schema import SUMS
from simvi_mo.effects.sums import EffectSums, add_up
from simvi_mo.report.analysis import Analysis, Overall
from simvi_mo.tl.comparison import comparison_table


@dataclass(frozen=True, eq=False)
class CohortEffects:
    """The tables of an `Effects`, for cells that no single one holds."""

    table: pd.DataFrame
    by_type: pd.DataFrame
    sums: EffectSums

    def drivers(self, features: Any) -> pd.DataFrame:
        names = self.sums.features
        return self.sums.drivers.table(names.get_indexer(features), names, np.ones(len(names)), self.sums.types, 0.95)


def cohort_results(
    args: Namespace, unfinished: Unfinished, plan: CohortPlan, bundles: Sequence[Bundle], conditions: Conditions | None
) -> Results:
    notes, folder = [unfinished.notes(bundle.step) or {} for bundle in bundles], unfinished.path
    sizes = [sum(plan.n_cells[at] for at in own) for own in plan.bundles]
    shown = max(range(len(bundles)), key=lambda at: (notes[at]["n_features"], sizes[at]))
    results = Results(_reloaded(folder, notes[shown]), args.samples.name)
    analysis = results.analysis
    results.moved = [folder / name for name in (MODEL, *(name for own in notes for name in own["results"]))]
    for bundle, own in zip(bundles, notes, strict=True):
        analysis.failures += [f"In {bundle}: {failure}" for failure in own["failures"]]
    add_further_analyses(results, args, conditions if len(bundles) == 1 else None, control=args.shuffled_control)
    # States are found on all cells at once, and then join the files that go by cell.
    results.with_cells = analysis.regulation is not None
    if len(bundles) == 1:
        return results

    logger.info("Adding up %s bundles", len(bundles))
    for name in dict.fromkeys(name for own in notes for name in own["outcomes"]):
        _add_outcome(
            results, name, [own["outcomes"][name] for own in notes if name in own["outcomes"]], folder, conditions
        )
    analysis.overall = Overall(sum(sizes), sum(own["n_sections"] for own in notes), plan.n_fitted, len(bundles))
    analysis.notes.append(
        f"The tests cover all {sum(sizes):,} cells. Maps, curves, niches and shares of cells show {bundles[shown]}."
    )
    rows = [
        (sample.name, plan.n_cells[at], bundle.number + 1)
        for bundle, own in zip(bundles, plan.bundles, strict=True)
        for sample, at in zip(bundle.samples, own, strict=True)
    ]
    results.tables["bundles.csv"] = pd.DataFrame(rows, columns=["sample", "n_cells", "bundle"])
    return results


def _reloaded(folder: Path, notes: dict[str, Any]) -> Analysis:
    data = smo.io.read(folder / next(name for name in notes["results"] if name.startswith("annotated")))
    effects = {name: smo.load_effects(folder / files["effects"]) for name, files in notes["outcomes"].items()}
    return Analysis(data, effects, {}, niche_key=notes["niche_key"], from_command=True)


def _add_outcome(
    results: Results, name: str, files: list[dict[str, str]], folder: Path, conditions: Conditions | None
) -> None:
    def read() -> Iterator[EffectSums]:
        return (SUMS.load(read_archive(folder / own["sums"], "checkpoint")) for own in files)

    sums, analysis = add_up(read), results.analysis
    table, by_type = tabulate(sums)
    table, huber = with_labels(table)
    analysis.totals[name] = CohortEffects(table, by_type, sums)
    if name in analysis.effects:
        analysis.effects = {
            **analysis.effects,
            name: replace(analysis.effects[name], table=table, by_type=by_type, huber=huber),
        }
    else:
        analysis.notes.append(f"The samples that are drawn here lack {name}, so it has tables but no figures.")
    if conditions and (paths := [folder / own["replicates"] for own in files if "replicates" in own]):
        with step(analysis, f"Comparing conditions on {name}"):
            blocks = added_sample_effects(paths, sums.features, len(conditions.replicates.is_group))
            analysis.comparisons[name] = comparison_table(blocks, conditions.replicates, table["call"])
