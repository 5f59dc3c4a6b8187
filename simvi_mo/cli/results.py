"""The analyses that follow a fit, and the files that hold them."""

from __future__ import annotations

import shutil
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from mudata import MuData

import simvi_mo as smo
from simvi_mo._utils.progress import logger
from simvi_mo.cli.conditions import Conditions
from simvi_mo.cli.folder import CELLS, MODEL, REPORT
from simvi_mo.cli.options import set_unit
from simvi_mo.data.access import Data, coordinates, obs_keys, pick_modality
from simvi_mo.data.ownership import is_free
from simvi_mo.data.slots import SPARE_KEY, slot_name
from simvi_mo.effects.sums import EffectSums
from simvi_mo.errors import InputError, not_found
from simvi_mo.report.analysis import Analysis, by_pvalue, ranked
from simvi_mo.report.findings import findings_of
from simvi_mo.report.page import write_analysis
from simvi_mo.report.verdict import judge
from simvi_mo.tl.clusters import states_settings
from simvi_mo.tl.effects import effect_covariates, effects_with_sums
from simvi_mo.tl.exposures import check_exposures
from simvi_mo.tl.inputs import peak_modality

_N_BY_GROUP, _N_PRINTED = 100, 3


@dataclass
class Results:
    analysis: Analysis
    title: str
    model: smo.Model | None = None
    with_data: bool = True
    #: Whether the files that go by cell are still to write.
    with_cells: bool = True
    copied: list[Path] = field(default_factory=list)
    #: Finished files, which join the results last, so that a failure before then leaves them where they are.
    moved: list[Path] = field(default_factory=list)
    #: Further tables, by file name.
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)

    def write(self, folder: Path) -> None:
        analysis = self.analysis
        if self.model is not None:
            self.model.save(folder / MODEL)
        for source in self.copied:
            shutil.copy(source, folder)
        if self.with_cells:
            write_cells(analysis, folder)
        if self.with_cells and self.with_data:
            write_annotated(analysis.data, folder)
        for name, table in self._tables():
            smo.io.write_table(table, folder / name, index=False)
        for name, svg in write_analysis(analysis, folder / REPORT, self.title).items():
            (folder / f"report_{name}.svg").write_text(svg, "utf-8", errors="replace")
        for file in (file for file in self.moved if not (folder / file.name).exists()):
            file.replace(folder / file.name)

    def _tables(self) -> Iterator[tuple[str, pd.DataFrame]]:
        for name, effects in self.analysis.tables.items():
            stem, calls = self.analysis.stems[name], ranked(effects.by_type).query("call != 'untested'")
            yield from {f"effects_{stem}.csv": ranked(effects.table), f"effects_{stem}.calls.csv": calls}.items()
            if len(rows := calls.loc[calls["call"] == "response", ["feature", "cell_type"]]):
                yield f"effects_{stem}.drivers.csv", rows.merge(effects.drivers(rows["feature"].unique()))
            if (table := self.analysis.comparisons.get(name)) is not None:
                yield f"effects_{stem}.compare.csv", by_pvalue(table)
        for name in ("peaks", "motifs", "genes", "links") if self.analysis.regulation is not None else ():
            if len(table := getattr(self.analysis.regulation, name)):
                yield f"{name}.csv", table
        yield from self.tables.items()

    def summary(self) -> list[str]:
        verdict = judge(self.analysis)
        lines = [f"{verdict.headline}:", *(f"  - {line}" for line in (*verdict.doubts, *verdict.notes))]
        for name, findings in findings_of(self.analysis).items():
            lines += [
                f"Main findings on {name}, in {self.analysis.unit(name)}:",
                *(f"  - {line}" for line in findings.lines[:_N_PRINTED]),
            ]
        return lines


def write_annotated(data: Data, folder: Path, suffix: str = "") -> Path:
    smo.io.write(data, path := folder / f"annotated{suffix}.{'h5mu' if isinstance(data, MuData) else 'h5ad'}")
    return path


def write_cells(analysis: Analysis, folder: Path, suffix: str = "") -> None:
    """Write the results that go by cell, or by these cells' own archetypes."""
    stems = analysis.stems
    smo.io.write_table(_cell_table(analysis, stems), folder / CELLS.replace(".", f"{suffix}."), index=True)
    for name, effects in analysis.effects.items():
        effects.save(folder / f"effects_{stems[name]}{suffix}.safetensors")
        if responses := list(ranked(effects.table).query("call == 'response'")["feature"][:_N_BY_GROUP]):
            by_type = effects.by_group(analysis.cell_types, responses)
            smo.io.write_table(by_type, folder / f"effects_{stems[name]}{suffix}.by_type.csv", index=False)


def check_options(data: Data, args: Namespace) -> None:
    """Find, before the fit, the mistakes that would only surface after it."""
    effect_covariates(data, args.covariates)
    if args.exposure:
        check_exposures(data, args.exposure)
    if args.niches and args.niches > data.n_obs:
        raise InputError(f"Cannot make {args.niches:,} niches of {data.n_obs:,} cells. Lower --niches.")
    if args.genome is None:
        if args.gtf or args.motifs:
            raise InputError("--gtf and --motifs need the genome's sequence. Give it with --genome.")
        return
    logger.info("Checking the peaks against %s", args.genome)
    if (peaks := peak_modality(data, None)) in getattr(args, "skip", []):
        raise InputError(f"--genome needs the peaks in {peaks!r}. Leave out either it or --skip {peaks}.")
    smo.tl.scan_motifs(data, args.genome, motifs=smo.tl.load_motifs(args.motifs, taxon=args.taxon)[:1])
    if args.gtf:
        smo.tl.peak_genes(data, args.gtf)


