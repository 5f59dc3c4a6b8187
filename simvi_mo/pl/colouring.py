"""From a value per cell to a colour per cell, and its legend or colour bar."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize, to_rgba, to_rgba_array

from simvi_mo.data.access import Data, obs_column, rows_of
from simvi_mo.errors import InputError
from simvi_mo.pl.style import CALLS, GREY, PALETTE, Look, legend, literal, with_name

#: An obs column, a Series by cell name, or an array with a value per cell.
Color: TypeAlias = str | pd.Series | np.ndarray

NO_VALUE, SET_APART, _OTHER = "#b0b0b0", "#f5d000", "#808080"
#: In SDs of the measured values. Effects far below this are noise, and must not fill the colour scale.
_LEAST_EFFECT = 0.25
#: A palette's first colours are the easiest to tell apart. With more labels, the commonest get those.
_CLEAREST = 7
#: Letters to a line of the legend: enough for an id and two cell types.
_NAME_WIDTH = 44
_BLUE_TO_RED = ["#053061", "#3f8dc0", "#ece9e6", "#d35a4a", "#67001f"]
DIVERGING = LinearSegmentedColormap.from_list("effect", _BLUE_TO_RED).with_extremes(bad=NO_VALUE)
# Pale at zero, so that the few cells with high values stand out.
_PALE_TO_BLUE = ["#dfe6c3", "#a1dab4", "#41b6c4", "#2c7fb8", "#253494", "#081d58"]
SEQUENTIAL = LinearSegmentedColormap.from_list("amount", _PALE_TO_BLUE).with_extremes(bad=NO_VALUE)


def cell_values(data: Data, color: Color) -> pd.Series:
    """Give the values in the order of the cells, by position."""
    if isinstance(color, str):
        color = obs_column(data, color)
    if isinstance(color, pd.Series):
        rows = rows_of(data, color, len(color), "the colour")
        return color.reset_index(drop=True).reindex(rows).reset_index(drop=True)
    if np.shape(color) != (data.n_obs,):
        raise InputError(f"Expected a value for each of {data.n_obs:,} cells, not the shape {np.shape(color)}.")
    return pd.Series(color)


def colouring_of(values: pd.Series, *, diverging: bool | None = None) -> Colouring:
    """Choose by the values' type. Numbers of both signs get a diverging scale unless told otherwise."""
    if values.dtype.kind not in "iuf":
        return Categories.of(values)
    numbers = values.to_numpy(np.float64, na_value=np.nan)
    return Scale.of(
        numbers, diverging=bool((numbers < 0).any() and (numbers > 0).any()) if diverging is None else diverging
    )


