"""Plots with a mark for each feature of a result of `spatial_effects`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy import stats

from simvi_mo.effects.calls import HUBER_SCALES, Q_THRESHOLD
from simvi_mo.errors import InputError
from simvi_mo.pl.colouring import DIVERGING
from simvi_mo.pl.style import (
    CALLS,
    DOUBTFUL,
    VERMILION,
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

    The solid line is the features' trend, by Huber regression. Above the dashed one, ten robust standard deviations
    higher, the paper calls a gene spatial-induced. Colours and shapes show our own calls, which rest on the tests.

    Parameters
    ----------
    effects
        A result of `spatial_effects`.
    n_labels
        How many of the strongest significant features to name, where there is room.
    ax
        Where to draw. By default, in a new figure.

    Examples
    --------
    >>> ax = smo.pl.r2(fx)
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
        entries.append(Look("trend; dashed, SIMVI's cut-off", "#333333", "_"))
    name_points(ax, points[points["kind"].isin(["response", *DOUBTFUL])].nlargest(n_labels, "y"))
    ax.set(xlabel="variance explained by identity (R²)", ylabel="remaining variance explained by surroundings (R²)")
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

    Examples
    --------
    >>> ax = smo.pl.calibration(fx)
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

    Examples
    --------
    >>> import pandas as pd
    >>> pairs = pd.DataFrame({"ligand": ["gene1", "gene2"], "receptor": ["gene3", "gene4"]})
    >>> strength = smo.tl.ligand_receptor_strength(mdata, pairs)
    >>> ax = smo.pl.ligand_receptor(smo.tl.ligand_receptor_correlation(mdata, fx, strength), fx)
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


def comparison(table: pd.DataFrame, *, n_labels: int = 10, ax: Axes | None = None) -> Axes:
    """Draw each feature's effect in one condition against that in the other. Equal effects lie on the diagonal.

    Parameters
    ----------
    table
        A result of `tl.compare`.
    n_labels, ax
        As in `r2`.

    Examples
    --------
    >>> ax = smo.pl.comparison(smo.tl.compare(mdata, fx, sample_key="patient", condition_key="condition"))
    """
    require_comparison(table)
    table = table.set_index("feature") if "feature" in table else table
    kinds = np.where(table["qval"] < Q_THRESHOLD, "differs", "alike")
    points = pd.DataFrame(
        {"x": table["effect_reference"], "y": table["effect_group"], "kind": kinds, "p": table["pval"]}
    ).dropna()
    ax = one_panel(ax, (5.6, 5))
    looks = {"alike": Look("no difference found", "#a8a8a8", "."), "differs": Look("q < 0.05", VERMILION, "o")}
    entries = scatter_by_kind(ax, points, looks)
    for slope in (0, 1):
        ax.axline((0, 0), slope=slope, color="#333333" if slope else "#cccccc", linewidth=0.8, zorder=0)
    ax.axvline(0, color="#cccccc", linewidth=0.8, zorder=0)
    name_points(ax, points[points["kind"] == "differs"].nsmallest(n_labels, "p"))
    reference, group = map(literal, condition_names(table))
    ax.set(xlabel=f"effect of the driver in {reference}", ylabel=f"effect of the driver in {group}")
    _legend_below(ax, entries)
    return ax


def require_comparison(table: object) -> None:
    if not {"effect_reference", "effect_group", "qval"} <= set(getattr(table, "columns", [])):
        raise InputError("A comparison is the table that smo.tl.compare returns. Pass it with all its columns.")


def condition_names(table: pd.DataFrame) -> list[str]:
    """Give the reference and the group of a result of `tl.compare`. One that was read from a file has lost them."""
    return table.attrs.get("conditions", ["the reference", "the group"])


def _quantiles(table: pd.DataFrame) -> pd.DataFrame:
    tested = table.dropna(subset="pval").sort_values("pval")
    expected = -np.log10((np.arange(len(tested)) + 0.5) / max(len(tested), 1))
    return pd.DataFrame({"x": expected, "y": minus_log10(tested["pval"]), "kind": tested["call"].astype(object)})


def _legend_below(ax: Axes, entries: list[Look]) -> None:
    legend(ax, entries, loc="upper center", bbox_to_anchor=(0.5, -0.13), ncols=2, columnspacing=0.8)
