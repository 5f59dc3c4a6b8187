"""The pieces of a page: pictures, tables and headings. Plain text is a paragraph."""

from __future__ import annotations

import io
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias
from urllib.parse import quote

import pandas as pd
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from simvi_mo.pl.style import CALLS
from simvi_mo.report.packing import Blobs, Packed

#: Of rasterised points: in a main figure the least that journals take, and in others enough for a screen.
_MAIN_DPI, _DPI = 300, 170
_PIXELS_PER_POINT = 1.15
_HEADERS = {
    "r2_spatial": "spatial R²", "r2_intrinsic": "identity R²", "pval": "p", "qval": "q", "log2fc": "log₂ fold change",
    "log2_enrichment": "log₂ enrichment", "n_peaks": "peaks", "n_cells": "n", "call": "result", "lower": "95% from",
    "upper": "95% to", "spill_share": "share spilled in", "spill_source": "spilled from",
    "tss_distance": "to its start (bp)", "peak_log2fc": "peak's log₂ fold change",
    "factor_log2fc": "factor's log₂ fold change",
}  # fmt: skip


@dataclass
class Heading:
    heading: str


@dataclass
class Picture:
    svg: str
    caption: str
    #: A main figure has one, under which a run also saves it.
    name: str | None

    @classmethod
    def of(cls, plot: Figure | Axes, caption: str, name: str | None = None) -> Picture:
        """Draw a plot, and close it."""
        figure, drawn = plot.get_figure() if isinstance(plot, Axes) else plot, io.StringIO()
        assert isinstance(figure, Figure)
        for layer in (layer for ax in figure.axes for layer in ax.collections if layer.get_rasterized()):
            layer.set_antialiased(False)  # soft edges would make the image several times as large
        # Laid out here, once. To find its own bounds, savefig would rasterise every layer twice.
        if engine := figure.get_layout_engine():
            engine.execute(figure)
        figure.set_layout_engine(None)
        bounds = figure.get_tightbbox().padded(0.08)
        with plt.rc_context({"svg.fonttype": "none", "svg.hashsalt": "simvi_mo"}):
            blank = dict.fromkeys(["Date", "Creator", "Format", "Type"])
            figure.savefig(drawn, format="svg", dpi=_MAIN_DPI if name else _DPI, bbox_inches=bounds, metadata=blank)
        plt.close(figure)
        return cls(drawn.getvalue(), caption, name)

    @cached_property
    def address(self) -> str:
        """A data URL. It has no double quote or bracket, so it cannot end its attribute."""
        return "data:image/svg+xml;charset=utf-8," + quote(self.svg, safe="/+=:;,() ")

    @property
    def size(self) -> list[int]:
        """The width and height on a screen."""
        return [round(float(points) * _PIXELS_PER_POINT) for points in re.findall(r'"([\d.]+)pt"', self.svg[:1000])]


@dataclass(eq=False)
class Table:
    """The index is left out. A column ``call`` is spelt out, and marks doubtful rows."""

    frame: pd.DataFrame
    caption: str
    #: Where all of its rows and columns are.
    whole: str = ""
    #: The columns of names that the search finds, the outcome that they belong to, and the caption of a name's rows.
    keys: Collection[str] = ()
    outcome: str | None = None
    lookup_caption: str = ""
    #: The columns by which rows can be chosen.
    filters: Collection[str] = ()
    #: Whether it has a row for each of the outcome's features, or for each in each cell type.
    lists_features: bool = False
    lists_types: bool = False

    def pack(self, blobs: Blobs, room: float) -> Packed:
        """If the rows take more than `room` bytes, the last are left out. A list of features is always whole."""
        frame, n_blobs, size = self.frame, len(blobs.numbers), blobs.size
        if "call" in frame:
            frame = frame.assign(call=frame["call"].map({call: look.words for call, look in CALLS.items()}))
        while True:
            columns = [self._column(blobs, str(name), column) for name, column in frame.items()]
            if self.lists_features or blobs.size - size <= room:
                break
            frame = frame.head(int(0.9 * len(frame) * room / (blobs.size - size)))
            blobs.keep_first(n_blobs)
        cut = f"Only the first {len(frame):,} of {len(self.frame):,} rows fit this file. " * (
            len(frame) < len(self.frame)
        )
        texts = {"whole": cut + self.whole, "lookup_caption": f"{self.lookup_caption} {cut and cut + self.whole}"}
        shared = {name: getattr(self, name) for name in ("caption", "outcome", "lists_features", "lists_types")}
        return shared | texts | {"columns": columns, "n_rows": len(frame)}

    def _column(self, blobs: Blobs, name: str, column: pd.Series) -> Packed:
        # A name with a space is a header already, and may hold the user's words.
        header = _HEADERS.get(name, name if " " in name else name.replace("_", " "))
        roles = {"name": name, "header": header, "key": name in self.keys, "filter": name in self.filters}
        return roles | blobs.add_column(column.astype(object) if name in self.keys else column)


Block: TypeAlias = str | Heading | Picture | Table


@dataclass
class Section:
    title: str
    blocks: list[Block]
