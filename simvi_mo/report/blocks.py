"""The pieces of a page: pictures, tables and headings. Plain text is a paragraph."""

from __future__ import annotations

import base64
import io
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from simvi_mo.pl.style import CALLS, DOUBTFUL

MAX_ROWS = 300
_DPI, _SCREEN_DPI = 140, 94
_HEADERS = {
    "r2_spatial": "spatial R²", "r2_intrinsic": "intrinsic R²", "pval": "p", "qval": "q", "log2fc": "log₂ fold change",
    "log2_enrichment": "log₂ enrichment", "n_peaks": "peaks",
}  # fmt: skip


@dataclass
class Heading:
    heading: str


@dataclass
class Picture:
    image: str
    width: int
    caption: str

    @classmethod
    def of(cls, plot: Figure | Axes, caption: str) -> Picture:
        """Encode a plot, and close it."""
        figure, encoded = plot.get_figure() if isinstance(plot, Axes) else plot, io.BytesIO()
        assert isinstance(figure, Figure)
        # Lossy, as dense tissue is noise that PNG cannot shrink.
        figure.savefig(encoded, format="webp", dpi=_DPI, bbox_inches="tight", pil_kwargs={"quality": 88, "method": 2})
        plt.close(figure)
        width = round(plt.imread(io.BytesIO(encoded.getvalue()), "webp").shape[1] * _SCREEN_DPI / _DPI)
        return cls(base64.b64encode(encoded.getvalue()).decode(), width, caption)


@dataclass
class Row:
    #: Each cell's text and, for sorting, its number or None.
    cells: list[tuple[str, float | None]]
    doubtful: bool


@dataclass
class Table:
    columns: list[str]
    numeric: list[bool]
    rows: list[Row]
    caption: str

    @classmethod
    def of(cls, frame: pd.DataFrame, caption: str) -> Table:
        """Take the first rows, without the index. A column ``call`` is spelt out, and marks doubtful rows."""
        if len(frame) > MAX_ROWS:
            caption += f" The first {MAX_ROWS} of {len(frame):,} rows are shown."
        frame = frame.head(MAX_ROWS)
        doubtful = np.zeros(len(frame), bool)
        if "call" in frame:
            doubtful = frame["call"].isin(DOUBTFUL).to_numpy()
            frame = frame.assign(call=[CALLS[call].words for call in frame["call"]])
        numeric = [dtype.kind in "iuf" for dtype in frame.dtypes]
        rows = [
            Row([_cell(value, is_number) for value, is_number in zip(values, numeric, strict=True)], marked)
            for values, marked in zip(frame.itertuples(index=False), doubtful, strict=True)
        ]
        return cls([_HEADERS.get(name, str(name).replace("_", " ")) for name in frame], numeric, rows, caption)


Block: TypeAlias = str | Heading | Picture | Table


@dataclass
class Section:
    title: str
    blocks: list[Block]


def _cell(value: Any, is_number: bool) -> tuple[str, float | None]:
    if pd.isna(value):
        return "", None
    if not is_number:
        return str(value), None
    text = f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.1e}" if 0 < abs(value) < 1e-3 else f"{value:.3g}"
    return text, float(np.clip(float(value), -1e308, 1e308))
