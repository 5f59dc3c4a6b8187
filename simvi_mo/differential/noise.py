"""Notice groups that were cut from the noise of the very matrix that is tested.

Clustering always finds groups. Where there are none, it cuts along the leading components of the noise, and the
features that load on those seem to differ. A real axis shows in each half of the features; an axis of noise does not.
"""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse, stats

from simvi_mo._utils.multiple_testing import adjust_pvalues
from simvi_mo._utils.streaming import row_blocks
from simvi_mo.differential.contrast import orthonormal

#: Groups lie along an embedding if it explains this share of their variance, beyond chance.
MIN_SHARE = 0.05
#: Two halves agree if they correlate this many times as much as overlap by chance allows. Noise reaches 1.2.
MIN_AGREEMENT = 1.5
_BULK = 0.7  # the quantile of the squared scores that measures their width
_OUTSTANDING_SHARE = 0.002
_MIN_FEATURES, _FITTED_CELLS = 100, 20_000


def could_be_noise(scores: np.ndarray, spread: np.ndarray, n_cells: int) -> bool:
    """Tell whether the scores are as a cut through noise leaves them: too wide, bounded, and with none standing out."""
    squares = scores[np.isfinite(scores)] ** 2
    if len(squares) < _MIN_FEATURES:
        return False
    edge = (1 + np.sqrt(n_cells / len(squares))) ** 2  # of the Marchenko–Pastur law
    widened = np.quantile(squares, _BULK) > 1.1 * stats.chi2.ppf(_BULK, 1)
    n_outstanding = (adjust_pvalues(2 * stats.norm.sf(np.abs(scores) / spread)) < 0.05).sum()
    return bool(widened and squares.mean() < 1.2 * edge and n_outstanding < 2 + _OUTSTANDING_SHARE * len(squares))


def cut_from_noise(
    matrix: Any, rows: np.ndarray, in_group: np.ndarray, *, covariates: np.ndarray, embedding: np.ndarray
) -> bool:
    """Tell whether the groups lie along `embedding` or the LSI, on an axis that the features' halves do not share."""
    known = orthonormal(np.column_stack([np.ones(len(rows)), covariates]))
    freedom = len(rows) - known.shape[1]
    labels = in_group - known @ (known.T @ in_group)

    def predict(columns: np.ndarray) -> tuple[np.ndarray, float]:
        basis = orthonormal(columns)
        basis = orthonormal(basis - known @ (known.T @ basis))
        return basis @ (basis.T @ labels), basis.shape[1] / freedom

    counts = sparse.vstack([abs(block).astype(np.float32) for _, block in row_blocks(matrix, rows, "Reading")], "csr")
    fits = [predict(columns) for columns in (_lsi(counts, 50), embedding) if columns.size]
    if max(fitted @ fitted / (labels @ labels) - chance for fitted, chance in fits) < MIN_SHARE:
        return False
    by_abundance = np.argsort(counts.getnnz(0), kind="stable")
    (first, chance), (second, _) = (predict(_lsi(counts[:, by_abundance[half::2]], 20)) for half in (0, 1))
    return bool(first @ second < MIN_AGREEMENT * np.sqrt(chance * (first @ first) * (second @ second)))


def null_spread(scores: np.ndarray, abundance: np.ndarray) -> np.ndarray:
    """Give the standard deviation, at least 1, of the bulk of the scores of features about as abundant as each.

    A cut through noise widens all scores, by an amount that depends on abundance. Strong markers stand out from that.
    """
    order = np.argsort(abundance, kind="stable")[: np.isfinite(abundance).sum()]
    window = pd.Series(scores[order] ** 2).rolling(max(_MIN_FEATURES // 2, len(order) // 15), 1, center=True)
    spread = np.ones(len(scores))
    spread[order] = np.sqrt(window.quantile(_BULK) / stats.chi2.ppf(_BULK, 1))
    return np.fmax(spread, 1)


def _lsi(counts: sparse.csr_matrix, most_components: int) -> np.ndarray:
    from simvi_mo._utils.decomposition import fit_lsi  # loads torch, which most comparisons never need

    n_components = max(min(most_components, min(counts.shape) // 10), 1)
    return fit_lsi(counts, n_components, seed=0, centre=True, max_cells=_FITTED_CELLS).scores
