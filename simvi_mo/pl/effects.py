"""Spatial effects by cell and by group of cells."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import ScaledTranslation

from simvi_mo._utils.progress import logger
from simvi_mo.data.access import Data
from simvi_mo.data.spatialdata import takes_spatialdata
from simvi_mo.effects.positivity import VIOLATING_INDEX
from simvi_mo.errors import InputError, not_found
from simvi_mo.pl.colouring import Color, Scale, cell_values
from simvi_mo.pl.mosaic import Mosaic, Sections
from simvi_mo.pl.style import CALLS, HALO, Look, Panels, legend, literal, panels, with_call, with_name
from simvi_mo.pl.units import outcome_unit
from simvi_mo.tl.description import place_names
from simvi_mo.tl.outcomes import modality_values

if TYPE_CHECKING:
    from simvi_mo.effects import Effects

_UNIDENTIFIED = CALLS["confounded"].words
_UNCLEAR = Look("no clear effect", "#8c8c8c", ".")
#: An interval this many times the median width is of a rare type, and would squeeze all others.
_WIDE = 2


@takes_spatialdata
def effect(
    data: Data,
    effects: Effects,
    feature: str,
    *,
    measured: Color | None = None,
    sections: Sections = None,
    ax: Panels = None,
) -> Figure:
    """Draw a feature's measured values beside its spatial effect.

    The title says so if the effect is not a response. Cells whose effect cannot be told from identity are yellow.

    Parameters
    ----------
    data, sections
        As in `tissue`.
    effects
        A result of `spatial_effects` on `data`.
    feature
        A name in ``effects.features``.
    measured
        The feature's values, if `data` do not hold them as they were. Without them, only the effect is drawn.
    ax
        An Axes for each panel.

    Examples
    --------
    >>> figure = smo.pl.effect(mdata, fx, fx.table["r2_spatial"].idxmax())
    """
    layers, values = {}, _numbers(data, effects.values([feature]).iloc[:, 0])
    if measured is None and (outcome := effects.params.get("outcome")) is not None:
        try:
            measured = modality_values(data, outcome, [feature], fit_key=effects.params["fit_key"]).iloc[:, 0]
        except InputError:
            logger.warning("The outcome has changed or moved, so only its effect is drawn. Pass it as measured=.")
    numbers = None if measured is None else _numbers(data, measured)
    if numbers is not None:
        layers[f"{literal(feature)}: measured"] = replace(Scale.of(numbers), unit=outcome_unit(effects.params))
    scale = Scale.of_effect(values, _numbers(data, effects.flagged) == 1, numbers)
    layers[with_call(effects, feature, suffix=": spatial effect")] = replace(
        scale, unit=f"change in {outcome_unit(effects.params)}"
    )
    return _draw(data, effects, layers, sections, ax)[0]


@takes_spatialdata
def archetypes(data: Data, effects: Effects, *, sections: Sections = None, ax: Panels = None) -> Figure:
    """Draw cells' weights on each archetype, an extreme kind of surroundings, under its name from `tl.describe`.

    Parameters
    ----------
    data, effects, sections, ax
        As in `effect`.

    Examples
    --------
    >>> figure = smo.pl.archetypes(mdata, fx)
    """
    layers, names = {}, place_names(data, effects)
    for name, weights in effects.archetype_weights.items():
        doubt = f"\n({_UNIDENTIFIED})" if effects.archetype_positivity[name] >= VIOLATING_INDEX else ""
        layers[with_name(name, names) + doubt] = replace(
            Scale.of(_numbers(data, weights), limits=(0, 1)), unit="weight"
        )
    return _draw(data, effects, layers, sections, ax)[0]


@takes_spatialdata
def positivity(data: Data, effects: Effects, *, sections: Sections = None, ax: Axes | None = None) -> Axes:
    """Draw `Effects.positivity`, which is high where an effect cannot be told from identity.

    Parameters
    ----------
    data, effects, sections, ax
        As in `effect`.

    Examples
    --------
    >>> ax = smo.pl.positivity(mdata, fx)
    """
    title = f"Where effects {_UNIDENTIFIED}\n({effects.flagged.sum():,} of {len(effects.cells):,} flagged)"
    scale = replace(Scale.of(_numbers(data, effects.positivity), limits=(0, 1)), unit="confinement to one place")
    return _draw(data, effects, {title: scale}, sections, ax)[1][0]


@takes_spatialdata
def effect_by_group(
    data: Data,
    effects: Effects,
    features: str | Sequence[str],
    *,
    groupby: Color,
    archetype: str | None = None,
    ax: Panels = None,
) -> Figure:
    """Draw the effect of one archetype of surroundings in each group of cells, with 95% intervals.

    A group is marked as a response only if it is called one and its interval excludes zero. The axis spans the
    responses and the precise estimates, and an arrow marks an interval that runs off it.

    Parameters
    ----------
    data, effects
        As in `effect`.
    features
        One name, or a list for a panel each.
    groupby
        An obs column such as cell types, a Series by cell name, or an array.
    archetype
        A column of ``effects.archetype_weights``. By default, for each feature, the one with its clearest effect.
    ax
        An Axes for each feature.

    Examples
    --------
    >>> figure = smo.pl.effect_by_group(mdata, fx, fx.features[:2], groupby="cell_type")
    """
    features = list(dict.fromkeys([features] if isinstance(features, str) else features))
    if not features:
        raise InputError("`features` is empty. Name at least one.")
    if archetype is not None and archetype not in effects.archetype_weights:
        raise not_found(archetype, "the archetypes", effects.archetype_weights)
    table = effects.by_group(cell_values(data, groupby).set_axis(data.obs_names), features)
    groups, places = pd.Index(table["group"].unique()), place_names(data, effects)
    figure, axes = panels(ax, len(features), 4, (3.1, 2.3 + 0.22 * len(groups)))
    for at, (each, feature) in enumerate(zip(axes, features, strict=True)):
        own = table[table["feature"] == feature]
        chosen = _clearest_archetype(own) if archetype is None else archetype
        own = own[own["archetype"] == chosen]
        names = [literal(group, 24) for group in groups]
        each.set_yticks(range(len(groups)), names, fontsize=9)
        each.locator_params("x", nbins=4)
        each.tick_params(labelleft=ax is not None or at % 4 == 0)
        each.set(ylim=(len(groups) - 0.5, -0.5), xlabel=f"effect of archetype\n{with_name(chosen, places)}")
        each.set_title(f"{with_call(effects, feature)}\nin {literal(outcome_unit(effects.params))}", fontsize=10)
        calls = effects.by_type.query("feature == @feature").set_index("cell_type")["call"]
        # Groups other than the tested types have only the feature's call.
        calls = own["group"].astype(str).map(calls).fillna(effects.table["call"][feature])
        _intervals(each, own, groups.get_indexer(own["group"]), calls.to_numpy())
    return figure


def _clearest_archetype(table: pd.DataFrame) -> str:
    clarity = (table["effect"] / (table["upper"] - table["lower"])).where(~table["confounded"]) ** 2
    return str(clarity.groupby(table["archetype"], observed=True).sum().idxmax())


def _intervals(ax: Axes, table: pd.DataFrame, heights: np.ndarray, calls: np.ndarray) -> None:
    ax.axvline(0, color="#cccccc", linewidth=0.8)
    effect, lower, upper = table[["effect", "lower", "upper"]].to_numpy().T
    unknown, clear = np.isnan(effect), (lower > 0) | (upper < 0)
    kinds = np.where(table["confounded"], "confounded", np.where(clear, calls, "none"))
    looks = {kind: _UNCLEAR if kind in ("none", "untested") else CALLS[kind] for kind in pd.unique(kinds[~unknown])}
    if looks:
        spanned = (kinds == "response") | (upper - lower <= _WIDE * np.nanmedian(upper - lower))
        ends = np.array([min(lower[spanned].min(), 0), max(upper[spanned].max(), 0)])
        left, right = ends + np.array([-1, 1]) * (0.08 * np.ptp(ends) or 1)
        ax.set_xlim(left, right)
        for edge, beyond, arrow in ((left, lower < left, "<"), (right, upper > right, ">")):
            style: Any = {"color": _UNCLEAR.colour, "markersize": 4, "clip_on": False, "in_layout": False}
            ax.plot(np.full(beyond.sum(), edge), heights[beyond], arrow, **style)
    for kind, look in looks.items():
        rows = (kinds == kind) & ~unknown
        ax.hlines(heights[rows], lower[rows], upper[rows], look.colour, linewidth=1.3)
        ax.plot(effect[rows], heights[rows], look.marker, color=look.colour, markersize=5)
    for height in heights[unknown]:
        place: Any = {"transform": ax.get_yaxis_transform(), "ha": "center", "va": "center", "path_effects": HALO}
        ax.text(0.5, height, "not estimable", fontsize=7, color="#666666", **place)
    if looks:
        # In inches: the ticks, and each line of the axis label.
        drop = 0.24 + 0.16 * len(ax.get_xlabel().splitlines())
        below = ax.transAxes + ScaledTranslation(0, -drop, ax.figure.dpi_scale_trans)
        legend(
            ax, list(dict.fromkeys(looks.values())), loc="upper center", bbox_to_anchor=(0.5, 0), bbox_transform=below
        )


def _draw(
    data: Data, effects: Effects, layers: dict[str, Scale], sections: Sections, ax: Panels
) -> tuple[Figure, list[Axes]]:
    return Mosaic.of(data, sections, effects.params.get("fit_key")).draw(layers, ax)


def _numbers(data: Data, values: Color) -> np.ndarray:
    return cell_values(data, values).to_numpy(np.float64, na_value=np.nan)
