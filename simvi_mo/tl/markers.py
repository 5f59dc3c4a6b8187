"""Features that differ between two groups of cells."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from simvi_mo._utils.lookup import has_label
from simvi_mo._utils.multiple_testing import adjust_pvalues
from simvi_mo._utils.progress import logger
from simvi_mo._utils.streaming import row_blocks
from simvi_mo.data.access import Data, categories, rows_in
from simvi_mo.data.covariates import Labels, Numbers
from simvi_mo.data.features import is_control
from simvi_mo.data.spatialdata import takes_spatialdata
from simvi_mo.differential.contrast import TooFewError
from simvi_mo.differential.score_test import Comparison, score_test
from simvi_mo.errors import InputError, not_found
from simvi_mo.tl.adjustment import differential_covariates, fit_behind, identity_terms, stored_embeddings
from simvi_mo.tl.inputs import Selection, select_cells, stored_matrix, unlike_counts

METHODS = ("score", "t-test", "wilcoxon")
MIN_CELLS = 3


@takes_spatialdata
def differential(
    data: Data,
    modality: str | None = None,
    *,
    groupby: str,
    group: Any,
    reference: Any = None,
    cells: Selection | None = None,
    covariates: str | Sequence[str] = (),
    sample_key: str | None = None,
    adjust_identity: bool | None = None,
    check_noise: bool = True,
    method: Literal["score", "t-test", "wilcoxon"] = "score",
    layer: str | None = None,
    fit_key: str | None = None,
) -> pd.DataFrame:
    """Test each feature for a difference between a group of cells and a reference, at equal depth.

    Parameters
    ----------
    data
        A MuData or AnnData, fitted or not. It is not changed.
    modality
        The modality whose features are tested; optional for an AnnData.
    groupby, group, reference
        An obs column, and the label or labels of each side. The reference defaults to all other labelled cells.
    cells
        Compare only these: names, a mask, or a dict such as ``{"cell_type": "tumour"}``.
    covariates
        obs columns and obsm slots to adjust for. As in `spatial_effects`, whole numbers with at most 30 values are
        labels, like text, categories and booleans. Other numbers, and obsm slots, get a slope.
    sample_key
        The obs column of biological replicates. Each sample's cells are then summed (pseudobulk), and a difference
        must hold across samples.
    adjust_identity
        Whether to compare cells of the same intrinsic state, which needs a fit. By default this is done when the
        labels follow the cells' surroundings, as states and niches do, and not for labels such as cell types.
    check_noise
        Whether to look for signs that the labels were clustered from noise in this very matrix, and then to call only
        features that stand out from the rest. Turn it off for labels that do not come from these values.
    method
        ``"score"``, or one of the unadjusted tests of ``scanpy.tl.rank_genes_groups``; the paper uses ``"t-test"``.
    layer
        By default the fit's layer, else ``"counts"``, else ``"X"``.
    fit_key
        The `key_added` of the fit. By default, the fit that the states came from, or else the unnamed or only one.

    Returns
    -------
    A DataFrame with a row per feature other than controls, indexed by its name, in the data's order. A feature that
    does not vary among the cells has NaN for the score test.

    ``log2fc`` : float
        The log2 fold change of the group over the reference. The score test adds 0.5 over the effective number of
        cells to each mean, and gives NaN if the matrix has negative values.
    ``pval`` : float
        Two-sided.
    ``qval`` : float
        Benjamini–Hochberg, over the features.
    ``score`` : float
        A t statistic, or z for ``"wilcoxon"``; positive where the group is higher.
    ``mean_group``, ``mean_reference`` : float
        Of the score test only: the adjusted means, in counts per cell of mean depth. Other values than counts keep
        their unit, but log-normalised ones are first taken back by ``expm1``.
    ``attrs["n_group"]``, ``attrs["n_reference"]`` : int
        The cells compared on each side.
    ``attrs["adjusted_for"]`` : list
        ``"depth"``, the covariates and, where they applied, ``"identity"`` and ``"noise"``.

    Examples
    --------
    >>> markers = smo.tl.differential(mdata, "rna", groupby="cell_type", group="macrophage", sample_key="patient")
    >>> list(markers)
    ['log2fc', 'pval', 'qval', 'score', 'mean_group', 'mean_reference']
    """
    if method not in METHODS:
        raise not_found(method, "the methods", METHODS)
    held_equal = differential_covariates(data, covariates)
    if method != "score" and (held_equal or sample_key or adjust_identity):
        raise InputError(
            f"method={method!r} cannot adjust for anything. Use the default method, or drop those options."
        )
    labels = categories(data, groupby)
    fit_key = fit_key or fit_behind(data, groupby)
    (matrix, var), rows = stored_matrix(data, modality, layer, fit_key), rows_in(data, modality)
    eligible = select_cells(data, cells) & (labels.codes >= 0) & (rows >= 0)
    in_group = has_label(labels, group, groupby)
    in_reference = ~in_group if reference is None else has_label(labels, reference, groupby)
    if (in_group & in_reference).any():
        raise InputError(f"The group {group!r} and the reference {reference!r} overlap. Give different labels.")

    samples = categories(data, sample_key).codes.astype(int)
    terms = {key: covariate.columns() for key, covariate in held_equal.items()}
    if method == "score" and adjust_identity is not False:
        terms |= identity_terms(data, groupby, eligible, samples, fit_key, forced=bool(adjust_identity))
    design = np.column_stack([np.empty((data.n_obs, 0)), *terms.values()])
    complete = np.isfinite(design).all(1) & (samples >= 0)
    eligible &= in_group | in_reference
    if n_incomplete := int((eligible & ~complete).sum()):
        logger.warning(f"Left out {n_incomplete:,} cells that lack a covariate or a sample.")
    used = np.flatnonzero(eligible & complete)

    transformed = unlike_counts(matrix)
    if transformed and "log-normalised" in transformed:
        matrix = sparse.csr_matrix(matrix[:]).expm1()
    total, n_detected = _depths(matrix, rows[used])
    depth = n_detected if transformed else total
    used, depth = used[depth > 0], depth[depth > 0]
    in_group = in_group[used]
    n_group, n_reference = int(in_group.sum()), int((~in_group).sum())
    if min(n_group, n_reference) < MIN_CELLS:
        raise TooFewError(
            f"The group {group!r} has {n_group} measured cells and its reference {n_reference}, but each needs "
            f"{MIN_CELLS}. Choose larger groups, or widen `cells`."
        )
    exposure = np.ones(len(used)) if transformed else depth / depth.mean()
    negative = bool(transformed and "negative" in transformed)
    replicates, binary = samples[used] if sample_key else None, np.array_equal(total, n_detected)
    comparison = Comparison(matrix, rows[used], in_group, depth, exposure, replicates, binary)
    adjusted_for = ["depth", *terms]
    if method == "score":
        embedding = stored_embeddings(data, modality, used) if check_noise and "identity" not in terms else None
        with _naming_numbered(held_equal):
            table, from_noise = score_test(comparison, design[used], embedding)
        if from_noise:
            logger.info(f"obs[{groupby!r}] looks clustered from noise, so only outstanding features are called.")
            adjusted_for.append("noise")
        if negative:
            table["log2fc"] = np.nan
    else:
        table = _scanpy_test(comparison, method, take_logs=not negative)
    table = table.set_axis(var.index.copy())[~is_control(var)].copy()
    table.insert(2, "qval", adjust_pvalues(table["pval"]))
    table.attrs = {"n_group": n_group, "n_reference": n_reference, "adjusted_for": adjusted_for}
    return table


@contextmanager
def _naming_numbered(covariates: dict[str, Labels | Numbers]) -> Iterator[None]:
    """Say how to get a slope, if labels such as the patients' ages leave nothing to compare."""
    try:
        yield
    except TooFewError as error:
        for name in (name for name, each in covariates.items() if isinstance(each, Labels) and each.numbered):
            raise TooFewError(
                f"{error} Each value of obs[{name!r}] counts as a label. For one slope, give '{name}:linear'."
            ) from error
        raise


