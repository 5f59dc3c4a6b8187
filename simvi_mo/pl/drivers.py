"""How a feature changes with a driver."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from simvi_mo.data.access import Data
from simvi_mo.data.spatialdata import takes_spatialdata
from simvi_mo.effects.cohort import Cohort
from simvi_mo.effects.dose_response import binned_response
from simvi_mo.errors import InputError, not_found, require_effects
from simvi_mo.pl.style import BLUE, CALLS, ORANGE, Look, Panels, legend, literal, panels
from simvi_mo.pl.units import outcome_unit
from simvi_mo.tl.earlier import driver_exposure, repeated_problem

if TYPE_CHECKING:
    from simvi_mo.data.modalities import ModalityChoice
    from simvi_mo.effects import Effects


@takes_spatialdata
def dose_response(
    data: Data,
    effects: Effects,
    feature: str,
    *,
    cell_type: str | None = None,
    driver: str | None = None,
    n_bins: int = 10,
    outcome: Any = None,
    modalities: ModalityChoice = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a feature's mean in one cell type at each level of a driver, with 95% intervals.

    The means are adjusted as in `spatial_effects`, and no shape is assumed. Unlike the q-value in the title, they do
    not allow for other drivers or for a smooth pattern that overlaps this one.

    Parameters
    ----------
    data, effects, feature
        As in `effect`.
    cell_type, driver
        As in ``effects.drivers()``. By default, those with the smallest p-value.
    n_bins
        The cells are cut into up to this many equal parts by their exposure.
    outcome, modalities
        Needed again if they were passed to `spatial_effects` as objects.
    ax
        Where to draw. By default, in a new figure.

    Examples
    --------
    >>> ax = smo.pl.dose_response(mdata, fx, fx.table["r2_spatial"].idxmax())
    """
    require_effects(effects)
    if n_bins < 2:
        raise InputError(f"n_bins is {n_bins}, but a curve needs two or more. Try 10.")
    rows = effects.drivers([feature])
    for column, wanted in {"cell_type": cell_type, "driver": driver}.items():
        if wanted is not None and str(wanted) not in set(rows[column]):
            raise not_found(wanted, f"the {column} values with which {feature!r} was tested", rows[column].unique())
        rows = rows if wanted is None else rows[rows[column] == str(wanted)]
    if rows.empty:
        raise InputError(f"No driver of {feature!r} could be tested. See the column note of effects.by_type.")
    return draw_curves(data, effects, rows.nsmallest(1, "pval"), outcome, modalities, n_bins, ax)[1][0]


def draw_curves(
    data: Data,
    effects: Effects,
    rows: pd.DataFrame,
    outcome: Any,
    modalities: ModalityChoice = None,
    n_bins: int = 10,
    ax: Panels = None,
) -> tuple[Figure, list[Axes]]:
    """Draw a panel for each of some `rows` of `Effects.drivers`. They share one model of spill-over, which is slow."""
    features, rows = pd.Index(rows["feature"].unique()), rows.assign(reach=rows.get("n_neighbours", 0))
    problem = repeated_problem(data, effects, outcome, modalities, list(features))
    cohort = Cohort.of(problem, problem.tested_rows(), effects.params["seed"])
    values = cohort.outcome.load()
    figure, axes = panels(ax, len(rows), 4, (4.8, 3.8) if len(rows) == 1 else (3.5, 3.5))
    for each, row in zip(axes, rows.itertuples(), strict=True):
        exposure, column = (
            driver_exposure(data, effects, row.driver, row.reach, problem.geometry),
            features.get_loc(row.feature),
        )
        _draw_curve(
            each, effects, row, binned_response(cohort, values, column, row.cell_type, row.driver, exposure, n_bins)
        )
    return figure, axes


def _draw_curve(ax: Axes, effects: Effects, row: Any, curve: pd.DataFrame) -> None:
    ax.axhline(0, color="#cccccc", linewidth=0.8)
    ax.errorbar(curve["exposure"], curve["effect"], curve["margin"], fmt="o-", color=BLUE, markersize=4, linewidth=1.2)
    if not curve["with_spill_over"].equals(curve["effect"]):
        ax.plot(curve["exposure"], curve["with_spill_over"], "^:", color=ORANGE, markersize=4, zorder=1)
        entries = [Look("without spill-over", BLUE, "o"), Look("as measured", ORANGE, "^")]
        legend(ax, entries, loc="upper center", bbox_to_anchor=(0.5, -0.3), ncols=2, columnspacing=0.5)
    calls = effects.by_type.query("feature == @row.feature and cell_type == @row.cell_type")["call"]
    doubt = "".join(f", {CALLS[call].words}" for call in calls if call != "response")
    ax.set_title(f"{literal(row.feature)} in {literal(row.cell_type)}\n(q = {row.qval:.2g}{doubt})", fontsize=10)
    dose = f"share of {literal(row.driver)}\namong {row.reach} neighbours" if row.reach else literal(row.driver, 60)
    ax.set(xlabel=dose, ylabel=f"change from the type's mean\n({literal(outcome_unit(effects.params))})")