def of_modalities(data: Data, args: Namespace, *, control: bool) -> Results:
    """Find niches, the effects on each fitted modality, and whatever else the options ask for."""
    set_unit(data, args)
    logger.info("Finding niches")
    key = unused_key(data, "niche")
    smo.tl.niches(data, args.niches, scale=args.niche_scale, key_added=key, seed=args.seed)
    results = Results(Analysis(data, {}, niche_key=key, from_command=True), args.input.absolute().name)
    effects_of_modalities(results.analysis, args)
    add_further_analyses(results, args, Conditions.of(data, args), control=control)
    return results


def effects_of_modalities(analysis: Analysis, args: Namespace) -> dict[str, EffectSums]:
    """Give the analysis its effects, and return their sums."""
    found, options = {}, {"exposure": args.exposure, "covariates": args.covariates or None, "seed": args.seed}
    for name, key in _outcomes(analysis).items():
        with step(analysis, f"Estimating spatial effects on {name}"):
            found[name] = effects_with_sums(analysis.data, key, **options)
    analysis.effects = {name: effects for name, (effects, _) in found.items()}
    return {name: sums for name, (_, sums) in found.items()}


def add_further_analyses(results: Results, args: Namespace, conditions: Conditions | None, *, control: bool) -> None:
    """Compare the conditions, refit on shuffled positions and, with a genome, find states and their motifs."""
    analysis, data = results.analysis, results.analysis.data
    analysis.niche_scale = args.niche_scale or analysis.fit.record.niche_scale
    options: dict[str, Any] = {"covariates": args.covariates or None, "seed": args.seed}
    for name, effects in analysis.effects.items():
        if conditions:
            with step(analysis, f"Comparing conditions on {name}"):
                analysis.comparisons[name] = conditions.compare(data, effects)
    if control and analysis.effects:
        with step(analysis, "Refitting on shuffled positions"):
            first = next(iter(analysis.effects))
            outcome = _outcomes(analysis)[first]
            analysis.controls = {first: smo.tl.shuffled_control(data, outcome, exposure=args.exposure, **options)}
    if args.genome is not None:
        with step(analysis, "Finding states, their peaks and their motifs"):
            peaks = peak_modality(data, None)
            slots = [
                slot for slot in (slot_name("X_lsi", SPARE_KEY), "X_lsi") if slot in pick_modality(data, peaks).obsm
            ]
            outcome = f"{peaks}:{slots[0]}" if slots else peaks or None
            analysis.regulation = smo.tl.regulatory_workflow(
                data,
                smo.spatial_effects(data, outcome, **options),
                **{name: getattr(args, name) for name in ("genome", "gtf", "motifs", "taxon", "covariates", "seed")},
                key_added=unused_key(data, "state"),
            )


def _outcomes(analysis: Analysis) -> dict[str, str | None]:
    """Give the key of each fitted modality, by the name of its results."""
    return {key or str(plugin["name"]): key or None for key, plugin in analysis.fit.record.modalities.items()}


def of_table(data: Data, args: Namespace) -> Results:
    """Estimate the effects on the columns of the user's table."""
    table = smo.io.join_table(data, args.table, decimal=args.decimal)
    for name in set(args.features or ()) - set(table):
        raise not_found(name, f"the columns of {args.table}", table)
    table = table[list(dict.fromkeys(args.features or table))]
    for name, column in table.select_dtypes(exclude="number").items():
        example = column[pd.to_numeric(column.str.replace(",", "."), errors="coerce").isna()].dropna()[:1].tolist()
        raise InputError(
            f"The column {name!r} of {args.table} holds text, such as {example}. Leave unknown values empty, "
            "or name the numeric columns with --features."
        )
    logger.info("Estimating spatial effects on %s features", f"{table.shape[1]:,}")
    effects = smo.spatial_effects(
        data, table, exposure=args.exposure, covariates=args.covariates or None, seed=args.seed
    )
    return Results(
        Analysis(data, {args.table.stem: effects}, measured=table, from_command=True), args.table.name, with_data=False
    )


@contextmanager
def step(analysis: Analysis, doing: str) -> Iterator[None]:
    """Keep the fit if these data do not allow one analysis, and say so in the verdict."""
    logger.info(doing)
    try:
        yield
    except InputError as error:
        analysis.failures.append(f"{doing} was not possible. {error}")


def unused_key(data: Data, key: str) -> str:
    """Keep what the user's file has under this name."""
    column_free = is_free(data, "obs", key) if key in data.obs else key not in obs_keys(data)
    if column_free and (key not in data.uns or states_settings(data, key)):
        return key
    return unused_key(data, f"{SPARE_KEY}_{key}")


def _cell_table(analysis: Analysis, stems: dict[str, str]) -> pd.DataFrame:
    data, fit = analysis.data, analysis.fit
    columns = dict(zip("xyz", coordinates(data, fit.keys.spatial_key).T, strict=False))
    columns |= {"section": fit.library, "type": analysis.cell_types}
    if analysis.niche_key is not None:
        columns["niche"] = data.obs[analysis.niche_key]
    if analysis.regulation is not None:
        columns["state"] = analysis.regulation.states
    for name, effects in analysis.effects.items():
        columns |= {f"positivity_{stems[name]}": effects.positivity, f"confounded_{stems[name]}": effects.flagged}
    return pd.DataFrame(
        {name: pd.Series(values).array for name, values in columns.items()}, data.obs_names.rename("barcode")
    )
