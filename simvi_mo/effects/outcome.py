"""Outcomes as a stream of chunks, so that memory does not grow with cells × features."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from scipy import sparse

from simvi_mo._utils.additive import AdditiveScale
from simvi_mo._utils.arrays import inverse_map
from simvi_mo._utils.matrices import Matrix, dense, row_range
from simvi_mo._utils.streaming import row_slices, stored_per_row
from simvi_mo.errors import InputError

#: Cell numbers, and their values.
Chunk: TypeAlias = tuple[np.ndarray, Matrix]


@dataclass
class Outcome:
    """Cells × features, less `centre` and over `scale`, and NaN where unmeasured."""

    features: pd.Index
    #: Marks the cells that have any value.
    measured: np.ndarray
    #: Yields the given columns for the given cells in rising order or, with None, all measured ones; perhaps for more.
    stream: Callable[[np.ndarray, np.ndarray | None], Iterator[Chunk]]
    centre: np.ndarray | float = 0.0
    scale: np.ndarray | float = 1.0
    #: For counts and intensities, which can spill from cell to cell.
    additive: AdditiveScale | None = None
    #: What this was narrowed from, so that rates of spill-over do not depend on which features are tested.
    whole: Outcome | None = None

    @classmethod
    def of(cls, values: Any, features: pd.Index | None = None) -> Outcome:
        """Wrap a DataFrame, an array or a sparse matrix that is in memory."""
        if isinstance(values, pd.Series | pd.DataFrame):
            values = pd.DataFrame(values)
            features = values.columns
            if text := [name for name, dtype in values.dtypes.items() if dtype.kind not in "biuf"]:
                raise InputError(f"The outcome's columns {text[:3]} are not numeric. Drop them, or use pd.get_dummies.")
            values = values.to_numpy(np.float64, na_value=np.nan)
        values = np.ma.filled(values.astype(np.float64), np.nan) if np.ma.isMaskedArray(values) else values
        values = sparse.csr_matrix(values) if sparse.issparse(values) else np.asarray(values)
        values = values[:, None] if values.ndim == 1 else values
        if values.ndim != 2 or values.dtype.kind not in "biuf" or 0 in values.shape:
            raise InputError(
                f"The outcome holds {values.dtype} in shape {values.shape}. Give numbers, cells × features."
            )
        features = pd.RangeIndex(values.shape[1]) if features is None else features
        if features.has_duplicates:
            raise InputError(f"The outcome's column {features[features.duplicated()][0]!r} repeats. Rename one.")
        measured, centre, scale = _survey(values)

        def stream(columns: np.ndarray, _: np.ndarray | None) -> Iterator[Chunk]:
            per_row = len(columns) * values.size / values.shape[0] / values.shape[1]
            for rows in row_slices(values.shape[0], per_row + 1):
                part = take_columns(row_range(values, rows), columns)
                if isinstance(part, np.ndarray):
                    part = (part - centre[columns]) / scale[columns]
                yield np.arange(rows.start, rows.stop), part.astype(np.float32, copy=False)

        return cls(features, measured, stream, centre, scale)

    def placed(self, rows: np.ndarray) -> Outcome:
        """Renumber the cells: cell i is this outcome's row ``rows[i]``, or unmeasured for -1."""
        cell_of_row = inverse_map(rows, len(self.measured))

        def stream(columns: np.ndarray, wanted: np.ndarray | None) -> Iterator[Chunk]:
            needed = np.sort(rows if wanted is None else rows[wanted])
            needed = needed[needed >= 0]
            # Picking rows costs more than reading runs of them.
            for own_rows, values in self.stream(columns, needed if 2 * len(needed) < len(self.measured) else None):
                cells = cell_of_row[own_rows]
                yield (cells, values) if (cells >= 0).all() else (cells[cells >= 0], values[cells >= 0])

        measured, additive = np.append(self.measured, False)[rows], self.additive and self.additive[rows]
        return replace(
            self, measured=measured, stream=stream, additive=additive, whole=self.whole and self.whole.placed(rows)
        )

    def narrowed(self, columns: np.ndarray) -> Outcome:
        centre, scale = (np.broadcast_to(each, len(self.features))[columns] for each in (self.centre, self.scale))
        return Outcome(
            self.features[columns],
            self.measured,
            lambda some, wanted: self.stream(columns[some], wanted),
            centre,
            scale,
            self.additive,
            self.whole or self,
        )

    def load(self) -> np.ndarray:
        """Give all values in their own units. Meant for a few features."""
        loaded = np.full((len(self.measured), len(self.features)), np.nan)
        for cells, values in self.stream(np.arange(len(self.features)), None):
            loaded[cells] = dense(values) * self.scale + self.centre
        loaded[~self.measured] = np.nan
        return loaded


def take_columns(values: Matrix, columns: np.ndarray) -> Matrix:
    if not (np.diff(columns) == 1).all():
        return values[:, columns]
    return values if len(columns) == values.shape[1] else values[:, columns[0] : columns[-1] + 1]


def _survey(values: Matrix) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find the measured rows, and a centre and scale that keep any unit and offset accurate in float32."""
    n_rows, n_columns = values.shape
    measured, total, count = np.ones(n_rows, bool), np.zeros(n_columns), np.zeros(n_columns)
    low, high = np.full(n_columns, np.inf), np.full(n_columns, -np.inf)
    for rows in row_slices(n_rows, stored_per_row(values)):
        part = values[rows].astype(np.float64) if isinstance(values, np.ndarray) else values[rows].data
        if np.isinf(part).any():
            raise InputError("The outcome holds infinite values. Replace them, with NaN if they are unmeasured.")
        if isinstance(values, np.ndarray):
            known = ~np.isnan(part)
            measured[rows], total, count = known.any(1), total + np.nansum(part, 0), count + known.sum(0)
            low, high = np.fmin(low, np.fmin.reduce(part)), np.fmax(high, np.fmax.reduce(part))
    return measured, np.where(high == low, low, total / np.maximum(count, 1)), np.where(high > low, high - low, 1.0)