@dataclass
class Categories:
    colours: np.ndarray
    entries: list[Look]

    @classmethod
    def of(
        cls, values: pd.Series, names: Mapping[Hashable, str] | None = None, palette: Sequence[str] = PALETTE
    ) -> Categories:
        """Colour the commonest values. The legend gives any `names` beside them."""
        labels = values.astype("category").cat.remove_unused_categories().array
        commonest = np.argsort(-np.bincount(labels.codes + 1)[1:], kind="stable")[: len(palette)]
        kept = np.sort(commonest)
        colours = np.array([_OTHER] * len(labels.categories) + [GREY])
        colours[kept if len(kept) <= _CLEAREST else commonest] = palette[: len(kept)]
        entries = [
            Look(with_name(label, names, _NAME_WIDTH) if names else literal(label), colour, "o")
            for label, colour in zip(labels.categories[kept], colours[kept], strict=True)
        ]
        if n_rare := len(labels.categories) - len(kept):
            entries.append(Look(f"{n_rare:,} rarer", _OTHER, "o"))
        if (labels.codes < 0).any():
            entries.append(Look("no label", GREY, "o"))
        return cls(to_rgba_array(colours)[labels.codes], entries)

    @property
    def lines(self) -> list[str]:
        return [line for entry in self.entries for line in entry.words.split("\n")]

    @property
    def legend_inches(self) -> float:
        """The width to leave for the legend, at about 12 letters to the inch beside its marks."""
        return max(2, 0.4 + max(map(len, self.lines), default=0) / 12)

    def of_cells(self, cells: np.ndarray) -> np.ndarray:
        return self.colours[cells]

    def of_pixels(self, cells: np.ndarray, pixels: np.ndarray) -> np.ndarray:
        """Show one cell of each pixel, so that mixed tissue looks mixed."""
        return self.colours[cells[np.unique(pixels, return_index=True)[1]]]

    def explain(self, ax: Axes) -> None:
        rows = max(int(ax.bbox.height / ax.figure.dpi / 0.17), 4)
        legend(
            ax,
            self.entries,
            loc="center left",
            bbox_to_anchor=(1, 0.5),
            ncols=-(-len(self.lines) // rows),
            labelspacing=0.25,
            columnspacing=0.5,
        )


@dataclass
class Scale:
    values: np.ndarray
    limits: tuple[float, float]
    diverging: bool
    #: Cells that get a colour of their own in place of their value's, and why.
    set_apart: np.ndarray | None = None
    reason: str = ""
    unit: str = ""

    @classmethod
    def of(cls, values: np.ndarray, *, diverging: bool = False, limits: tuple[float, float] | None = None) -> Scale:
        values = np.where(np.isfinite(values), values, np.nan)
        if limits is None:
            known = values[~np.isnan(values)]
            sizes = np.abs(known) if diverging else known
            low, high, highest = np.quantile(sizes, [0.005, 0.995, 1]) if len(known) else (0, 0, 0)
            low = 0 if diverging else low
            high = high if high > low else highest if highest > low else low + 1
            limits = (-high if diverging else low, high)
        return cls(values, limits, diverging)

    @classmethod
    def of_effect(cls, values: np.ndarray, flagged: np.ndarray, measured: np.ndarray | None) -> Scale:
        """Centre on zero, and set the `flagged` cells apart."""
        sizes = np.abs(values[np.isfinite(values) & ~flagged])
        # One rare type may hold all of the effect, so the scale reaches further into the tails than others do.
        reach = np.quantile(sizes, 0.999) if len(sizes) else 0
        if measured is not None and np.isfinite(measured).any():
            reach = max(reach, _LEAST_EFFECT * measured[np.isfinite(measured)].std())
        scale = cls.of(values, diverging=True, limits=(-reach, reach) if reach else None)
        scale.set_apart, scale.reason = flagged, CALLS["confounded"].words
        return scale

    @property
    def mappable(self) -> ScalarMappable:
        return ScalarMappable(Normalize(*self.limits), DIVERGING if self.diverging else SEQUENTIAL)

    @property
    def clipped(self) -> str:
        """The ends of the scale that values pass."""
        below, above = (self.values < self.limits[0]).any(), (self.values > self.limits[1]).any()
        return ["neither", "min", "max", "both"][int(below) + 2 * int(above)]

    def of_cells(self, cells: np.ndarray) -> np.ndarray:
        return self.of_pixels(cells, np.arange(len(cells)))

    def of_pixels(self, cells: np.ndarray, pixels: np.ndarray) -> np.ndarray:
        """Average the cells of each pixel; `pixels` numbers them from 0 without gaps."""
        values = self.values[cells]
        apart = np.zeros(len(cells), bool) if self.set_apart is None else self.set_apart[cells]
        used = ~np.isnan(values) & ~apart
        counts = np.bincount(pixels, used)
        means = np.bincount(pixels, np.where(used, values, 0)) / np.where(counts > 0, counts, np.nan)
        colours = self.mappable.to_rgba(means)
        colours[np.bincount(pixels, apart) > counts] = to_rgba(SET_APART)
        return colours

    def explain(self, ax: Axes) -> None:
        inch = ax.figure.dpi / ax.bbox.width
        bar = ax.figure.colorbar(
            self.mappable, cax=ax.inset_axes((1 + 0.08 * inch, 0.15, 0.11 * inch, 0.7)), extend=self.clipped
        )
        bar.ax.tick_params(labelsize=8)
        bar.set_label(literal(self.unit, 44), fontsize=8)
        apart = np.zeros(len(self.values), bool) if self.set_apart is None else self.set_apart
        kinds = [(self.reason, SET_APART, apart), ("no value", NO_VALUE, np.isnan(self.values) & ~apart)]
        if entries := [
            Look(f"{words} ({cells.sum():,})", colour, "o") for words, colour, cells in kinds if cells.any()
        ]:
            legend(ax, entries, loc="upper center", bbox_to_anchor=(0.5, 0), borderaxespad=0)


Colouring: TypeAlias = Categories | Scale
