"""Ligand–receptor strength, and its correlation with spatial effects."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import combinations
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from scipy import stats

from simvi_mo._utils.files import PathLike
from simvi_mo._utils.progress import logger
from simvi_mo.data.access import Data, match_cells, modalities_of, own_key
from simvi_mo.data.slots import read_fit, read_graph
from simvi_mo.data.spatialdata import takes_spatialdata
from simvi_mo.errors import InputError
from simvi_mo.tl.clusters import effect_blocks, effect_rows
from simvi_mo.tl.inputs import Selection, feature_names, match_genes
from simvi_mo.tl.surroundings import graph_mean

if TYPE_CHECKING:
    from simvi_mo.effects import Effects

#: In order of preference. LIANA's results have the first beside a plain column that holds one subunit only.
#: CellTalkDB's columns have the third.
_SUFFIXES = ("_complex", "", "_gene_symbol", "_symbol", "_gene")
#: The roles, and their columns in LIANA's and OmniPath's resources.
_ROLES = {"ligand": "source_genesymbol", "receptor": "target_genesymbol"}
_ARROW = "->"

#: One gene, or the genes of a complex, spelt as the data do.
_Subunits: TypeAlias = tuple[str, ...]


class _Pair(NamedTuple):
    ligand: _Subunits
    receptor: _Subunits

    @property
    def name(self) -> str:
        return _ARROW.join(map("_".join, self))


@takes_spatialdata
def ligand_receptor_strength(
    data: Data, pairs: pd.DataFrame | PathLike, *, modality: str | None = None, fit_key: str | None = None
) -> pd.DataFrame:
    """Give the geometric mean of each cell's own receptor level and the mean ligand level of its neighbours.

    It is 0 without the receptor, or without ligand nearby. Levels are on the scale on which effects are estimated. On
    a scale with negative values, such as centred log-ratios, those count as 0. The level of a complex in a cell is that
    of its least subunit.

    Parameters
    ----------
    data
        A fitted MuData or AnnData. The neighbours are those of the fit: the ten nearest by default. It is not changed.
    pairs
        A table, or a CSV or TSV file, with the columns ``ligand`` and ``receptor``, or LIANA's or CellTalkDB's. Names
        match in any case. Underscores join the subunits of a complex, as in ``Tgfbr1_Tgfbr2``, unless a measured gene
        has that name. Pairs with a gene or subunit that was not measured are skipped, and counted in
        ``attrs["n_skipped"]``.
    modality
        The modality of the genes. By default, the one that has most pairs.
    fit_key
        The `key_added` of the fit.

    Returns
    -------
    A DataFrame of cells × pairs, named ``"LIGAND->RECEPTOR"``, in the units of the modality's effects. NaN for a cell
    that is unmeasured or has no measured neighbour.

    ``attrs["n_skipped"]`` : int
        The pairs with a gene that was not measured.

    Examples
    --------
    >>> import pandas as pd
    >>> pairs = pd.DataFrame({"ligand": ["gene1", "gene2"], "receptor": ["gene3", "gene4_gene5"]})
    >>> list(smo.tl.ligand_receptor_strength(mdata, pairs))
    ['gene1->gene3', 'gene2->gene4_gene5']
    """
    read_fit(data, fit_key)
    listed = _read_pairs(pairs)
    key, found = _by_modality(data, listed, modality)[0]
    if not found:
        raise InputError(
            f"No pair (such as {list(listed[0])}) has all its genes among the features (such as "
            f"{feature_names(data, key)[:2].tolist()}). Use the same kind of gene names in both."
        )
    if n_skipped := len(listed) - len(found):
        logger.warning(f"Skipped {n_skipped:,} of {len(listed):,} pairs, as one of their genes was not measured.")
    known = list(dict.fromkeys(found.values()))
    levels, graph = _levels(data, key, (side for pair in known for side in pair), fit_key), read_graph(data, fit_key)
    around = {ligand: graph_mean(graph, levels[ligand][:, None])[:, 0] for ligand in {pair.ligand for pair in known}}
    strengths = {pair.name: np.sqrt(around[pair.ligand] * levels[pair.receptor]) for pair in known}
    table = pd.DataFrame(strengths, data.obs_names)
    table.attrs["n_skipped"] = n_skipped
    return table


def measured_pairs(data: Data, names: list[str]) -> set[str]:
    """Give those `names` that are pairs of measured genes."""
    sides = _sides(names)
    found = _by_modality(data, list(sides.values()), None) if sides else []
    return {name for _, own in found for name, pair in sides.items() if pair in own}


def _sides(names: list[str]) -> dict[str, tuple[str, str]]:
    return {name: name.partition(_ARROW)[::2] for name in names if _ARROW in name}


def receptor_levels(data: Data, names: list[str], fit_key: str | None) -> dict[str, np.ndarray]:
    """Give each cell's own receptor level, as in the strength, for those `names` that are pairs of measured genes.

    A modality is read at most once. A pair that several have is taken from the one that has most of the pairs.
    """
    sides = _sides(names)
    levels: dict[str, np.ndarray] = {}
    for key, found in _by_modality(data, list(sides.values()), None) if sides else []:
        receptors = {name: found[pair].receptor for name, pair in sides.items() if pair in found and name not in levels}
        if receptors:
            read = _levels(data, key, receptors.values(), fit_key)
            levels |= {name: read[receptor] for name, receptor in receptors.items()}
    return levels


@takes_spatialdata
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
    A DataFrame of pairs × features of correlations from -1 to 1, over the cells that have all the values. NaN where
    either side is constant.

    Examples
    --------
    >>> import pandas as pd
    >>> strength = smo.tl.ligand_receptor_strength(mdata, pd.DataFrame({"ligand": ["gene1"], "receptor": ["gene3"]}))
    >>> smo.tl.ligand_receptor_correlation(mdata, fx, strength, features=["gene0", "gene2"]).shape
    (1, 2)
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


def _read_pairs(pairs: pd.DataFrame | PathLike) -> list[tuple[str, str]]:
    from simvi_mo.io.tables import find_column, read_text_table

    if not isinstance(pairs, pd.DataFrame):
        pairs = read_text_table(pairs).values  # its other columns need not read as numbers
    columns = [
        find_column(pairs.columns, *(role + suffix for suffix in _SUFFIXES), in_resources)
        for role, in_resources in _ROLES.items()
    ]
    if None in columns:
        raise InputError(f"The pairs need the columns 'ligand' and 'receptor', but have {list(pairs)}. Rename them.")
    if (table := pairs[columns].dropna()).empty:
        raise InputError("No row of the pairs has both a ligand and a receptor. Fill in both columns.")
    table = table.apply(lambda names: names.astype(str).str.strip().str.removeprefix("COMPLEX:"))
    return list(table.drop_duplicates().itertuples(index=False, name=None))


def _by_modality(
    data: Data, pairs: list[tuple[str, str]], modality: str | None
) -> list[tuple[str, dict[tuple[str, str], _Pair]]]:
    """Give the key of `modality`, or of each, with the pairs that it measures in full. Those with most come first."""
    found = []
    for key in modalities_of(data) if modality is None else [own_key(data, modality)]:
        genes = _subunits({name for pair in pairs for name in pair}, feature_names(data, key))
        whole = (pair for pair in pairs if all(name in genes for name in pair))
        found.append((key, {pair: _Pair(genes[pair[0]], genes[pair[1]]) for pair in whole}))
    return sorted(found, key=lambda each: -len(each[1]))


def _subunits(names: set[str], features: pd.Index) -> dict[str, _Subunits]:
    """Split each name into measured genes, leaving out those for which that cannot be done."""
    words = {name: name.split("_") for name in names}
    # A gene's own name may hold underscores, so any run of words could be one.
    runs = list(
        {"_".join(own[slice(*ends)]) for own in words.values() for ends in combinations(range(len(own) + 1), 2)}
    )
    spelt = match_genes(pd.Series(runs, runs, dtype=object), features).dropna().to_dict()
    return {name: genes for name, own in words.items() if (genes := _split(own, spelt))}


def _split(words: list[str], spelt: Mapping[str, str]) -> _Subunits:
    """Prefer the longest gene names. Give nothing if some word belongs to none."""
    if (whole := "_".join(words)) in spelt:
        return (spelt[whole],)
    for stop in range(len(words) - 1, 0, -1):
        if (first := "_".join(words[:stop])) in spelt and (rest := _split(words[stop:], spelt)):
            return (spelt[first], *rest)
    return ()


def _levels(data: Data, key: str, wanted: Iterable[_Subunits], fit_key: str | None) -> dict[_Subunits, np.ndarray]:
    """Give each cell's level of each gene or complex: never below 0, and NaN if a subunit is unmeasured there."""
    from simvi_mo.tl.outcomes import modality_values

    distinct = set(wanted)
    values = modality_values(data, key, sorted({gene for genes in distinct for gene in genes}), fit_key=fit_key)
    return {genes: values[list(genes)].to_numpy().min(1).clip(0) for genes in distinct}
