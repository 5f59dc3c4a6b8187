"""What all plots share: axes, text, legends, and how each kind of call looks."""

from __future__ import annotations

import textwrap
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patheffects import withStroke

from simvi_mo.errors import InputError

if TYPE_CHECKING:
    from simvi_mo.effects import Effects

Panels: TypeAlias = Axes | Sequence[Axes] | np.ndarray | None

GREY = "#d4d4d4"
# Okabe and Ito's seven, then colours that lie far from all before them in OKLab.
PALETTE = [
    "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#881166", "#445511", "#9944ff",
    "#33dd88", "#111111", "#ff2266", "#4411cc", "#33eeff", "#8c4a1a", "#cc11aa", "#b8b0ff", "#ffc9b0", "#999933",
]  # fmt: skip
# Paul Tol's muted eight, and more found in that way. None is in `PALETTE`, so that no niche passes for a cell type.
NICHE_PALETTE = [
    "#332288", "#ddcc77", "#cc6677", "#88ccee", "#117733", "#aa4499", "#44aa99", "#882255", "#2288ff", "#664400",
    "#77bb00", "#6644cc", "#77ffaa", "#bb88dd", "#005577", "#aa8800", "#ff9966", "#bb4400", "#ff77aa", "#00ffff",
]  # fmt: skip
BLUE, ORANGE, GREEN, PINK, _, VERMILION = PALETTE[:6]
#: More points than this make a vector file slow to open.
_MAX_VECTOR_POINTS = 200
HALO = [withStroke(linewidth=2.5, foreground="white")]


class Look(NamedTuple):
    words: str
    colour: str
    marker: str


# In the order of drawing.
CALLS = {
    "untested": Look("not tested", GREY, "."),
    "none": Look("no effect found", "#a8a8a8", "."),
    "response": Look("response", BLUE, "o"),
    "confounded": Look("cannot be told from identity", PINK, "s"),
    "spill-over": Look("spill-over from neighbours", ORANGE, "^"),
}
DOUBTFUL = ("confounded", "spill-over")


def literal(name: Any, width: int = 32) -> str:
    """Give a user's name as one short line that matplotlib does not read as a formula."""
    text = "".join(character if character.isprintable() else " " for character in str(name))
    return (text if len(text) <= width else f"{text[: width - 1]}…").replace("$", r"\$")


def with_name(place: Hashable, names: Mapping[Hashable, str], width: int = 28) -> str:
    """Give a niche's or archetype's id and its name from `tl.describe`, on up to three lines of `width` letters."""
    text = f"{place}: {names[place]}" if names.get(place) else str(place)
    lines = textwrap.wrap(text, width, max_lines=3, placeholder="…", break_on_hyphens=False)
    return "\n".join(literal(line, width) for line in lines)


def with_call(effects: Effects, feature: Any, joint: str = "\n", suffix: str = "") -> str:
    """Name a feature, saying so unless its effect is a response."""
    call = effects.table["call"].get(feature, "untested")
    return literal(feature) + suffix + ("" if call == "response" else f"{joint}({CALLS[call].words})")


def one_panel(ax: Axes | None, size: tuple[float, float]) -> Axes:
    return panels(ax, 1, 1, size)[1][0]


def panels(ax: Panels, count: int, n_columns: int, size: tuple[float, float]) -> tuple[Figure, list[Axes]]:
    """Give the caller's axes, or a new figure with `count` panels of `size` inches."""
    if ax is not None:
        axes = list(np.ravel(np.asarray(ax, object)))
        if len(axes) != count:
            raise InputError(f"This plot has {count} panels, but ax holds {len(axes)}. Pass as many, or none.")
        return axes[0].figure, axes
    n_columns = min(n_columns, count)
    n_rows = -(-count // n_columns)
    figure = plt.figure(figsize=(size[0] * n_columns, size[1] * n_rows), layout="constrained")
    axes = [figure.add_subplot(n_rows, n_columns, at + 1) for at in range(count)]
    for each in axes:
        each.spines[["top", "right"]].set_visible(False)
    return figure, axes


def legend(ax: Axes, entries: Sequence[Look], **place: Any) -> None:
    """Add a legend, by default to the right of `ax`. The words must be literal already."""
    handles = [Line2D([], [], linestyle="", marker=marker, color=colour) for _, colour, marker in entries]
    place = place or {"loc": "center left", "bbox_to_anchor": (1, 0.5)}
    made = ax.legend(handles, [" "] * len(handles), frameon=False, fontsize=9, handletextpad=0.1, **place)
    # Set afterwards, as matplotlib hides a label that starts with an underscore.
    for text, entry in zip(made.get_texts(), entries, strict=True):
        text.set_text(entry.words)


def scatter_by_kind(ax: Axes, points: pd.DataFrame, looks: dict[str, Look]) -> list[Look]:
    """Draw the columns x and y in the look of each row's kind, and give legend entries with counts."""
    entries = []
    for kind, look in looks.items():
        if len(own := points[points["kind"] == kind]):
            size = 7 if look.marker == "." or len(own) > 1000 else 16
            shape = "o" if look.marker == "." else look.marker
            ax.scatter(
                own["x"],
                own["y"],
                size,
                look.colour,
                marker=shape,
                linewidths=0,
                rasterized=len(own) > _MAX_VECTOR_POINTS,
            )
            entries.append(look._replace(words=f"{look.words} ({len(own):,})"))
    return entries


def name_points(ax: Axes, points: pd.DataFrame) -> None:
    """Write the index beside the columns x and y, in order, leaving out any name for which there is no room."""
    ax.autoscale_view()
    width, height = np.array(ax.bbox.size) * 72 / ax.figure.dpi * 0.8  # the layout may yet shrink the axes
    places = ax.transLimits.transform(points[["x", "y"]].to_numpy(float)) * (width, height)
    taken = [(left - 2, left + 2, middle) for left, middle in places]
    for (name, x, y), (left, middle) in zip(points[["x", "y"]].itertuples(), places, strict=True):
        text = literal(name, 24)
        length = 5.6 * len(text)
        for side, rise in ((1, 0), (-1, 0), (1, 7), (-1, 7), (1, -7), (-1, -7)):
            start, end, level = (
                left + min(side * length, 0) + 4 * side,
                left + max(side * length, 0) + 4 * side,
                middle + rise,
            )
            free = all(end < first or start > last or abs(level - other) > 9 for first, last, other in taken)
            if free and start > 0 and end < width:
                taken.append((start, end, level))
                options: Any = {"ha": "left" if side > 0 else "right", "va": "center", "path_effects": HALO}
                ax.annotate(text, (x, y), (4 * side, rise), textcoords="offset points", fontsize=8, **options)
                break


def minus_log10(pvalues: pd.Series) -> pd.Series:
    return -np.log10(pvalues.astype(float).clip(1e-300))
