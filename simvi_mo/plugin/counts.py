"""Tell counts, including fractional ambient-corrected ones, from values that were normalised."""

import numpy as np
from scipy import sparse

from simvi_mo.errors import InputError
from simvi_mo.plugin.matrices import row_totals


class NotCountsError(InputError):
    """The core adds which layers do hold counts."""


def require_counts(values: sparse.csr_matrix) -> None:
    """Raise `InputError` unless `values` can be scored by a count likelihood."""
    if evidence := evidence_against_counts(values):
        raise NotCountsError(f"The likelihood needs raw counts, but the values {evidence}.")


def evidence_against_counts(values: sparse.csr_matrix) -> str | None:
    if (values.data < 0).any():
        return "include negative ones, so they look scaled"
    if _whole(values.data):
        return None
    values = values[np.flatnonzero(np.diff(values.indptr))[:2000]]
    if _constant(row_totals(values)):
        return "add up to the same total in every cell, so they look normalised"
    if values.data.max() < 25:
        unlogged = [values.expm1(), (values * np.log(2)).expm1()]
        short_tail = np.quantile(values.data, 0.999) < 3.5 * np.median(values.data)
        near_whole = np.mean(np.abs(values.data - np.maximum(values.data.round(), 1)) < 0.2) > 0.7
        if (short_tail and not near_whole) or any(_whole(x.data) or _constant(row_totals(x)) for x in unlogged):
            return "look log-normalised"
    # Dividing by a size factor leaves a cell's single counts tied, at a value that differs between cells.
    lowest = np.minimum.reduceat(values.data, values.indptr[:-1])
    tied = values.data == np.repeat(lowest, np.diff(values.indptr))
    if tied.sum() > 3 * len(lowest) and lowest.std() > 0.1 * lowest.mean() and lowest.max() > 1 and not _whole(lowest):
        return "were divided by a size factor, so they look normalised"
    return None


def _whole(values: np.ndarray) -> bool:
    return bool(np.abs(values - values.round()).max(initial=0) < 1e-2)


def _constant(totals: np.ndarray) -> bool:
    return len(totals) > 5 and bool(totals.std() < 1e-3 * totals.mean())
