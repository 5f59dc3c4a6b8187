"""Compare how often motifs occur in two sets of peaks, at equal GC content, accessibility and length."""

import numpy as np
import pandas as pd
from scipy import stats

from simvi_mo.differential.contrast import TooFewError, contrast, curve_basis
from simvi_mo.regulatory.matches import MotifMatches
from simvi_mo.regulatory.motifs import family_leaders

MIN_PEAKS = 5


def enrichment(
    matches: MotifMatches, chosen: np.ndarray, others: np.ndarray, totals: np.ndarray, *, two_sided: bool
) -> pd.DataFrame:
    """Test the peaks marked in `chosen` against those marked in `others`; `totals` has each peak's counts."""
    gc, length = matches.peaks["gc"].to_numpy(), matches.peaks["length"].to_numpy()
    rows = np.flatnonzero((chosen | others) & (length > 0))
    in_set = chosen[rows]
    n_chosen, n_others = int(in_set.sum()), int((~in_set).sum())
    if min(n_chosen, n_others) < MIN_PEAKS:
        raise TooFewError(
            f"Motif enrichment needs {MIN_PEAKS} or more peaks with a sequence on each side, but has {n_chosen} to "
            f"test and {n_others} other ones to compare with. Choose more peaks, and keep the rest in the data."
        )
    log_length = np.log(length[rows])
    gc_curve = curve_basis(gc[rows], 4 if len(rows) < 500 else 7)
    covariates = [gc_curve, curve_basis(np.log1p(totals[rows]), 3), curve_basis(log_length, 3)]
    if log_length.std() > 0.05:  # sites accrue with length at a rate that depends on GC
        covariates.append(gc_curve * (log_length - log_length.mean())[:, None])
    result = contrast(matches.hits, rows, in_set, np.column_stack(covariates))

    score = np.nan_to_num(result.score)
    pvalues = stats.t.sf(np.abs(score) if two_sided else score, result.degrees_of_freedom) * (1 + two_sided)
    pvalues[np.isnan(result.score)] = 1
    ranking = np.lexsort((-np.abs(score), pvalues))
    leaders = family_leaders(matches.similarity, ranking)
    leads = leaders == np.arange(len(leaders))
    table = pd.DataFrame(
        {
            "name": matches.motifs["name"],
            "log2_enrichment": result.log2_ratio(),
            "pval": pvalues,
            "qval": _qvalues_by_family(pvalues, ranking, leads),
            "score": score,
            "n_peaks": np.asarray(matches.hits[rows[in_set]].sum(0)).ravel(),
            "share": np.clip(result.mean_group, 0, 1),
            "share_background": np.clip(result.mean_reference, 0, 1),
            "family": matches.motifs.index[leaders],
            "leads_family": leads,
            "short": matches.motifs["short"],
        }
    ).iloc[ranking]
    table.attrs = {"n_peaks": n_chosen, "n_background": n_others, "n_skipped": int((chosen | others).sum()) - len(rows)}
    return table


def _qvalues_by_family(pvalues: np.ndarray, ranking: np.ndarray, leads: np.ndarray) -> np.ndarray:
    """Give Benjamini–Hochberg q-values in which a family is one discovery.

    Counted one by one, the dozens of copies of a motif would carry each other over the line on one lucky draw.
    """
    bounds = pvalues[ranking] * len(pvalues) / np.cumsum(leads[ranking])
    qvalues = np.empty(len(pvalues))
    qvalues[ranking] = np.minimum.accumulate(bounds[::-1])[::-1].clip(max=1)
    return qvalues
