"""The results, section by section."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

import pandas as pd

import simvi_mo.pl as pl
from simvi_mo.data.access import INPUT_RECORD
from simvi_mo.errors import InputError
from simvi_mo.report.analysis import Analysis, ranked
from simvi_mo.report.blocks import Block, Heading, Picture, Table
from simvi_mo.tl.clusters import states_settings
from simvi_mo.tl.description import Description

if TYPE_CHECKING:
    from simvi_mo.effects import Effects
    from simvi_mo.tl import Regulation

_N_MAPS, _N_INTERVALS, _N_GROUPS = 3, 4, 4
_PEAK_COLUMNS = ["group", "peak", "log2fc", "effect", "pval", "qval"]
_MOTIF_COLUMNS = ["group", "motif", "name", "family", "n_peaks", "log2_enrichment", "pval", "qval"]
_LINK_COLUMNS = [
    "group", "peak", "peak_log2fc", "peak_effect", "motif", "factor", "factor_log2fc", "factor_effect", "target",
    "tss_distance",
]  # fmt: skip


def niches(analysis: Analysis) -> Iterator[Block]:
    data, types, key = analysis.data, analysis.cell_types, analysis.fit_key
    source = "your labels" if analysis.fit.keys.labels_key else "the groups of like cells that the fit found"
    yield Picture.of(pl.tissue(data, types, fit_key=key), f"What the cells are, by {source}.")
    if analysis.niche_key is not None:
        yield Picture.of(
            pl.niches(data, analysis.niche_key, fit_key=key), "Niches: regions whose cells have like surroundings."
        )
        yield _places(analysis, analysis.niche_key, "niche", "What each niche is made of.")
    for name, effects in list(analysis.effects.items())[:1]:
        if effects.archetype_weights.shape[1]:
            caption = f"Archetypes ({name}) are extreme kinds of surroundings. Each cell's own are a mixture of them."
            yield Picture.of(pl.archetypes(data, effects), caption)
            yield _places(
                analysis, effects, "archetype", "What surrounds the cells with most weight on each archetype."
            )
        if effects.flagged.any():
            caption = (
                "Near 1, such cells occur in one kind of surroundings only, so identity and effect are confounded."
            )
            yield Picture.of(pl.positivity(data, effects), caption)


def features(analysis: Analysis, name: str) -> Iterator[Block]:
    effects, control = analysis.effects[name], analysis.controls.get(name)
    table = ranked(effects)
    yield Picture.of(
        pl.r2(effects),
        "The share of each feature's variance that identity explains, and of the rest that surroundings explain.",
    )
    reading = (
        "The control should keep on or below the diagonal."
        if control
        else "Features without an effect follow the diagonal."
    )
    yield Picture.of(pl.calibration(effects, control), f"P-values against those expected by chance. {reading}")
    responses = list(table.loc[table["call"] == "response", "feature"])
    # A cohort's table can have features that the samples which are drawn lack.
    if drawn := [feature for feature in responses if feature in effects.features]:
        yield from _strongest_responses(analysis, effects, drawn)
    elif not responses:
        yield "No feature responds to its surroundings, so no effect is drawn."
    columns = ["feature", "call", "r2_spatial", "r2_intrinsic", "pval", "qval"]
    columns += ["note"] if table["note"].astype(object).fillna("").any() else []
    yield Table.of(
        table[columns], "Responses first. Shaded rows vary in space, but are not responses. Click a header to sort."
    )
    if len(by_type := ranked(effects, by_type=True).query("call not in ['none', 'untested']")):
        columns = [
            "feature",
            "cell_type",
            "call",
            "driver",
            "direction",
            "r2_spatial",
            "qval",
            "spill_share",
            "spill_source",
            "identity_share",
        ]
        caption = "The same by cell type, with what each response follows and the shares of spill-over and of identity."
        yield Table.of(by_type[columns], caption)


def peaks_and_motifs(analysis: Analysis, found: Regulation) -> Iterator[Block]:
    kind = str(found.states.name)
    yield f"Each value of '{kind}' is compared with all the other cells."
    if states_settings(analysis.data, kind) is not None:
        yield "States group cells with like spatial effects. Noise gives states too: they matter only if peaks differ."
    yield Picture.of(pl.tissue(analysis.data, found.states, fit_key=analysis.fit_key), "The cells that are compared.")
    yield from found.notes
    peaks, motifs = (table[table["qval"] < 0.05].sort_values("pval") for table in (found.peaks, found.motifs))
    if peaks.empty:
        yield "No peak differs at q < 0.05."
    for group in pd.concat([motifs["group"], peaks["group"]]).unique()[:_N_GROUPS]:
        yield Heading(f"{kind} {group}")
        yield Picture.of(pl.volcano(found.peaks, group=group, n_labels=0), "Peaks, against the other cells.")
        if group in set(found.motifs["group"]):
            plot = pl.motif_volcano(found.motifs, found.matches, group=group)
            yield Picture.of(plot, "Motifs in the more open peaks, against peaks of like GC content and accessibility.")
    tables = {
        "The more open peaks, at q < 0.05.": peaks[peaks.get("effect", peaks.get("log2fc")) > 0].filter(_PEAK_COLUMNS),
        "Enriched motifs, at q < 0.05. Those of one family are near-identical.": motifs.filter(_MOTIF_COLUMNS),
        "Each enriched motif's peaks and, given a GTF file, their nearest genes.": found.links.filter(_LINK_COLUMNS),
    }
    for caption, table in tables.items():
        if len(table):
            yield Table.of(table.dropna(axis=1, how="all"), caption)


def fit(analysis: Analysis) -> Iterator[Block]:
    data, key, batch = analysis.data, analysis.fit_key, analysis.batches
    yield Picture.of(
        pl.training(data, fit_key=key),
        "The held-out loss should level off. The two curves are of different cells, so their heights may differ.",
    )
    several = batch.nunique() > 1
    plot = pl.embedding(data, "intrinsic", [analysis.cell_types, batch][: 1 + several], max_cells=2000, fit_key=key)
    yield Picture.of(plot, f"What the cells are: types should separate{', and batches mix' if several else ''}.")
    plot = pl.embedding(data, "spatial", analysis.cell_types, method="pca", fit_key=key)
    yield Picture.of(plot, "What their surroundings do to them: types need not separate.")
    yield Picture.of(pl.graph(data, fit_key=key), "Edges should not cross gaps in the tissue.")
    yield Table.of(
        pd.DataFrame(analysis.diagnostics.numbers().items(), columns=["check", "value"]), "The checks of the fit."
    )
    set_aside = dict(data.uns.get(INPUT_RECORD, {}).get("set_aside", {})) | analysis.fit.record.set_aside
    if counts := {reason.replace("_", " "): count for reason, count in set_aside.items()}:
        yield Table.of(pd.DataFrame(counts.items(), columns=["what", "count"]), "Left out, or treated specially.")


def _places(analysis: Analysis, places: str | Effects, kind: str, caption: str) -> Table:
    table = Description(analysis.data, places, analysis.fit_key, needs_markers=False).table()
    for column in ("cell_types", "markers"):
        table[column] = [", ".join(map(str, names)) for names in table[column]]
    headers = {"n_cells": "cells", "cell_types": "enriched types", "composition": "commonest types"}
    return Table.of(table.rename(columns=headers).rename_axis(kind).reset_index(), caption)


def _strongest_responses(analysis: Analysis, effects: Effects, responses: list[str]) -> Iterator[Block]:
    for feature in responses[:_N_MAPS]:
        measured = None if analysis.measured is None else analysis.measured.get(feature)
        plot = pl.effect(analysis.data, effects, feature, measured=measured)
        yield Picture.of(plot, f"{feature}: its effect is the change from a like cell in its average surroundings.")
    if effects.params.get("exposure"):
        # Like the measured maps, these are left out if the outcome is no longer at hand.
        with suppress(InputError):
            outcome = None if effects.params["outcome"] else analysis.measured
            for feature in responses[:_N_MAPS]:
                curve = pl.dose_response(analysis.data, effects, feature, outcome=outcome)
                yield Picture.of(curve, f"{feature} at each level of the exposure, in the type where it is clearest.")
        return
    plot = pl.effect_by_group(analysis.data, effects, responses[:_N_INTERVALS], groupby=analysis.cell_types)
    caution = "The table by cell type says in which types each is a response."
    yield Picture.of(plot, f"The strongest responses in each type of cell, with 95% intervals. {caution}")
