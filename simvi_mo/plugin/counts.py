"""Tell counts, including fractional ambient-corrected ones, from values that were normalised."""

import numpy as np
from scipy import sparse

from simvi_mo._utils.arrays import chunks
from simvi_mo._utils.matrices import row_totals
from simvi_mo.errors import InputError

#: Shares of fewer values are too uncertain to refuse them by.
_ENOUGH_VALUES = 1000
#: Even the most abundant genes of deep spots have over ten times this share of single counts.
_FEW_SINGLE_COUNTS = 0.005
#: Several times the median count of the deepest panels, where it is above zero.
_MAX_TYPICAL_COUNT = 50
_AROUND_ONE = [(0.5, 1), (0.9, 1), (1, 1.15)]


class NotCountsError(InputError):
    """The core adds which layers do hold counts."""


def require_counts(values: sparse.csr_matrix) -> None:
    """Raise `InputError` unless `values` can be scored by a count likelihood.

    Parameters
    ----------
    values
        A CSR matrix of cells × features. Fractions pass if they look like counts after ambient correction.

    Examples
    --------
    >>> smo.plugin.require_counts(mdata["rna"].X)
    >>> try:
    ...     smo.plugin.require_counts(mdata["rna"].X.log1p())
    ... except smo.InputError as error:
    ...     print(error)
    The model needs raw counts, but the values look log-normalised.
    """
    if evidence := evidence_against_counts(values):
        raise NotCountsError(f"The model needs raw counts, but the values {evidence}.")


def evidence_against_counts(values: sparse.csr_matrix) -> str | None:
    if (values.data < 0).any():
        return "include negative ones, so they look scaled"
    if _whole(values.data):
        return None
    values = values[np.flatnonzero(np.diff(values.indptr))[:2000]]
    if _constant(row_totals(values)):
        return "add up to the same total in every cell, so they look normalised"
    could_be_logs = values.data.max() < 25
    if could_be_logs:
        unlogged = [values.expm1(), (values * np.log(2)).expm1()]
        if _short_tailed(values.data) or any(
            _whole(x.data) or _constant(row_totals(x)) or _rescaled(x) for x in unlogged
        ):
            return "look log-normalised"
    if _compressed(values):
        return "rise in shrinking steps, so they look like the logarithms, roots or arcsinh of counts"
    if _rescaled(values) or _larger_where_sparse(values):
        return "look normalised or log-normalised" if could_be_logs else "were divided by a size factor"
    if _larger_where_sparse(values.T.tocsr()):
        return "are largest in the rarest features, so they look scaled or weighted by TF-IDF"
    if values.nnz >= _ENOUGH_VALUES and np.mean(values.data <= 1) < _FEW_SINGLE_COUNTS:
        return "are fractions that are hardly ever 1 or less, so they look like TPM or intensities"
    return None


def doubt_about_counts(values: sparse.csr_matrix) -> str | None:
    """Say why values that `require_counts` accepts could as well be intensities."""
    if values.nnz < _ENOUGH_VALUES:
        return None
    filled = values.nnz / np.prod(values.shape)
    if _whole(values.data):
        # Counts that are ever zero are often small.
        scaled = filled < 0.9 and np.mean(values.data <= 3) < _FEW_SINGLE_COUNTS
        return (
            "are larger than counts of transcripts" if scaled or np.median(values.data) > _MAX_TYPICAL_COUNT else None
        )
    # Removing ambient counts leaves single counts just below one, and few values just above it.
    density = [np.mean((values.data > low) & (values.data <= high)) / np.log(high / low) for low, high in _AROUND_ONE]
    if filled > 0.3 and max(density[:2]) < 1.5 * density[2] + 1e-9:
        return "are fractions with no trace of whole counts"
    return None


def _compressed(values: sparse.csr_matrix) -> bool:
    """A cell's single counts share its smallest value. A concave transform puts the next at less than twice that."""
    starts, sizes = values.indptr[:-1], np.diff(values.indptr)
    smallest = np.minimum.reduceat(values.data, starts)
    tied = values.data == np.repeat(smallest, sizes)
    step = np.minimum.reduceat(np.where(tied, np.inf, values.data), starts) / smallest
    # Values that were rounded have ties too, but tiny steps.
    shrinks = (np.add.reduceat(tied, starts) > 1) & (step > 1.05) & (step < 1.99)
    return len(sizes) >= 25 and bool(shrinks.sum() > 0.4 * np.count_nonzero(np.isfinite(step)) + 5)


def _short_tailed(values: np.ndarray) -> bool:
    """Counts that are typically above one also reach far higher; their logarithms do not."""
    near_whole = np.mean(np.abs(values - np.maximum(values.round(), 1)) < 0.2) > 0.7
    median, top = np.quantile(values, [0.5, 0.999])
    return bool(len(values) >= 2000 and median > 1.3 and top < 3 * median and not near_whole)


def _rescaled(values: sparse.csr_matrix) -> bool:
    """Tell whether cells hold multiples of a unit of their own. Removing ambient counts cannot take it above one."""
    starts, sizes = values.indptr[:-1], np.diff(values.indptr)
    unit = np.minimum.reduceat(values.data, starts)
    multiples = values.data / np.repeat(np.maximum(unit, 1e-12), sizes)
    exact = np.maximum.reduceat(np.abs(multiples - multiples.round()), starts) < 0.02
    unit = unit[exact & (sizes >= 5) & (np.maximum.reduceat(multiples, starts) > 1.5)]
    enlarged = (unit > 1) & (np.abs(unit - unit.round()) > 0.01)
    return bool(len(unit) > max(0.1 * len(sizes), 5) and enlarged.mean() > 0.1)


def _larger_where_sparse(values: sparse.csr_matrix) -> bool:
    """Counts are larger in the rows that have more of them. Weighting the rows turns that around."""
    sizes = np.diff(values.indptr)
    if np.count_nonzero(sizes) < 25:
        return False
    typical = np.add.reduceat(np.log(values.data), values.indptr[:-1][sizes > 0]) / sizes[sizes > 0]
    # Values that never rise above one count may fall with depth, as more is taken for ambient.
    rising = np.quantile(typical, 0.95) > 0.05 and np.ptp(typical) and np.ptp(sizes[sizes > 0])
    return bool(rising and np.corrcoef(np.log(sizes[sizes > 0]), typical)[0, 1] < -0.6)


def _whole(values: np.ndarray) -> bool:
    parts = (values[part] for part in chunks(len(values), 2**17))  # short enough for the cache
    return all(np.abs(part - np.rint(part)).max() < 1e-2 for part in parts)


def _constant(totals: np.ndarray) -> bool:
    return len(totals) > 5 and bool(totals.std() < 1e-3 * totals.mean())
