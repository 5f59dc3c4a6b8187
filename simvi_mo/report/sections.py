"""The sections that are not of one outcome: conditions, the tissue, regulation and the checks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pandas as pd

import simvi_mo.pl as pl
from simvi_mo.data.access import INPUT_RECORD
from simvi_mo.diagnostics import checks_of
from simvi_mo.effects.calls import Q_THRESHOLD
from simvi_mo.pl.features import condition_names
from simvi_mo.pl.space import draw_niches
from simvi_mo.report.analysis import Analysis, by_pvalue
from simvi_mo.report.blocks import Block, Heading, Picture, Table
from simvi_mo.tl.clusters import states_settings
from simvi_mo.tl.description import Description

if TYPE_CHECKING:
    from simvi_mo.tl import Regulation

_N_GROUPS = 4
#: Enough to show whether types separate. The time of t-SNE grows faster than this number.
_EMBEDDED_CELLS = 1000
_PEAK_COLUMNS = ["group", "peak", "log2fc", "effect", "pval", "qval"]
_MOTIF_COLUMNS = ["group", "motif", "name", "family", "n_peaks", "log2_enrichment", "pval", "qval"]
_LINK_COLUMNS = [
    "group", "peak", "peak_log2fc", "peak_effect", "motif", "factor", "factor_log2fc", "factor_effect", "target",
    "tss_distance",
]  # fmt: skip


def conditions(analysis: Analysis) -> Iterator[Block]:
    for name, table in analysis.comparisons.items():
        (reference, group), stem = condition_names(table), analysis.stems[name]
        caption = f"{name}: each feature's effect, as a mean over patients, where the conditions differ most clearly."
        yield Picture.of(pl.comparison(table), caption, f"conditions_{stem}")
        headers = {"effect_reference": f"effect in {reference}", "effect_group": f"effect in {group}"}
        rows = by_pvalue(table)[["feature", "cell_type", "driver", *headers, "pval", "qval"]].rename(columns=headers)
        meaning = f"{group} against {reference}, with patients as replicates. Effects are in {analysis.unit(name)}."
        whole = analysis.say("", f"All columns are in effects_{stem}.compare.csv.")
        yield Table(rows, f"{name}: {meaning}", whole, ["feature"], name, meaning, ["cell_type", "driver"])


def tissue(analysis: Analysis) -> Iterator[Block]:
    data, noun = analysis.data, analysis.noun
    source = "your labels" if analysis.labels_key else f"the groups of like {noun} that the fit found"
    plot = pl.tissue(data, analysis.cell_types, fit_key=analysis.fit_key)
    yield Picture.of(plot, f"What the {noun} are, by {source}.", "cell_types")
    if analysis.niche_key is not None and analysis.niches is not None:
        plot = draw_niches(data, analysis.niche_key, analysis.niches["name"].to_dict(), None, analysis.fit_key, None)
        yield Picture.of(plot, f"Niches: regions whose {noun} have like surroundings.", "niches")
        whole = analysis.say("", f"The niche of each is in cells{analysis.bundle_suffix}.csv.")
        yield _places(analysis.niches, "niche", "What each niche is made of.", whole)
    if analysis.markers:
        yield Table(pd.DataFrame(analysis.markers.items(), columns=["group", "markers"]), "What marks each group.")
    for name, effects in list(analysis.effects.items())[:1]:
        if effects.archetype_weights.shape[1]:
            caption = f"Archetypes ({name}) are extreme kinds of surroundings. All others are mixtures of them."
            yield Picture.of(pl.archetypes(data, effects), caption)
            table = Description(data, effects, analysis.fit_key, needs_markers=False).table()
            yield _places(table, "archetype", f"What surrounds the {noun} with most weight on each archetype.")


def peaks_and_motifs(analysis: Analysis, found: Regulation) -> Iterator[Block]:
    kind = str(found.states.name)
    yield f"Each value of '{kind}' is compared with all the other {analysis.noun}."
    if states_settings(analysis.data, kind) is not None:
        yield "States are clusters of spatial effects. Noise gives states too: they matter only if peaks differ."
    plot = pl.tissue(analysis.data, found.states, fit_key=analysis.fit_key)
    yield Picture.of(plot, f"The {analysis.noun} that are compared.", "states")
    yield from found.notes
    peaks, motifs = (table[table["qval"] < Q_THRESHOLD].sort_values("pval") for table in (found.peaks, found.motifs))
    if peaks.empty:
        yield "No peak differs at q < 0.05."
    for number, group in enumerate(pd.concat([motifs["group"], peaks["group"]]).unique()[:_N_GROUPS], 1):
        yield Heading(f"{kind} {group}")
        yield Picture.of(pl.volcano(found.peaks, group=group, n_labels=0), f"Peaks, against the other {analysis.noun}.")
        if group in set(motifs["group"]):
            caption = "Motifs in the more open peaks, against peaks of like GC content and accessibility."
            yield Picture.of(pl.motif_volcano(found.motifs, found.matches, group=group), caption, f"motifs_{number}")
    opened = peaks[peaks.get("effect", peaks.get("log2fc")) > 0]
    tables = {
        "peaks": (opened.filter(_PEAK_COLUMNS), "Peaks that are more open in a group, at q < 0.05."),
        "motifs": (
            motifs.filter(_MOTIF_COLUMNS),
            "Enriched motifs, at q < 0.05. Those of one family are near-identical.",
        ),
        "links": (
            found.links.filter(_LINK_COLUMNS),
            "Each enriched motif's peaks and, given a GTF file, their nearest genes.",
        ),
    }
    for name, (table, caption) in tables.items():
        if len(table):
            whole = "All rows and columns are in " + analysis.say(f"regulation.{name}.", f"{name}.csv.")
            keys = ["peak", "motif", "name", "factor", "target"]
            yield Table(table.dropna(axis=1, how="all"), caption, whole, keys, None, caption, ["group"])


def checks(analysis: Analysis) -> Iterator[Block]:
    data, key, batch, noun = analysis.data, analysis.fit_key, analysis.batches, analysis.noun
    yield Table(
        pd.DataFrame(checks_of(analysis.diagnostics), columns=["check", "value", "passes if"]), "The checks of the fit."
    )
    set_aside = dict(data.uns.get(INPUT_RECORD, {}).get("set_aside", {})) | analysis.fit.record.set_aside
    if counts := {reason.replace("_", " "): count for reason, count in set_aside.items() if count}:
        yield Table(pd.DataFrame(counts.items(), columns=["what", "count"]), "Left out, or treated specially.")
    for name, effects in analysis.effects.items():
        control = analysis.controls.get(name)
        reading = (
            "The control should keep on or below the diagonal."
            if control
            else "Features without an effect follow the diagonal."
        )
        yield Picture.of(pl.calibration(effects, control), f"{name}: p-values against those of chance. {reading}")
        caption = f"{name}: how far identity and surroundings explain each feature. Calls rest on tests, not the lines."
        yield Picture.of(pl.r2(effects), caption)
    for effects in [each for each in analysis.effects.values() if each.flagged.any()][:1]:
        caption = f"Above 0.7, {noun} of this kind occur in one kind of surroundings only, so they have no comparison."
        yield Picture.of(pl.positivity(data, effects), caption)
    yield Picture.of(pl.graph(data, fit_key=key), "Edges should not cross gaps in the tissue.")
    caption = (
        f"The held-out loss should level off. The two curves are of different {noun}, so their heights may differ."
    )
    yield Picture.of(pl.training(data, fit_key=key), caption)
    several = batch.nunique() > 1
    colours = [analysis.cell_types, batch][: 1 + several]
    plot = pl.embedding(data, "intrinsic", colours, max_cells=_EMBEDDED_CELLS, fit_key=key)
    yield Picture.of(plot, f"What the {noun} are: types should separate{', and batches mix' if several else ''}.")
    plot = pl.embedding(data, "spatial", analysis.cell_types, method="pca", fit_key=key)
    yield Picture.of(plot, "What their surroundings do to them: types need not separate.")


def _places(table: pd.DataFrame, kind: str, caption: str, whole: str = "") -> Table:
    lists = {column: [", ".join(map(str, names)) for names in table[column]] for column in ("cell_types", "markers")}
    headers = {"cell_types": "enriched types", "composition": "commonest types"}
    return Table(table.assign(**lists).rename(columns=headers).rename_axis(kind).reset_index(), caption, whole)
