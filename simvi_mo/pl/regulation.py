"""Volcano plots for peaks, genes and motifs, and sequence logos."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import PathPatch
from matplotlib.textpath import TextPath
from matplotlib.transforms import Bbox, BboxTransform

from simvi_mo.errors import InputError, not_found
from simvi_mo.pl.style import (
    BLUE,
    GREEN,
    ORANGE,
    VERMILION,
    Look,
    legend,
    literal,
    minus_log10,
    name_points,
    one_panel,
    scatter_by_kind,
)
from simvi_mo.regulatory.motifs import Motif
from simvi_mo.tl.motifs import load_motifs

if TYPE_CHECKING:
    from simvi_mo.regulatory.matches import MotifMatches

_SIZES = {"log2fc": "log₂ fold change", "log2_enrichment": "log₂ enrichment", "effect": "effect of the driver"}
_BASES = {"A": GREEN, "C": BLUE, "G": ORANGE, "T": VERMILION}


def volcano(
    table: pd.DataFrame, *, group: str | None = None, max_qval: float = 0.05, n_labels: int = 8, ax: Axes | None = None
) -> Axes:
    """Draw each feature's significance against the size of its difference.

    Parameters
    ----------
    table
        A result of `tl.differential` or `tl.motif_enrichment`, or the peaks, genes or motifs of a `tl.Regulation`.
    group
        Which group of a `tl.Regulation` table, if it has several.
    max_qval
        Features with a lower q-value are coloured.
    n_labels
        How many of the most significant to name, where there is room. Of near-identical motifs, only the best is.
    ax
        Where to draw. By default, in a new figure.

    Examples
    --------
    >>> ax = smo.pl.volcano(smo.tl.differential(mdata, "atac", groupby="niche", group="0"))
    """
    table = _of_group(table, group)
    size = next((column for column in _SIZES if column in table), None)
    if size is None or not {"pval", "qval"} <= set(table):
        raise InputError("A volcano plot needs a result of smo.tl.differential or smo.tl.motif_enrichment.")
    kind = np.where(table["qval"] < max_qval, np.where(table[size] > 0, "up", "down"), "neither")
    points = pd.DataFrame({"x": table[size], "y": minus_log10(table["pval"]), "kind": kind})
    points = points.assign(leads=table.get("leads_family", True)).set_axis(table.get("name", table.index))
    points = points[np.isfinite(points["x"] + points["y"]).to_numpy()]
    looks = {
        "neither": Look(f"q ≥ {max_qval:g}", "#a8a8a8", "."),
        "down": Look("lower", BLUE, "v"),
        "up": Look("higher", VERMILION, "^"),
    }
    ax = one_panel(ax, (5.6, 4.6))
    entries = scatter_by_kind(ax, points, looks)
    reach = 1.1 * np.abs(points["x"].to_numpy()).max(initial=0.1)
    ax.set(xlim=(-reach, reach), xlabel=_SIZES[size], ylabel="−log₁₀ p")
    ax.axvline(0, color="#cccccc", linewidth=0.8, zorder=0)
    name_points(ax, points[(points["kind"] != "neither") & points["leads"]].nlargest(n_labels, "y"))
    legend(ax, entries, loc="upper center", bbox_to_anchor=(0.5, -0.14), ncols=3, columnspacing=0.8)
    return ax


def motif_volcano(
    table: pd.DataFrame,
    matches: MotifMatches | None = None,
    *,
    group: str | None = None,
    max_qval: float = 0.05,
    n_logos: int = 4,
    release: str | None = None,
) -> Figure:
    """Draw the volcano plot of motifs beside the logos of the best significant ones, one for each family.

    Parameters
    ----------
    table, group, max_qval
        As in `volcano`.
    matches
        The scan that holds the motifs, such as ``regulation.matches``. By default they are looked up in JASPAR.
    n_logos
        The most logos to draw.
    release
        The JASPAR release, without `matches`.

    Examples
    --------
    >>> import pandas as pd
    >>> numbers = {"log2_enrichment": 2.0, "pval": 1e-9, "qval": 1e-6, "leads_family": True}
    >>> figure = smo.pl.motif_volcano(pd.DataFrame(numbers, ["MA0139.2"]))
    """
    table = _of_group(table, group)
    if "leads_family" not in table:
        raise InputError("This plot needs a result of smo.tl.motif_enrichment. For other tables, use smo.pl.volcano.")
    best = table[(table["qval"] < max_qval) & table["leads_family"]].nsmallest(n_logos, "pval")
    motifs = [matches.matrices[name] if matches else _from_jaspar(name, release) for name in best.index]
    figure = plt.figure(figsize=(8.6 if motifs else 5.6, 4.6), layout="constrained")
    halves = figure.add_gridspec(1, 2, width_ratios=(5.6, 3 if motifs else 0.01))
    left, right = (figure.add_subfigure(half) for half in (halves[0], halves[1]))
    ax = volcano(table, max_qval=max_qval, ax=left.add_subplot())
    ax.spines[["top", "right"]].set_visible(False)
    for at, motif in enumerate(motifs):
        ax = logo(motif, ax=right.add_subplot(max(len(motifs), 3), 1, at + 1))
        ax.set_title(f"{ax.get_title()}, q = {best['qval'].iloc[at]:.1g}", fontsize=9)
    return figure


def logo(motif: Motif | str, *, release: str | None = None, ax: Axes | None = None) -> Axes:
    """Draw a sequence logo, whose letters stack up to each position's information in bits.

    Parameters
    ----------
    motif
        A `tl.Motif`, or the id or name of one in JASPAR.
    release
        The JASPAR release. By default, the newest.
    ax
        As in `volcano`.

    Examples
    --------
    >>> ax = smo.pl.logo("CTCF")
    """
    motif = motif if isinstance(motif, Motif) else _from_jaspar(motif, release)
    probabilities = motif.probabilities
    heights = probabilities * (probabilities * np.log2(4 * probabilities)).sum(0)
    ax = one_panel(ax, (1 + 0.25 * heights.shape[1], 1.6))
    font = FontProperties(family="DejaVu Sans", weight="bold")
    letters = [(TextPath((0, 0), base, size=1, prop=font), colour) for base, colour in _BASES.items()]
    for position, column in enumerate(heights.T):
        order = np.argsort(column)
        for base, top in zip(order, column[order].cumsum(), strict=True):
            path, colour = letters[base]
            stretch = BboxTransform(
                path.get_extents(), Bbox([[position + 0.55, top - column[base]], [position + 1.45, top]])
            )
            ax.add_artist(PathPatch(stretch.transform_path(path), facecolor=colour, linewidth=0))
    ax.set(xlim=(0.4, heights.shape[1] + 0.6), ylim=(0, 2), xticks=[], yticks=[0, 2], ylabel="bits")
    ax.spines[["top", "right", "bottom"]].set_visible(False)
    ax.set_title(f"{literal(motif.name, 18)} ({literal(motif.id, 12)})", fontsize=9)
    return ax


def _from_jaspar(motif: str, release: str | None) -> Motif:
    return load_motifs([motif], release=release, taxon="all")[0]


def _of_group(table: pd.DataFrame, group: str | None) -> pd.DataFrame:
    if "group" not in table:
        return table
    groups = table["group"].astype(str)
    if group is None and groups.nunique() > 1:
        raise InputError(f"The table holds the groups {list(groups.unique())}. Choose one with group=.")
    if group is not None and str(group) not in set(groups):
        raise not_found(group, "the table's groups", groups.unique())
    own = table if group is None else table[groups == str(group)]
    return own.drop(columns="group").set_index(table.columns[1])
