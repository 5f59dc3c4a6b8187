"""The results, section by section."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from simvi_mo import pl
from simvi_mo.pl.colouring import cell_values
from simvi_mo.report.blocks import Block, Heading, Picture, Table
from simvi_mo.report.study import Study, ranked

if TYPE_CHECKING:
    from simvi_mo.effects import Effects
    from simvi_mo.tl import Regulation

_N_MAPS, _N_INTERVALS, _N_GROUPS = 3, 4, 4


def niches(study: Study) -> Iterator[Block]:
    data, types, key = study.data, study.cell_types, study.fit_key
    yield Picture.of(pl.tissue(data, types, fit_key=key), "What the cells are.")
    if study.niche_key is not None:
        yield Picture.of(
            pl.niches(data, study.niche_key, fit_key=key), "Niches: regions whose cells have like surroundings."
        )
        yield Table.of(_composition(cell_values(data, study.niche_key), types), "What each niche is made of.")
    for name, effects in list(study.effects.items())[:1]:
        if effects.archetype_weights.shape[1]:
            caption = f"Archetypes for {name}: the extreme kinds of surroundings, of which each cell's are a mixture."
            yield Picture.of(pl.archetypes(data, effects), caption)
        if effects.positivity.max() > 0:
            caption = (
                "Near 1, such cells occur in one kind of surroundings only, so identity and effect are confounded."
            )
            yield Picture.of(pl.positivity(data, effects), caption)


def features(study: Study, name: str) -> Iterator[Block]:
    effects, control = study.effects[name], study.controls.get(name)
    table = ranked(effects)
    yield Picture.of(
        pl.r2(effects),
        "The share of each feature's variance that identity explains, and of the rest that surroundings explain.",
    )
    reading = (
        "The control should keep to the diagonal." if control else "Features without an effect follow the diagonal."
    )
    yield Picture.of(pl.calibration(effects, control), f"P-values against those expected by chance. {reading}")
    responses = list(table.loc[table["call"] == "response", "feature"])
    if responses:
        yield from _strongest_responses(study, effects, responses)
    else:
        yield "No feature responds to its surroundings, so no effect is drawn."
    columns = ["feature", "call", "r2_spatial", "r2_intrinsic", "pval", "qval"]
    columns += ["note"] if table["note"].astype(object).fillna("").any() else []
    yield Table.of(table[columns], "Responses first. Shaded rows are not responses. Click a header to sort.")


def regulation(study: Study, found: Regulation) -> Iterator[Block]:
    yield (
        "States group cells on which their surroundings have like effects. Noise gives states too: they mean something "
        "only where their peaks differ. Each state is compared with all other cells."
    )
    yield Picture.of(pl.tissue(study.data, found.states, fit_key=study.fit_key), "The states.")
    yield from found.notes
    significant = found.peaks[found.peaks["qval"] < 0.05]
    for group in significant["group"].value_counts().index[:_N_GROUPS]:
        yield Heading(f"State {group}")
        yield Picture.of(pl.volcano(found.peaks, group=group, n_labels=0), "Peaks, against the other states.")
        if group in set(found.motifs["group"]):
            plot = pl.motif_volcano(found.motifs, found.matches, group=group)
            yield Picture.of(plot, "Motifs in the more open peaks, against peaks of like GC content and accessibility.")
    motifs = found.motifs[found.motifs["qval"] < 0.05].sort_values("pval")
    links = found.links[
        ["group", "peak", "motif", "factor", "factor_log2fc", "target", "tss_distance", "target_log2fc"]
    ]
    tables = {
        "Differential peaks at q < 0.05.": significant.sort_values("pval")[["group", "peak", "log2fc", "pval", "qval"]],
        "Enriched motifs at q < 0.05. Those of one family are near-identical.": motifs.filter(
            ["group", "motif", "name", "family", "n_peaks", "log2_enrichment", "pval", "qval"]
        ),
        "Links from each enriched motif to its peaks and their nearest genes.": links.dropna(axis=1, how="all"),
    }
    if significant.empty:
        yield "No peak differs between the states at q < 0.05."
    for caption, table in tables.items():
        if len(table):
            yield Table.of(table.rename(columns={"group": "state"}), caption)


def fit(study: Study) -> Iterator[Block]:
    data, key, batch = study.data, study.fit_key, study.fit.cells["batch"]
    yield Picture.of(
        pl.training(data, fit_key=key),
        "The held-out loss should level off. The two curves are of different cells, so their heights may differ.",
    )
    several = batch.nunique() > 1
    plot = pl.embedding(data, "intrinsic", [study.cell_types, batch][: 1 + several], max_cells=2000, fit_key=key)
    yield Picture.of(plot, f"What the cells are: types should separate{', and batches mix' if several else ''}.")
    plot = pl.embedding(data, "spatial", study.cell_types, method="pca", fit_key=key)
    yield Picture.of(plot, "What their surroundings do to them: types need not separate.")
    yield Picture.of(pl.graph(data, fit_key=key), "Edges should not cross gaps in the tissue.")
    yield Table.of(
        pd.DataFrame(study.diagnostics.numbers().items(), columns=["check", "value"]), "The checks of the fit."
    )
    set_aside = dict(data.uns.get("simvi_mo_input", {}).get("set_aside", {})) | study.fit.record["set_aside"]
    if counts := {reason.replace("_", " "): count for reason, count in set_aside.items()}:
        yield Table.of(pd.DataFrame(counts.items(), columns=["what", "count"]), "Left out, or treated specially.")


def _strongest_responses(study: Study, effects: Effects, responses: list[str]) -> Iterator[Block]:
    for feature in responses[:_N_MAPS]:
        measured = None if study.measured is None else study.measured.get(feature)
        plot = pl.effect(study.data, effects, feature, measured=measured)
        yield Picture.of(plot, f"{feature}: its effect is the change from a like cell in its average surroundings.")
    plot = pl.effect_by_group(study.data, effects, responses[:_N_INTERVALS], groupby=study.cell_types)
    yield Picture.of(plot, "The strongest responses in each type of cell, with 95% intervals.")


def _composition(niche: pd.Series, types: pd.Series) -> pd.DataFrame:
    sizes, counts = niche.value_counts(sort=False), pd.crosstab(np.asarray(niche), np.asarray(types))
    commonest = {
        name: ", ".join(f"{kind} {count / sizes[name]:.0%}" for kind, count in row[row > 0].nlargest(4).items())
        for name, row in counts.iterrows()
    }
    return pd.DataFrame(
        {"niche": sizes.index, "cells": sizes.to_numpy(), "commonest types": sizes.index.map(commonest)}
    )
