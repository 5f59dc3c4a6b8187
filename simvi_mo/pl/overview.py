"""Counts of calls by pairs of cell types: who responds to whom, and whose signal spills into whom."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, PowerNorm
from matplotlib.ticker import MaxNLocator

from simvi_mo.effects.drivers import UNEXPLAINED
from simvi_mo.pl.style import literal, one_panel

if TYPE_CHECKING:
    from simvi_mo.effects import Effects

#: Rows or columns, beyond which a page has no room for their names.
_MAX_NAMES = 24
_ARROWS = {"up": "↑", "down": "↓", "peak": "∩", "dip": "∪"}


def types_by_drivers(effects: Effects, *, ax: Axes | None = None) -> Axes:
    """Draw how many features of each cell type respond to each driver, and in which direction.

    The 24 types and drivers with most responses are drawn. ``↑`` counts the features that rise with the driver and
    ``↓`` those that fall; ``∩`` and ``∪`` count peaks and dips at an exposure's middle values.

    Parameters
    ----------
    effects
        A result of `spatial_effects`.
    ax
        Where to draw. By default, in a new figure.

    Examples
    --------
    >>> ax = smo.pl.types_by_drivers(fx)
    """
    rows = effects.by_type.query("call == 'response'")
    ax = _count_pairs(
        rows, "driver", rows["direction"].map(lambda word: _ARROWS.get(word, "")), "#3f8dc0", "responses", ax
    )
    driver = "exposure" if effects.params.get("exposure") else "driver: the neighbours' type"
    ax.set(xlabel=driver, ylabel="responding cell type")
    return ax


def spill_over(effects: Effects, *, ax: Axes | None = None) -> Axes:
    """Draw how many features of each cell type are called spill-over, by the type that sent most of each.

    A test without a model of spill-over would take these for responses. The 24 types and sources with most are drawn.

    Parameters
    ----------
    effects
        A result of `spatial_effects`.
    ax
        Where to draw. By default, in a new figure.

    Examples
    --------
    >>> ax = smo.pl.spill_over(fx)
    """
    rows = effects.by_type.query("call == 'spill-over'").replace({"spill_source": {"": UNEXPLAINED}})
    ax = _count_pairs(rows, "spill_source", pd.Series("", rows.index), "#e69f00", "features called spill-over", ax)
    ax.set(xlabel="source of the spill-over", ylabel="receiving cell type")
    return ax


def _count_pairs(rows: pd.DataFrame, across: str, marks: pd.Series, colour: str, what: str, ax: Axes | None) -> Axes:
    """Shade each pair of a type and a value of `across` by its rows, and write how many have each of the `marks`."""
    types = rows["cell_type"].value_counts().index[:_MAX_NAMES]
    others = rows.loc[rows["cell_type"].isin(types), across].value_counts().index[:_MAX_NAMES]
    others = others[np.argsort(others == UNEXPLAINED, kind="stable")]
    ax = one_panel(ax, (max(3.4 + 0.4 * len(others), 5), max(2.2 + 0.32 * len(types), 3)))
    ax.set_xticks(range(len(others)), [literal(name, 26) for name in others], rotation=45, ha="right", fontsize=9)
    ax.set_yticks(range(len(types)), [literal(name, 26) for name in types], fontsize=9)
    if rows.empty:
        ax.text(0.5, 0.5, f"no {what}", transform=ax.transAxes, ha="center")
        return ax
    places = {"row": types.get_indexer(rows["cell_type"]), "column": others.get_indexer(rows[across])}
    pairs = pd.DataFrame(places | {"mark": marks.to_numpy()}).query("row >= 0 and column >= 0")
    counts = np.full((len(types), len(others)), np.nan)
    for (row, column), own in pairs.groupby(["row", "column"])["mark"]:
        counts[row, column] = len(own)
        text = "\n".join(f"{mark}{count:,}" for mark, count in sorted(own.value_counts().items()))
        ax.text(column, row, text, ha="center", va="center", fontsize=7.5, linespacing=1)
    shades = LinearSegmentedColormap.from_list("count", ["#ffffff", colour])
    edges = np.arange(len(others) + 1) - 0.5, np.arange(len(types) + 1) - 0.5
    # On a root scale, a pair with one call still shows beside one with hundreds.
    mesh = ax.pcolormesh(*edges, counts, cmap=shades, norm=PowerNorm(0.5, 0), edgecolor="#e8e8e8", linewidth=0.4)
    ax.invert_yaxis()
    ax.figure.colorbar(mesh, ax=ax, label=what, ticks=MaxNLocator(4, integer=True), shrink=0.7)
    return ax
