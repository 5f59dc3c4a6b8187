"""Lay sections side by side at one scale, and paint their cells."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import EllipseCollection
from matplotlib.figure import Figure
from scipy.spatial import KDTree

from simvi_mo.data.access import Data, categories, coordinates
from simvi_mo.data.slots import has_record, read_record
from simvi_mo.errors import InputError, not_found
from simvi_mo.pl.colouring import Categories, Colouring
from simvi_mo.pl.style import Panels, literal, panels
from simvi_mo.pl.units import length_unit

Sections: TypeAlias = str | Sequence[str] | None

MAX_SECTIONS = 24
MAX_DOTS = 50_000  # beyond which cells are gathered into pixels


@dataclass
class Mosaic:
    """The cells to draw, in an order that favours none, and their shifted positions."""

    cells: np.ndarray
    xy: np.ndarray
    #: Where each section's name stands.
    captions: dict[str, np.ndarray]
    n_columns: int
    n_omitted: int
    #: The lower left and upper right corners.
    corners: np.ndarray
    spacing: float
    unit: str

    @classmethod
    def of(cls, data: Data, sections: Sections, fit_key: str | None, max_sections: int | None = MAX_SECTIONS) -> Mosaic:
        if not has_record(data, fit_key):
            raise InputError(
                "Plots of the tissue take its sections from a fit. Run smo.fit(data), or name it with fit_key."
            )
        keys = read_record(data, fit_key).settings.keys
        xy, library = coordinates(data, keys.spatial_key)[:, :2], categories(data, keys.library_key)
        members = pd.Series(library).where(~np.isnan(xy[:, 0])).dropna()
        cells_of = {name: own.index.to_numpy() for name, own in members.groupby(members, observed=True)}
        names = list(cells_of)[:max_sections] if sections is None else [str(name) for name in np.ravel(sections)]
        for name in set(names) - cells_of.keys():
            raise not_found(name, "the sections", cells_of)
        if not names:
            raise InputError("There is no cell with a position to draw. Check the coordinates and `sections`.")

        low, high = (np.array([extreme(xy[cells_of[name]], 0) for name in names]) for extreme in (np.min, np.max))
        box = (high - low).max(0)
        box = np.maximum(box, box.max() / 5 or 1)
        n_columns = _count_columns(len(names), box[0] / box[1])
        captions, corners = {}, np.array([low[0] + high[0] - box, low[0] + high[0] + box]) / 2
        if len(names) > 1:
            step = box + np.array([0.06 * box[0], 0.03 * n_columns * box[0]])
            for at, name in enumerate(names):
                centre = step * (at % n_columns, -(at // n_columns))
                xy[cells_of[name]] += centre - (low[at] + high[at]) / 2
                captions[name] = centre + np.array([0, box[1] / 2 + 0.008 * n_columns * box[0]])
            last = step * (n_columns - 1, (len(names) - 1) // n_columns)
            corners = np.array([[-box[0] / 2, -last[1] - box[1] / 2], [last[0] + box[0] / 2, step[1] - box[1] / 2]])
        cells = np.random.default_rng(0).permutation(np.concatenate([cells_of[name] for name in names]))
        n_omitted = len(cells_of) - len(names) if sections is None else 0
        return cls(
            cells,
            xy[cells],
            captions,
            n_columns,
            n_omitted,
            corners,
            _spacing(xy[cells], np.ptp(corners, axis=0).max()),
            length_unit(data, keys.spatial_key),
        )

    def draw(self, layers: Mapping[str, Colouring], ax: Panels) -> tuple[Figure, list[Axes]]:
        """Paint a panel for each title and colouring."""
        figure, axes = panels(ax, len(layers), *self._grid(list(layers.values())))
        for each, (title, colouring) in zip(axes, layers.items(), strict=True):
            self._paint(each, colouring)
            self._frame(each)
            colouring.explain(each)
            each.set_title(title, fontsize=11)
        return figure, axes

    def _grid(self, layers: list[Colouring]) -> tuple[int, tuple[float, float]]:
        """Choose the columns and each panel's inches, for a figure at most 11 wide and four sections across."""
        aspect = np.divide(*np.ptp(self.corners, axis=0))
        row_aspect = 3.2 if len(layers) < 5 else 4.4
        n_columns = max(min(round(row_aspect / aspect), len(layers), 4 // self.n_columns), 1)
        tallest = 4.2 if self.n_columns < 4 else 6
        width = min(11 / n_columns - 1.15, tallest * aspect, 9)
        n_labels = max((len(layer.lines) for layer in layers if isinstance(layer, Categories)), default=0)
        height = max(width / aspect, min(0.18 * n_labels, 4), 1.5)
        margin = max(layer.legend_inches if isinstance(layer, Categories) else 1.15 for layer in layers)
        return n_columns, (max(width, 2.2) + margin, height + 0.9)

    def _paint(self, ax: Axes, colouring: Colouring) -> None:
        if len(self.cells) <= MAX_DOTS:
            size = 1.05 * self.spacing
            dots = EllipseCollection(size, size, 0, units="xy", offsets=self.xy, offset_transform=ax.transData)
            dots.set(facecolor=colouring.of_cells(self.cells), linewidth=0, rasterized=True)
            ax.add_collection(dots, autolim=False)
            return
        size, origin = 2 * self.spacing, self.corners[0] - self.spacing
        column, row = ((self.xy - origin) // size).astype(int).T
        image = np.zeros((row.max() + 1, column.max() + 1, 4))
        filled, pixels = np.unique(row * image.shape[1] + column, return_inverse=True)
        image.reshape(-1, 4)[filled] = colouring.of_pixels(self.cells, pixels)
        right, top = origin + size * np.array(image.shape[1::-1])
        ax.imshow(image, origin="lower", extent=(origin[0], right, origin[1], top), interpolation="nearest")

    def _frame(self, ax: Axes) -> None:
        xlim, ylim = self.corners.T + np.array([-self.spacing, self.spacing])
        ax.set(xlim=xlim, ylim=ylim, aspect="equal")
        ax.set_axis_off()
        scale_bar(ax, self.unit)
        for name, (x, y) in self.captions.items():
            ax.text(x, y, literal(name, 64 // self.n_columns), ha="center", va="bottom", fontsize=8, color="#444444")
        if self.n_omitted:
            note = f"{self.n_omitted:,} more sections are not shown"
            ax.text(-0.005, 0.5, note, transform=ax.transAxes, rotation=90, ha="right", va="center", fontsize=8)


def scale_bar(ax: Axes, unit: str) -> None:
    """Draw a round length, of up to a quarter of the width, in a strip that is added below the tissue."""
    (left, right), (bottom, top) = ax.get_xlim(), ax.get_ylim()
    most = (right - left) / 4
    power = 10 ** np.floor(np.log10(most))
    length = max(step * power for step in (1, 2, 5) if step * power <= most)
    strip = 0.05 * max(top - bottom, (right - left) / 2)
    ax.set_ylim(bottom - strip, top)
    level = bottom - 0.7 * strip
    ax.plot([left, left + length], [level, level], color="black", linewidth=2, solid_capstyle="butt", clip_on=False)
    words = f"{length:,.10g} {literal(unit)}"
    ax.annotate(words, (left + length, level), (4, 0), textcoords="offset points", va="center", fontsize=8)


def _count_columns(n_sections: int, aspect: float) -> int:
    """Choose a grid about twice as wide as tall, with few gaps."""

    def awkwardness(n_columns: int) -> float:
        n_rows = -(-n_sections // n_columns)
        return abs(np.log(aspect * n_columns / n_rows / 2)) + 4 * (n_rows * n_columns / n_sections - 1)

    return min(range(1, n_sections + 1), key=awkwardness)


def _spacing(xy: np.ndarray, extent: float) -> float:
    """Give the side of the square that a typical cell has to itself, kept wide enough to see."""
    rank = min(8, len(xy) - 1)
    reach = KDTree(xy, balanced_tree=False, compact_nodes=False).query(xy[:2000], [rank + 1])[0]
    smallest = extent / (400 if len(xy) <= MAX_DOTS else 1600)
    return float(np.clip(np.median(reach) * np.sqrt(np.pi / max(rank, 1)), smallest, extent / 20))
