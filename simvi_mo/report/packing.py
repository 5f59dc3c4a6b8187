"""Arrays and columns as compressed text, which assets/data.js unpacks when they are first needed."""

from __future__ import annotations

import base64
import json
import zlib
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

#: What the page is given in place of a packed array or column.
Packed: TypeAlias = dict[str, Any]


class Blobs:
    """Equal arrays, such as the names of an outcome's features in each of its tables, are held once."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}
        self.size = 0

    def add(self, values: np.ndarray | list[Any]) -> Packed:
        kind = "json" if isinstance(values, list) else values.dtype.name
        raw = json.dumps(values, separators=(",", ":")).encode() if isinstance(values, list) else values.tobytes()
        # A fast level, as a page has thousands of these.
        text = base64.b64encode(zlib.compress(raw, 4)).decode()
        self.size += 0 if text in self.numbers else len(text)
        return {"id": self.numbers.setdefault(text, len(self.numbers)), "type": kind}

    def keep_first(self, count: int) -> None:
        self.numbers = dict(list(self.numbers.items())[:count])
        self.size = sum(map(len, self.numbers))

    def add_column(self, column: pd.Series) -> Packed:
        """Give the sorted distinct values and each row's number among them. A gap has the number after the last."""
        numeric = column.dtype.kind in "iuf"
        if column.dtype.kind == "f":
            column = pd.Series(_three_digits(column.to_numpy(np.float64, na_value=np.nan)))
        elif not numeric and column.dtype != "category":
            column = column.astype(str).where(column.notna() & (column != ""))
        codes, values = pd.factorize(column, sort=True)
        levels = [float(f"{value:.3g}") for value in values] if column.dtype.kind == "f" else values.tolist()
        codes = np.where(codes < 0, len(levels), codes).astype(np.min_scalar_type(len(levels)))
        levels = levels if numeric else list(map(str, levels))
        return {"numeric": numeric, "levels": self.add(levels), "codes": self.add(codes)}


def _three_digits(values: np.ndarray) -> np.ndarray:
    values = values.clip(-1e300, 1e300)
    step = 10 ** (np.floor(np.log10(np.abs(values).clip(1e-300))) - 2)
    return np.round(values / step) * step + 0.0  # adding zero drops the sign of -0
