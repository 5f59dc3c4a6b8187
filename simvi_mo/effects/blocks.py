"""Work through an outcome a few features at a time, each block dense and with every cell in it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from math import ceil
from typing import TypeVar

import numpy as np

from simvi_mo._utils.arrays import chunks
from simvi_mo._utils.matrices import dense
from simvi_mo._utils.products import LANES
from simvi_mo._utils.progress import progress
from simvi_mo._utils.threads import all_in_threads, in_threads
from simvi_mo.effects.outcome import Chunk, Outcome

Result = TypeVar("Result")
#: Stored values held from one reading of the outcome: about 0.6 GB if they are sparse.
_VALUES_PER_PANEL = 80_000_000
#: Values and features in one block. Narrow blocks waste their time on indices and calls, and wide ones on the cache.
_VALUES_PER_BLOCK, _MAX_WIDTH = 14_000_000, 256
#: A block of fewer values is mostly overhead, so none is made smaller merely to share the work out.
_LEAST_SHARED = 1_000_000
#: Values in all the blocks under way, each of which needs about ten working copies.
_VALUES_AT_ONCE = 64_000_000


def map_blocks(work: Callable[[np.ndarray], Result], outcome: Outcome, label: str) -> Iterator[tuple[slice, Result]]:
    """Yield each block's columns and what `work` gives for its values, which it may change. Blocks run in threads."""
    n_cells, n_features = len(outcome.measured), len(outcome.features)
    widest = int(np.clip(_VALUES_PER_BLOCK // n_cells // LANES * LANES, LANES, _MAX_WIDTH))
    # Equal blocks, in a number that two or four threads finish together.
    equal = max(n_features / (4 * ceil(n_features / (4 * widest))), _LEAST_SHARED / n_cells)
    width = min(widest, LANES * ceil(equal / LANES))
    most = max(_VALUES_AT_ONCE // (width * n_cells), 1)

    def run(panel: list[Chunk], columns: slice) -> Result:
        values = np.empty((n_cells, columns.stop - columns.start), np.float32)
        for cells, part in panel:
            values[cells] = dense(part[:, columns])
        return work(values)

    start = 0
    with progress(None, label, total=n_features) as bar:
        while start < n_features:
            panel = _read_panel(outcome, np.arange(start, n_features), width)
            blocks = list(chunks(panel[0][1].shape[1], width))
            for columns, result in zip(blocks, in_threads(partial(run, panel), blocks, most=most), strict=True):
                yield slice(start + columns.start, start + columns.stop), result
                bar.update(columns.stop - columns.start)
            start += blocks[-1].stop
            del panel


def _read_panel(outcome: Outcome, columns: np.ndarray, width: int) -> list[Chunk]:
    """Read as many of the first `columns` as fit, in whole blocks, going by how full the first cells are."""
    fits_dense = len(columns) * len(outcome.measured) <= _VALUES_PER_PANEL
    if not fits_dense:
        _, first = next(chunk for chunk in outcome.stream(columns, None) if len(chunk[0]))
        filled = np.ones(len(columns)) if isinstance(first, np.ndarray) else first.getnnz(0) / first.shape[0]
        n_fitting = int(np.searchsorted(filled.cumsum() * len(outcome.measured), _VALUES_PER_PANEL, "right"))
        columns = columns if n_fitting == len(columns) else columns[: max(n_fitting // width, 1) * width]
    panel = list(outcome.stream(columns, None))

    def by_columns(at: int) -> None:
        """Store a chunk so that a few columns are quick to take."""
        cells, part = panel[at]
        panel[at] = cells, dense(part) if fits_dense or isinstance(part, np.ndarray) else part.tocsc()

    all_in_threads(by_columns, range(len(panel)))
    return panel