def _depths(matrix: Any, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give each cell's total, and its number of detected features."""
    totals, n_detected = np.zeros((2, len(rows)))
    for part, block in row_blocks(matrix, rows, "Summing"):
        totals[part], n_detected[part] = np.asarray(block.sum(1)).ravel(), block.getnnz(1)
    return totals, n_detected


def _scanpy_test(comparison: Comparison, method: str, *, take_logs: bool) -> pd.DataFrame:
    import scanpy as sc

    from simvi_mo._utils.torch_defaults import torch_threads_kept

    matrix, rows, exposure = comparison.matrix, comparison.rows, comparison.exposure
    blocks = (sparse.diags(1 / exposure[part]) @ block for part, block in row_blocks(matrix, rows, "Normalising"))
    values = sparse.vstack([(block.log1p() if take_logs else block).astype(np.float32) for block in blocks], "csr")
    adata = AnnData(values)
    adata.obs["side"] = pd.Categorical(np.where(comparison.in_group, "group", "reference"))
    with torch_threads_kept():
        sc.tl.rank_genes_groups(adata, "side", groups=["group"], reference="reference", method=method)
    table = sc.get.rank_genes_groups_df(adata, "group").set_index("names").loc[adata.var_names]
    table = table.rename(columns={"logfoldchanges": "log2fc", "pvals": "pval", "scores": "score"})
    return table[["log2fc", "pval", "score"]].astype(float)
