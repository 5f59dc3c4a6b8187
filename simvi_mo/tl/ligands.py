"""Ligand–receptor strength as the paper defines it, and its correlation with spatial effects."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy import stats

from simvi_mo._utils.files import PathLike
from simvi_mo._utils.progress import logger
from simvi_mo.data.access import Data, match_cells, pick_modality
from simvi_mo.data.slots import read_fit, read_graph
from simvi_mo.errors import InputError
from simvi_mo.tl.clusters import effect_blocks, effect_rows
from simvi_mo.tl.inputs import Selection, match_genes, modality_with

if TYPE_CHECKING:
    from simvi_mo.effects import Effects

_ROLES = ["ligand", "receptor"]
_SUFFIXES = ("", "_gene_symbol", "_symbol", "_gene")  # CellTalkDB's columns have the second


def ligand_receptor_strength(
    data: Data, pairs: pd.DataFrame | PathLike, *, modality: str | None = None, fit_key: str | None = None
) -> pd.DataFrame:
    """Add each cell's normalised receptor expression to the mean ligand expression of its neighbours.

    Parameters
    ----------
    data
        A fitted MuData or AnnData. The neighbours are those of the fit: the ten nearest by default. It is not changed.
    pairs
        A table, or a CSV or TSV file, with the columns ``ligand`` and ``receptor``, or CellTalkDB's. Names match in any
        case. Pairs with a gene that was not measured are skipped, and counted in ``attrs["n_skipped"]``.
    modality
        The modality of the genes. By default, the one that has most pairs.
    fit_key
        The `key_added` of the fit.

    Returns
    -------
    Cells × pairs, named ``"LIGAND->RECEPTOR"``. NaN for a cell that is unmeasured or has no measured neighbour.
    """
    from simvi_mo.tl.outcomes import modality_values

    read_fit(data, fit_key)
    listed = _read_pairs(pairs)
    if modality is None:
        modality = modality_with(data, listed.to_numpy().ravel())
    genes = pick_modality(data, modality).var_names
    known = listed.apply(match_genes, args=(genes,)).dropna()
    if known.empty:
        raise InputError(
            f"No pair (such as {listed.iloc[0].tolist()}) has both genes among the features (such as "
            f"{genes[:2].tolist()}). Use the same kind of gene names in both."
        )
    if n_skipped := len(listed) - len(known):
        logger.warning(f"Skipped {n_skipped:,} of {len(listed):,} pairs, as one of their genes was not measured.")
    known = known.drop_duplicates()
    values = modality_values(data, modality, list(pd.unique(known.to_numpy().ravel())), fit_key=fit_key)
    neighbours = (read_graph(data, fit_key) != 0).astype(np.float32)
    ligands = values[known["ligand"].unique()]
    n_measured = neighbours @ ligands.notna().to_numpy(np.float32)
    around = neighbours @ ligands.fillna(0).to_numpy() / np.where(n_measured > 0, n_measured, np.nan)
    strength = around[:, ligands.columns.get_indexer(known["ligand"])] + values[known["receptor"]].to_numpy()
    table = pd.DataFrame(strength, index=data.obs_names, columns=(known["ligand"] + "->" + known["receptor"]).tolist())
    table.attrs["n_skipped"] = n_skipped
    return table


def ligand_receptor_correlation(
    data: Data,
    effects: Effects,
    strength: pd.DataFrame,
    *,
    cells: Selection | None = None,
    features: list[str] | None = None,
) -> pd.DataFrame:
    """Give Spearman's correlation, across cells, of each pair's strength with each feature's spatial effect.

    There are no p-values: both sides are smooth in space and computed from the same neighbours.

    Parameters
    ----------
    data, effects, cells
        As in `states`.
    strength
        A result of `ligand_receptor_strength`.
    features
        By default, those with ``qval < 0.05``.

    Returns
    -------
    Pairs × features, over the cells that have all the values; NaN where either is constant.
    """
    rows, own_rows = effect_rows(data, effects, cells), match_cells(data.obs_names, strength.index, "the strengths")
    strengths = strength.to_numpy()[own_rows]
    usable = (rows >= 0) & (own_rows >= 0) & np.isfinite(strengths).all(1)
    blocks = []
    for block in effect_blocks(effects, features):
        values = block.to_numpy()[rows]
        used = usable & np.isfinite(values[:, np.isfinite(values).any(0)]).all(1)
        if used.sum() < 3:
            raise InputError("Fewer than three of the cells have both a strength and an effect. Widen `cells`.")
        correlation = _unit_ranks(strengths[used]).T @ _unit_ranks(values[used])
        blocks.append(pd.DataFrame(correlation.clip(-1, 1), index=strength.columns, columns=block.columns))
    return pd.concat(blocks, axis=1)


def _unit_ranks(values: np.ndarray) -> np.ndarray:
    ranks = stats.rankdata(values, axis=0) - (len(values) + 1) / 2
    norms = np.linalg.norm(ranks, axis=0)
    return ranks / np.where(norms > 0, norms, np.nan)


def _read_pairs(pairs: pd.DataFrame | PathLike) -> pd.DataFrame:
    from simvi_mo.io.tables import find_column, read_table

    if not isinstance(pairs, pd.DataFrame):
        pairs = read_table(pairs)
    columns = [find_column(pairs.columns, *(role + suffix for suffix in _SUFFIXES)) for role in _ROLES]
    if None in columns:
        raise InputError(f"The pairs need the columns 'ligand' and 'receptor', but have {list(pairs)}. Rename them.")
    if (table := pairs[columns].dropna().set_axis(_ROLES, axis=1)).empty:
        raise InputError("No row of the pairs has both a ligand and a receptor. Fill in both columns.")
    return table.apply(lambda names: names.astype(str).str.strip()).drop_duplicates().reset_index(drop=True)
