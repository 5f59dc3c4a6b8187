"""Features that differ between two groups of cells."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse, stats

from simvi_mo.arrays import indicator, subsample
from simvi_mo.data.access import Data, categories, obs_column, pick_modality, rows_in
from simvi_mo.errors import InputError, not_found
from simvi_mo.progress import logger
from simvi_mo.regulatory.contrast import TooFewError, contrast, curve_basis, row_blocks
from simvi_mo.regulatory.identity import follow_surroundings
from simvi_mo.regulatory.pseudobulk import pseudobulk_pvalues, pseudobulk_units
from simvi_mo.slots import Slots
from simvi_mo.stats import adjust_pvalues
from simvi_mo.tl.inputs import Selection, as_list, has_label, select_cells, stored_matrix, unlike_counts

METHODS = ("score", "t-test", "wilcoxon")
MIN_CELLS = 3
MAX_LEVELS = 500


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
        Obs columns to adjust for. Text, categories and booleans are levels; numbers get a slope.
    sample_key
        The obs column of biological replicates. Each sample's cells are then summed (pseudobulk), and a difference
        must hold across samples.
    adjust_identity
        Whether to compare cells of the same intrinsic state, which needs a fit. By default this is done when the
        labels follow the cells' surroundings, as states and niches do, and not for labels such as cell types.
    method
        ``"score"``, or one of the unadjusted tests of ``scanpy.tl.rank_genes_groups``; the paper uses ``"t-test"``.
    layer
        By default ``layers["counts"]`` if there is one, and else ``"X"``.
    fit_key
        The `key_added` of the fit.

    Returns
    -------
    By feature, in the data's order: ``log2fc``, ``pval``, ``qval``, ``score`` and, for the default method, the adjusted
    ``mean_group`` and ``mean_reference``. A feature that does not vary among the cells has NaN for the test. ``attrs``
    holds the numbers of cells and ``adjusted_for``.
    """
    if method not in METHODS:
        raise not_found(method, "the methods", METHODS)
    covariates = as_list(() if covariates is None else covariates)
    if method != "score" and (covariates or sample_key or adjust_identity):
        raise InputError(
            f"method={method!r} cannot adjust for anything. Use the default method, or drop those options."
        )
    matrix, rows = stored_matrix(data, modality, layer), rows_in(data, modality)
    labels = categories(data, groupby)
    eligible = select_cells(data, cells) & (labels.codes >= 0) & (rows >= 0)
    in_group = has_label(labels, group, groupby)
    in_reference = ~in_group if reference is None else has_label(labels, reference, groupby)
    if (in_group & in_reference).any():
        raise InputError(f"The group {group!r} and the reference {reference!r} overlap. Give different labels.")

    terms = {key: _covariate(data, key) for key in covariates}
    if method == "score" and adjust_identity is not False:
        terms |= _identity_terms(data, groupby, labels.codes, eligible, fit_key, forced=bool(adjust_identity))
    design = np.column_stack([np.empty((data.n_obs, 0)), *terms.values()])
    samples = categories(data, sample_key).codes.astype(int)
    complete = np.isfinite(design).all(1) & (samples >= 0)
    eligible &= in_group | in_reference
    if n_incomplete := int((eligible & ~complete).sum()):
        logger.warning(f"Left out {n_incomplete:,} cells that lack a covariate or a sample.")
    used = np.flatnonzero(eligible & complete)

    transformed = unlike_counts(matrix)
    if transformed and "log" in transformed:
        matrix = sparse.csr_matrix(matrix[:]).expm1()
    depth = _depths(matrix, rows[used], by_detection=bool(transformed))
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
    if method == "score":
        # Comparing shares of the total fails if values saturate with depth, as binary ones do. Comparing cells of equal
        # depth fails if one group was sequenced less, as its deepest kinds of cell then meet the other's shallowest.
        depth_curve = curve_basis(np.log(depth), 4 if len(used) >= 100 else 2)
        tables = [
            _score_test(matrix, rows[used], in_group, columns, exposure, samples[used] if sample_key else None)
            for columns in (design[used], np.column_stack([design[used], depth_curve]))
        ]
        table = _weaker(*tables)
        if negative:
            table["log2fc"] = np.nan
    else:
        table = _scanpy_test(matrix, rows[used], in_group, exposure, method, take_logs=not negative)
    table.insert(2, "qval", adjust_pvalues(table["pval"]))
    table.index = pick_modality(data, modality).var_names.copy()
    table.attrs = {"n_group": n_group, "n_reference": n_reference, "adjusted_for": ["depth", *terms]}
    return table


