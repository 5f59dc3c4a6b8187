"""One outcome's section: who responds to whom, the main responses, and all results."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pandas as pd

import simvi_mo.pl as pl
from simvi_mo.effects import Effects
from simvi_mo.effects.drivers import UNEXPLAINED
from simvi_mo.errors import InputError
from simvi_mo.pl.drivers import draw_curves
from simvi_mo.report.analysis import Analysis, ranked
from simvi_mo.report.blocks import Block, Picture, Table
from simvi_mo.report.findings import MainFindings

#: An outcome's findings that get a map and a curve as a figure. The search has the maps of the others.
_N_MAPS, _N_CURVES = 2, 4
_FEATURE_COLUMNS = [
    "feature", "call", "cell_type", "driver", "direction", "effect", "types_responding", "r2_spatial", "r2_intrinsic",
    "pval", "qval",
]  # fmt: skip
_TYPE_COLUMNS = [
    "feature", "cell_type", "n_cells", "call", "driver", "direction", "effect", "lower", "upper", "driver_range",
    "r2_spatial", "qval", "spill_share", "spill_source", "note",
]  # fmt: skip


def outcome_blocks(analysis: Analysis, name: str, findings: MainFindings | None) -> Iterator[Block]:
    if (effects := analysis.effects.get(name)) is not None:
        yield from _overviews(effects, analysis.stems[name])
        if findings:
            yield from _main_responses(analysis, name, findings.leads)
    if not (analysis.tables[name].table["call"] == "response").any():
        yield "No feature responds, so no effect is drawn."
    yield _by_feature(analysis, name)
    # Effects that release 0.1.0 saved have no rows by type.
    if len(analysis.by_type[name]):
        yield _by_type(analysis, name)


def features_by_interest(analysis: Analysis, name: str, findings: MainFindings | None) -> list[Any]:
    """Give the features that have effects: the findings', other calls by strength, and the rest by p-value."""
    table = ranked(analysis.tables[name].table)
    rest = table["call"].isin(["none", "untested"])
    order = pd.concat([*([findings.leads] if findings else []), table[~rest], table[rest].sort_values("pval")])
    return list(pd.Index(order["feature"]).intersection(analysis.effects[name].features, sort=False))


def _overviews(effects: Effects, stem: str) -> Iterator[Block]:
    calls = set(effects.by_type["call"])
    if "response" in calls:
        caption = (
            "Who responds to whom: the features that rise (↑) or fall (↓) with more of each driver. An unexplained "
            "response follows no one driver. The last table lists them by type and driver."
        )
        yield Picture.of(pl.types_by_drivers(effects), caption, f"types_by_drivers_{stem}")
    if "spill-over" in calls:
        caption = (
            "Features that vary in a type only as much as its neighbours' signal explains. They are not responses."
        )
        yield Picture.of(pl.spill_over(effects), caption, f"spill_over_{stem}")


def _main_responses(analysis: Analysis, name: str, leads: pd.DataFrame) -> Iterator[Block]:
    effects, stem = analysis.effects[name], analysis.stems[name]
    # A cohort's table can have features and types that the samples which are drawn lack.
    leads = leads[leads["feature"].isin(effects.features)]
    n_maps = _N_MAPS if len(analysis.effects) == 1 else 1
    for number, feature in enumerate(leads["feature"].unique()[:n_maps], 1):
        measured = None if analysis.measured is None else analysis.measured.get(feature)
        caption = f"{feature}: its effect is the change from the same type in its average surroundings."
        plot = pl.effect(analysis.data, effects, feature, measured=measured)
        yield Picture.of(plot, caption, f"response_{stem}_{number}")
    named = leads.loc[leads["driver"] != UNEXPLAINED, ["feature", "cell_type", "driver"]]
    rows = named.merge(effects.drivers(named["feature"].unique()))[:_N_CURVES] if len(named) else named
    # Like the measured maps, the curves are left out if the outcome is no longer at hand.
    with suppress(InputError):
        if len(rows):
            figure = draw_curves(analysis.data, effects, rows, analysis.outcome(name))[0]
            caption = (
                "The main responses at each level of the exposure to their driver, with 95% intervals. Unlike the "
                "effects in the tables, the curves do not hold other drivers fixed."
            )
            yield Picture.of(figure, caption, f"dose_response_{stem}")


def _by_feature(analysis: Analysis, name: str) -> Table:
    called = analysis.by_type[name].query("call not in ['none', 'untested']")
    clearest = called.sort_values("pval", kind="stable").drop_duplicates(["feature", "call"])
    table = ranked(analysis.tables[name].table).merge(
        clearest[["feature", "call", "cell_type", "driver", "direction", "effect"]], "left"
    )
    counts = called.query("call == 'response'")["feature"].value_counts()
    table["types_responding"] = table["feature"].map(counts).astype("Int64")
    caption = (
        "Every feature, responses first, each with the type where it is clearest. Spatial R² is the share of variance "
        "within types that surroundings explain, and identity R² the share of all variance that types and covariates "
        "explain. Shaded rows vary in space, but are not responses. Click a name for its maps, or a header to sort."
    )
    whole = analysis.say("All columns are in effects.table.", f"All columns are in effects_{analysis.stems[name]}.csv.")
    frame = _tidied(table[_FEATURE_COLUMNS + ["note"] * (not _is_blank(table["note"]))])
    return Table(frame, caption, whole, ["feature"], name, filters=["call"], lists_features=True)


def _by_type(analysis: Analysis, name: str) -> Table:
    stem, rows = analysis.stems[name], _tidied(analysis.by_type[name][_TYPE_COLUMNS])
    rows = rows.drop(columns=[column for column in _TYPE_COLUMNS[6:] if _is_blank(rows[column])])
    meaning = (
        f"The effect is the change, in {analysis.unit(name)}, over the driver's range: as a rule its 5th to 95th "
        f"percentile among the type's {analysis.noun}."
    )
    if "driver_range" in rows and not analysis.params(name).get("exposure"):
        meaning += " A neighbour type's range is its share of that many neighbours."
    if "spill_share" in rows:
        meaning += " The share spilled in is that of the signal which came from other types."
    whole = analysis.say(
        "All columns are in effects.by_type, and all drivers in effects.drivers().",
        f"All columns are in effects_{stem}.calls.csv, and all drivers in effects_{stem}.drivers.csv.",
    )
    filters = ["cell_type", "call", "driver", "direction"]
    return Table(
        rows, f"Every feature in every type. {meaning}", whole, ["feature"], name, meaning, filters, lists_types=True
    )


def _is_blank(column: pd.Series) -> bool:
    return not any(column.dropna().unique())


def _tidied(rows: pd.DataFrame) -> pd.DataFrame:
    """Name drivers only for responses, and drop digits that say nothing but would fill the file."""
    rows = rows.round({"r2_spatial": 3, "r2_intrinsic": 2, "spill_share": 2})
    qval = rows["qval"].where(rows["call"] != "none", rows["qval"].round(2))
    return rows.assign(driver=rows["driver"].where(rows["call"] == "response"), qval=qval)
