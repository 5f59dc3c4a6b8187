"""Plots with a mark for each feature of a result of `spatial_effects`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy import stats

from simvi_mo.effects.calls import HUBER_SCALES
from simvi_mo.errors import InputError
from simvi_mo.pl.colouring import DIVERGING
from simvi_mo.pl.style import (
    CALLS,
    DOUBTFUL,
    Look,
    legend,
    literal,
    minus_log10,
    name_points,
    one_panel,
    scatter_by_kind,
    with_call,
)

if TYPE_CHECKING:
    from simvi_mo.effects import Effects

_STRONGEST_SHOWN = 12


def r2(effects: Effects, *, n_labels: int = 12, ax: Axes | None = None) -> Axes:
    """Draw the paper's scatter of variance explained by surroundings against that explained by identity.

    The solid line is the Huber fit. Above the dashed one, ten scales higher, the paper calls a gene spatial-induced.
    Colours and shapes show our own calls, which rest on the tests.

    Parameters
    ----------
    effects
        A result of `spatial_effects`.
    n_labels
        How many of the strongest significant features to name, where there is room.
    ax
        Where to draw. By default, in a new figure.
    """
    table = effects.table
    points = pd.DataFrame({"x": table["r2_intrinsic"], "y": table["r2_spatial"], "kind": table["call"]}).dropna()
    ax = one_panel(ax, (5.6, 5))
    entries = scatter_by_kind(ax, points, CALLS)
    slope, intercept, scale = effects.huber
    if len(points) and np.isfinite(slope + intercept + scale):
        ends = np.array([points["x"].min(), points["x"].max()])
        ax.set_ylim(ax.get_ylim())
        for rise, line in ((0, "-"), (HUBER_SCALES * scale, "--")):
            ax.plot(ends, slope * ends + intercept + rise, line, color="#333333", linewidth=0.9)
        entries.append(Look(f"Huber line; dashed, {HUBER_SCALES} scales up", "#333333", "_"))
    name_points(ax, points[points["kind"].isin(["response", *DOUBTFUL])].nlargest(n_labels, "y"))
    ax.set(xlabel="intrinsic R²", ylabel="spatial R²")
    _legend_below(ax, entries)
    return ax


def calibration(effects: Effects, control: Effects | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw sorted p-values against those expected without any effect, with the band that holds 95% of such values.

    Real effects rise above the band, and so would invalid tests. A control tells the two apart: it should keep
    on or below the diagonal. Features that are correlated leave the band somewhat more often.

    Parameters
    ----------
    effects, ax
        As in `r2`.
    control
        A result of `tl.shuffled_control`.
    """
    points = [_quantiles(effects.table)]
    if control is not None:
        points.append(_quantiles(control.table).assign(kind="control"))
    drawn = pd.concat(points)
    ax = one_panel(ax, (5.6, 5))
    count = max(*map(len, points), 1)
    ranks = np.unique(np.geomspace(1, count, 200).round())
    expected = -np.log10((ranks - 0.5) / count)
    band = -np.log10(stats.beta.interval(0.95, ranks, count + 1 - ranks))
    ax.fill_between(expected, *band, color="#e8e8e8", linewidth=0)
    ax.plot(expected, expected, color="#333333", linewidth=0.9)
    looks = CALLS | {"control": Look("shuffled control", "#000000", "D")}
    entries = scatter_by_kind(ax, drawn.assign(y=drawn["y"].clip(upper=_STRONGEST_SHOWN)), looks)
    capped = f", capped at {_STRONGEST_SHOWN}" if (drawn["y"] > _STRONGEST_SHOWN).any() else ""
    ax.set(xlabel="expected −log₁₀ p", ylabel=f"observed −log₁₀ p{capped}")
    _legend_below(ax, entries)
    return ax


def ligand_receptor(
    correlation: pd.DataFrame, effects: Effects, *, n_pairs: int = 20, n_features: int = 30, ax: Axes | None = None
) -> Axes:
    """Map the correlations between ligand–receptor strengths and spatial effects.

    Parameters
    ----------
    correlation
        A result of `tl.ligand_receptor_correlation`.
    effects
        The effects that went into it. Features that are not responses are marked.
    n_pairs, n_features
        How many of each to keep, by their strongest correlation.
    ax
        As in `r2`.
    """
    sizes = correlation.abs().reset_index(drop=True).T.reset_index(drop=True).T
    kept = correlation.iloc[
        sizes.max(axis=1).dropna().nlargest(n_pairs).index, sizes.max().dropna().nlargest(n_features).index
    ]
    if kept.empty:
        raise InputError("There is no correlation to draw: all are NaN. Choose pairs and features that vary.")
    left, _, right = np.linalg.svd(kept.fillna(0).to_numpy(np.float64), full_matrices=False)
    kept = kept.iloc[np.argsort(left[:, 0]), np.argsort(right[0])]  # like beside like
    ax = one_panel(ax, (3.6 + 0.22 * kept.shape[1], 3 + 0.22 * kept.shape[0]))
    largest = kept.abs().max(axis=None) or 1
    image = ax.imshow(kept, DIVERGING, vmin=-largest, vmax=largest, aspect="auto")
    ax.figure.colorbar(image, ax=ax, label="Spearman's ρ")
    ax.set_xticks(range(kept.shape[1]), [with_call(effects, name, " ") for name in kept], rotation=90, fontsize=8)
    ax.set_yticks(range(kept.shape[0]), [literal(pair) for pair in kept.index], fontsize=8)
    ax.set(xlabel="spatial effect on", ylabel="ligand–receptor strength")
    return ax


def _quantiles(table: pd.DataFrame) -> pd.DataFrame:
    tested = table.dropna(subset="pval").sort_values("pval")
    expected = -np.log10((np.arange(len(tested)) + 0.5) / max(len(tested), 1))
    return pd.DataFrame({"x": expected, "y": minus_log10(tested["pval"]), "kind": tested["call"].astype(object)})


def _legend_below(ax: Axes, entries: list[Look]) -> None:
    legend(ax, entries, loc="upper center", bbox_to_anchor=(0.5, -0.13), ncols=2, columnspacing=0.8)