def _covariate(data: Data, key: str) -> np.ndarray:
    column = obs_column(data, key)
    if column.dtype.kind in "iuf":
        values = column.to_numpy(np.float64, na_value=np.nan)
        return (values - column[np.isfinite(values)].mean())[:, None]
    codes = categories(data, key).codes
    if codes.max() >= MAX_LEVELS:
        raise InputError(
            f"obs[{key!r}] has over {MAX_LEVELS} levels. If it holds numbers, convert it with astype(float)."
        )
    return np.where(codes[:, None] >= 0, indicator(codes).toarray(), np.nan)


def _identity_terms(
    data: Data, groupby: str, labels: np.ndarray, eligible: np.ndarray, fit_key: str | None, *, forced: bool
) -> dict[str, np.ndarray]:
    """Give what each cell is, unless that is what the labels describe.

    A spatial effect reads a cell's own counts only through its intrinsic state. Given that state, labels made from
    effects depend on the neighbours alone, so testing the cell's counts does not use them twice.
    """
    record = data.uns.get(groupby)
    made_by_states = isinstance(record, dict) and record.get("tool") == "states"
    if not (forced or fit_key or made_by_states or Slots().record in data.uns):
        return {}
    from simvi_mo.annotation import read_annotation

    fitted = read_annotation(data, fit_key)
    groups = fitted.cells["group"].to_numpy()
    identity = np.column_stack([fitted.intrinsic, indicator(pd.factorize(fitted.cells["batch"])[0]).toarray()])
    if not (forced or made_by_states):
        placed = eligible & np.isfinite(identity).all(1) & np.isfinite(fitted.treatment).all(1)
        placed = subsample(np.flatnonzero(placed), 50_000, seed=0)
        if groupby == fitted.params.get("labels_key") or len(np.unique(labels[placed])) < 2:
            return {}
        if not follow_surroundings(labels[placed], identity[placed], groups[placed], fitted.treatment[placed]):
            return {}
    logger.info(f"obs[{groupby!r}] is compared between cells of the same intrinsic state.")
    return {"identity": np.column_stack([identity, indicator(groups).toarray()])}


def _depths(matrix: Any, rows: np.ndarray, *, by_detection: bool) -> np.ndarray:
    """Give total counts or, for values that were transformed, the number of detected features."""
    depths = np.zeros(len(rows))
    for part, block in row_blocks(matrix, rows, "Summing"):
        depths[part] = np.asarray((block != 0 if by_detection else block).sum(1)).ravel()
    return depths


def _score_test(
    matrix: Any, rows: np.ndarray, in_group: np.ndarray, design: np.ndarray, exposure: np.ndarray, samples: Any
) -> pd.DataFrame:
    units = None
    if samples is not None:
        units, pairing = pseudobulk_units(samples, in_group)
        design = np.column_stack([design, pairing])
    result = contrast(matrix, rows, in_group, design, exposure=exposure, units=units)
    pvalues = 2 * stats.t.sf(np.abs(result.score), result.degrees_of_freedom)
    if units is not None:
        # A few samples can agree by luck, but cannot be surer than their cells.
        pvalues = np.maximum(pvalues, pseudobulk_pvalues(result, units, in_group, design, exposure))
    means = {"mean_group": result.mean_group, "mean_reference": result.mean_reference}
    return pd.DataFrame({"log2fc": result.log2_ratio(), "pval": pvalues, "score": result.score, **means})


def _weaker(first: pd.DataFrame, second: pd.DataFrame) -> pd.DataFrame:
    """Give each feature's less significant result, and no difference if the two point opposite ways."""
    table = first.mask((second["pval"] > first["pval"]) | second["pval"].isna(), second, axis=0)
    table.loc[first["score"] * second["score"] < 0, ["pval", "score"]] = 1.0, 0.0
    return table


def _scanpy_test(
    matrix: Any, rows: np.ndarray, in_group: np.ndarray, exposure: np.ndarray, method: str, *, take_logs: bool
) -> pd.DataFrame:
    import scanpy as sc

    blocks = (sparse.diags(1 / exposure[part]) @ block for part, block in row_blocks(matrix, rows, "Normalising"))
    values = sparse.vstack([(block.log1p() if take_logs else block).astype(np.float32) for block in blocks], "csr")
    adata = AnnData(values)
    adata.obs["side"] = pd.Categorical(np.where(in_group, "group", "reference"))
    sc.tl.rank_genes_groups(adata, "side", groups=["group"], reference="reference", method=method)
    table = sc.get.rank_genes_groups_df(adata, "group").set_index("names").loc[adata.var_names]
    table = table.rename(columns={"logfoldchanges": "log2fc", "pvals": "pval", "scores": "score"})
    return table[["log2fc", "pval", "score"]].astype(float)
